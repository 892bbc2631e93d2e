"""quantize_model's methods, and what it takes from calibration."""

import copy
import weakref

import pytest
import torch
from torch import nn

import lowprec
from lowprec.nn import Linear
from lowprec.nn.joined import joined_groups
from lowprec.nn.selection import LayerSelection
from lowprec.ptq import gptq, sequential
from lowprec.ptq.weights import quantize_group, weight_groups
from tests.helpers.support import (
    DEVICE,
    FP32,
    NAN,
    assert_rows_close,
    assert_same_bytes,
    every_recipe,
    gaussian,
)
from tests.helpers.tiny_models import key_sharing_gemma4, tiny_gpt2, tiny_llama
from tests.ptq.support import Watcher, quantized_names, stack

Q = "model.layers.0.self_attn.q_proj"


def correlated(rows, width=96):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(width, width, generator=generator) * torch.logspace(0, -2, width)[:, None]
    return (torch.randn(rows, width) @ mixing).to(DEVICE)


def linear_layout(layer):
    return layer.weight.with_layout("linear")


def test_search_is_the_default_and_nearest_keeps_its_bytes():
    model = stack(1)
    for options, method in (({}, "search"), ({"method": "nearest"}, "nearest")):
        (layer,) = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16", **options)
        assert_same_bytes(linear_layout(layer), lowprec.quantize(model[0].weight, "nvfp4", method=method))


def test_a_search_traces_and_goes_round_a_backend_that_lacks_it(register):
    class Nearest(lowprec.Quantizer):
        why_not, plan = (lambda *arguments: []), None

    x = gaussian(4, 64)
    expected = lowprec.quantize(x, "nvfp4", method="search")
    compiled = torch.compile(
        lambda x: lowprec.quantize(x, "nvfp4", method="search"), backend="aot_eager", fullgraph=True
    )
    register("mine", Nearest())
    assert_same_bytes(compiled(x), expected)
    with (
        lowprec.override(lowprec_backend="quantize=mine"),
        pytest.raises(lowprec.LowprecError, match="method='search'"),
    ):
        lowprec.quantize(x, "nvfp4", method="search")


def test_a_model_is_searched_under_a_forced_vendor_and_not_on_a_registered_backend(register, caplog):
    model = stack(1)
    searched, nearest = (
        lowprec.quantize(model[0].weight, "nvfp4", method=each) for each in ("search", "nearest")
    )
    with lowprec.override(lowprec_backend="flashinfer"):
        assert_same_bytes(
            linear_layout(lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")[0]), searched
        )
    register("mine", Watcher(lambda: None))
    assert_same_bytes(linear_layout(lowprec.quantize_model(model, "nvfp4_w4a16")[0]), nearest)
    assert "mine, which does not search" in caplog.text


@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
def test_layers_that_vllm_joins_share_a_global_scale(method):
    model = lowprec.quantize_model(
        tiny_llama(), "nvfp4_w4a16", method=method, calibration=[torch.arange(9)[None]]
    )
    scales = [float(module.weight.global_scale) for module in model.modules() if isinstance(module, Linear)]
    assert [scales.index(scale) for scale in scales] == [0, 0, 0, 3, 4, 4, 6]


@pytest.mark.parametrize(
    ("joined", "apart"),
    [
        ("in_proj_qkv in_proj_z", "in_proj_a out_proj"),
        ("q_proj k_proj v_proj g_proj index_k_proj", "o_proj"),
        ("q_a_proj kv_a_proj_with_mqa", "q_b_proj kv_b_proj"),
        ("wk weights_proj", "wq_b"),
        ("q_proj.base_layer k_proj v_proj.linear forget_gate.f_a_proj", "q_proj.lora_A.default o_proj"),
        ("w1 w3", "w2"),
    ],
)
def test_joined_layers_are_known_by_each_models_names(joined, apart):
    names = [f"{block}.{name}" for block in "ab" for name in (*joined.split(), *apart.split())]
    assert joined_groups(names) == [[f"{block}.{name}" for name in joined.split()] for block in "ab"]


def test_kv_scales_are_made_only_on_request_and_also_for_a_quantized_model():
    model, batches = tiny_llama(), [torch.arange(9)[None]]
    attention = model.model.layers[0].self_attn
    lowprec.quantize_model(model, "fp8_w8a8_tensor", calibration=batches)
    assert not hasattr(attention, "kv_scales")
    lowprec.quantize_model(model, "fp8_w8a8_tensor", calibration=batches, kv_cache="fp8")
    assert attention.kv_scales.k_scale > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache": "fp8"}, "need calibration"),
        ({"kv_cache": "int8", "calibration": [torch.ones(4, 32)]}, "Unknown KV cache 'int8'"),
        ({"kv_cache": "fp8", "calibration": [torch.ones(4, 32)]}, "transformers decoder"),
    ],
)
def test_kv_scales_that_cannot_be_made_are_refused(options, message):
    model = stack()
    with pytest.raises(ValueError, match=message):
        lowprec.quantize_model(model, "fp8_w8a8", **options)
    assert not quantized_names(model)


@pytest.mark.parametrize(
    ("recipe", "width"), [("nvfp4_w4a16", 160), ("fp8_w8a16", 150), ("fp8_w8a8_block", 160)]
)
def test_gptq_lowers_the_error_on_inputs_that_it_has_not_seen(recipe, width):
    model, unseen = nn.Sequential(nn.Linear(width, 40)).to(DEVICE), correlated(200, width)

    def error(**options):
        (layer,) = lowprec.quantize_model(copy.deepcopy(model), recipe, **options)
        return (unseen @ (layer.weight.dequantize() - model[0].weight).t()).norm()

    assert error(method="gptq", calibration=(correlated(100, width) for _ in range(5))) < 0.7 * error()


class Residual(nn.Module):
    """Optionally with a connection that skips from the first block to the end."""

    def __init__(self, skips):
        super().__init__()
        self.first, self.unused, self.last = nn.Linear(96, 32), nn.Linear(32, 32), nn.Linear(32, 16)
        self.blocks, self.skips = (
            nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Tanh()) for _ in range(4)),
            skips,
        )

    def forward(self, x, gain=1.0):
        outputs = [self.first(x) * gain]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        return self.last(outputs[-1].add_(outputs[1] * self.skips))


@pytest.mark.parametrize(("skips", "hands_on"), [(0, 0), (1, 0), (0, 1)])
def test_each_block_sees_what_the_quantized_ones_before_it_give(monkeypatch, caplog, skips, hands_on):
    model, x, seen, refine = Residual(skips).to(DEVICE), correlated(50), [], gptq.refine
    state = {}
    model.blocks[0][2].register_forward_hook(lambda module, args, out: state.update(mean=out.mean()))
    model.blocks[2][2].register_forward_hook(lambda module, args, out: out + hands_on * state["mean"])
    monkeypatch.setattr(gptq, "refine", lambda *arguments: seen.append(arguments[2]) or refine(*arguments))
    lowprec.quantize_model(
        model, "nvfp4_w4a16", method="gptq", calibration=[x[:10], (x[10:20],), {"x": x[20:]}]
    )
    assert all(module.training for module in model.modules())
    assert len(quantized_names(model)) == 7 and "No calibration batch reached unused" in caplog.text
    assert len(seen) == 6
    inputs = []
    for module in model.modules():
        module.register_forward_pre_hook(
            lambda layer, args: inputs.append(args[0]) if isinstance(layer, Linear) else None
        )
    for batch in (x[:10], x[10:20], x[20:]):
        model.eval()(batch)
    for index, hessian in enumerate(seen):
        given = torch.cat(inputs[index::6])
        torch.testing.assert_close(hessian, given.t() @ given, rtol=1e-3, atol=1e-2)


def test_work_and_memory_do_not_grow_with_the_depth(monkeypatch):
    model, alive, most, calls = stack(12), weakref.WeakValueDictionary(), [], []
    one_pass, forward = sequential.SequentialRunner._pass, Linear.forward

    def counted(*arguments):
        outputs = one_pass(*arguments)
        alive.update({id(output): output for output in outputs})
        most.append(len(alive))
        return outputs

    monkeypatch.setattr(sequential.SequentialRunner, "_pass", counted)
    monkeypatch.setattr(Linear, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    lowprec.quantize_model(model, "fp8_w8a16", method="gptq", calibration=[gaussian(9, 32, dtype=FP32)])
    assert max(most) <= 2 and len(calls) == 11


@torch.no_grad()
def test_gptq_takes_blocks_that_share_keys_and_values():
    model, tokens = key_sharing_gemma4(), torch.arange(3, 27).view(2, 12)
    expected = model(tokens).logits
    searched = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")
    lowprec.quantize_model(model, "nvfp4_w4a16", method="gptq", calibration=[tokens])
    assert quantized_names(model) == quantized_names(searched)
    assert (model(tokens).logits - expected).norm() < (searched(tokens).logits - expected).norm()


@pytest.mark.parametrize(("size", "every"), [(100, 256), (1e3, 2048), (1e5, 256), (1e5, 16), (1e25, 256)])
@pytest.mark.parametrize("rows_a_batch", [2048, 1])
@torch.no_grad()
def test_a_few_huge_inputs_do_not_make_gptq_spoil_the_others(size, every, rows_a_batch):
    model, x = (
        nn.Sequential(nn.Linear(256, 64, bias=False)),
        torch.randn(2048 // (4 if rows_a_batch == 1 else 1), 256),
    )
    x[::every, 7], x[::every, 90] = size, -size / 2

    def error(method):
        batches = x.split(rows_a_batch)
        (layer,) = lowprec.quantize_model(
            copy.deepcopy(model), "nvfp4_w4a16", method=method, calibration=batches
        )
        return (layer.weight.dequantize() - model[0].weight).norm()

    assert error("gptq") < 1.25 * error("search")


@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "fp8_w8a8_tensor"])
@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize(("rows", "zeros"), [(0, 8), (1, 0), (1, 8), (2, 8)])
def test_zeros_or_a_single_token_give_no_static_scale(recipe, method, rows, zeros, caplog):
    x = torch.cat((torch.randn(rows, 32), torch.zeros(zeros, 32)))
    (layer,) = lowprec.quantize_model(stack(1), recipe, method=method, calibration=[x])
    is_dynamic = layer.input_scale is None and layer.input_global_scale is None
    assert is_dynamic == (rows < 2) == ("stays dynamic" in caplog.text)


@pytest.mark.parametrize(
    "batch", [{"input_ids": torch.tensor([[5]])}, {"inputs_embeds": torch.zeros(1, 9, 64)}]
)
def test_zeros_or_a_single_token_are_refused_for_kv_scales(batch):
    model = tiny_llama()
    with pytest.raises(ValueError, match="only zeros or a single token"):
        lowprec.quantize_model(model, "fp8_w8a8", calibration=[batch], kv_cache="fp8")
    assert list(model.state_dict()) == list(tiny_llama().state_dict())


@every_recipe
@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2])
def test_calibration_gives_static_scales_where_the_recipe_has_them(recipe, build):
    model, tokens = build().to(DEVICE), torch.randint(256, (2, 20))
    keys = model(tokens.to(DEVICE)).past_key_values.layers[0].keys.detach()
    lowprec.quantize_model(model, recipe, method="gptq", calibration=[tokens], kv_cache="fp8")
    state = model.state_dict()
    (k_scale,) = (scale for name, scale in state.items() if name.endswith("k_scale"))
    assert float(k_scale) == pytest.approx(float(keys.abs().max()) / 448, rel=1e-5)
    expected = {"nvfp4_w4a4": {"input_global_scale"}, "fp8_w8a8_tensor": {"input_scale"}}.get(recipe, set())
    assert {name.rpartition(".")[2] for name in state if ".input_" in name and "norm" not in name} == expected


def test_a_static_scale_covers_every_batch_and_no_padding():
    model, x = tiny_llama().to(DEVICE), gaussian(2, 6, 64, dtype=FP32)
    model.model.layers[0].input_layernorm = nn.Identity()
    padded, mask = x.clone(), torch.ones(2, 6, dtype=torch.int64)
    padded[0, 0], mask[0, 0] = 1000, 0
    batches = [
        {"inputs_embeds": padded, "attention_mask": mask},
        {"inputs_embeds": 2 * x},
        {"inputs_embeds": x},
    ]
    lowprec.quantize_model(model, "nvfp4_w4a4", calibration=batches)
    assert float(model.get_submodule(Q).input_global_scale) == pytest.approx(2688 / float(2 * x.abs().max()))


def test_padding_is_left_out_for_a_mask_in_a_tuple_and_for_flattened_tokens():
    class Flat(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x.flatten(0, 1))

    x, mask = torch.ones(2, 3, 32), torch.ones(2, 3, dtype=torch.int64)
    x[1, 0], mask[1, 0] = 1000, 0
    model = lowprec.quantize_model(Flat(nn.Linear(32, 16)), "nvfp4_w4a4", calibration=[(x, mask)])
    assert float(model[0].input_global_scale) == 2688


def test_kv_scales_cover_the_tokens_that_a_sliding_window_has_dropped():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = transformers.MistralForCausalLM(
        transformers.MistralConfig(**sizes, vocab_size=8, sliding_window=4)
    )
    block, x = model.model.layers[0], torch.randn(1, 12, 64)
    block.input_layernorm, x[0, 0] = nn.Identity(), 100
    largest = float(block.self_attn.v_proj(x).detach().abs().max())
    lowprec.quantize_model(model, "fp8_w8a8", calibration=[{"inputs_embeds": x}], kv_cache="fp8")
    assert float(block.self_attn.kv_scales.v_scale) == pytest.approx(largest / 448)


@pytest.mark.parametrize("calibration", [None, [torch.ones(4, 32)]])
def test_what_a_module_does_for_evaluation_is_undone(calibration):
    class Merging(nn.Identity):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = nn.Sequential(nn.Linear(32, 16), Merging(), nn.Dropout().eval())
    lowprec.quantize_model(model, "fp8_w8a16", calibration=calibration)
    assert [module.training for module in model] == [True, True, False] and not model[1].is_merged


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs calibration"),
        ([], "no batch"),
        (torch.ones(4, 32), "put it in a list"),
        (["some text"], "tensor, tuple or dict"),
        ([torch.ones(4, 32), torch.ones(4, 31)], "calibration batch 1"),
        ([torch.full((4, 32), NAN)], "gives 0 NaN"),
    ],
)
def test_bad_calibration_is_refused_before_anything_changes(calibration, message):
    model = stack()
    with pytest.raises(ValueError, match=message):
        lowprec.quantize_model(model, "nvfp4_w4a16", method="gptq", calibration=calibration)
    assert not quantized_names(model) and not model[0]._forward_pre_hooks


@torch.no_grad()
def test_joined_layers_are_trained_under_the_global_scale_that_they_get():
    model, tokens = (
        lowprec.nn.prepare_qat(tiny_llama().to(DEVICE, torch.bfloat16)),
        torch.arange(9, device=DEVICE)[None],
    )
    model = copy.deepcopy(model)
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight *= 3
    trained = model(tokens).logits
    lowprec.quantize_model(model, "nvfp4_w4a4")
    assert attention.q_proj.weight.global_scale == attention.k_proj.weight.global_scale
    assert_rows_close(model(tokens).logits, trained, 1e-2)


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_a_loader_that_holds_one_group_at_a_time_gets_the_same_bytes(method):
    model, recipes = tiny_llama(), {"down_proj": "fp8_w8a8", "*": "nvfp4_w4a16"}
    selection = LayerSelection(copy.deepcopy(model).to("meta"), recipes)
    expected = lowprec.quantize_model(copy.deepcopy(model), recipes, method=method)
    groups = weight_groups(selection)
    assert [len(group) for group in groups] == [3, 1, 2, 1]
    for group in groups:
        weights = {name: model.get_submodule(name).weight for name in group}
        for name, weight in quantize_group(weights, selection.recipes[group[0]].weights, method):
            assert_same_bytes(weight, linear_layout(expected.get_submodule(name)))
