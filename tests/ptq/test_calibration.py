"""quantize_model's rounding methods, and the static scales that it takes from calibration."""

import copy

import pytest
import torch
from torch import nn

import lowprec
from tests.helpers.support import (
    DEVICE,
    FP32,
    NAN,
    assert_same_bytes,
    every_recipe,
    gaussian,
)
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama
from tests.ptq.support import Watcher, quantized_names, stack

Q = "model.layers.0.self_attn.q_proj"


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
