"""`quantize_model` and its kin on mixtures of experts."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import lowprec
from lowprec.nn import Experts, Linear, recognition
from lowprec.nn.recognition import holds_experts
from tests.helpers.support import BF16, assert_rows_close, every_recipe, thread_counts_at

transformers = pytest.importorskip("transformers")
from tests.checkpoints.tiny import MIXTURES, tiny, tiny_mixture  # noqa: E402

TOKENS = torch.arange(3, 43)[None]
EXPERTS = "model.layers.0.mlp.experts"
ONLY_EXPERTS = {"experts": "nvfp4_w4a16"}


def experts_of(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Experts)}


@pytest.mark.fault(kind="gate-and-up")
@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_quantized_experts_compute_what_the_models_own_code_does_with_their_values(name):
    original = tiny_mixture(name)
    model = lowprec.quantize_model(copy.deepcopy(original), {"experts": "fp8_w8a16"})
    assert experts_of(model) and not any(map(holds_experts, model.modules()))
    logits = model(TOKENS).logits
    assert copy.deepcopy(model)(TOKENS).logits.equal(logits)

    lowprec.dequantize_model(model)
    assert_rows_close(logits, model(TOKENS).logits, 1e-4)
    assert model.state_dict().keys() == original.state_dict().keys()
    for own, before in original.named_parameters():
        assert (model.get_parameter(own) - before).norm() <= 0.04 * before.norm(), own


@pytest.mark.fault(kind="unread-experts")
@every_recipe
def test_experts_take_the_bytes_of_their_format(recipe):
    model = tiny_mixture(
        moe_intermediate_size=128, hidden_size=256, num_hidden_layers=1, num_experts=2, num_local_experts=2
    )
    values = sum(each.numel() for each in model.get_submodule(EXPERTS).parameters())
    lowprec.quantize_model(model.to(BF16), {"experts": recipe}, method="nearest")
    experts = model.get_submodule(EXPERTS)
    format = experts.down.weight.format
    nbytes = sum(each.nbytes for each in experts.state_dict().values())
    assert 1 <= nbytes / (values * format.spec.packed_bytes_per_value) <= 1.025
    assert (
        lowprec.summary(model).formats[format] == experts.gate_up.weight.nbytes + experts.down.weight.nbytes
    )
    assert not [name for name in lowprec.summary(model).unquantized if "experts" in name]
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_each_expert_is_quantized_by_itself(method):
    model = tiny_mixture()
    weights = model.get_submodule(EXPERTS).gate_up_proj.data
    weights[1] *= 1000
    lowprec.quantize_model(model, ONLY_EXPERTS, method=method)
    alone = [lowprec.quantize(each, "nvfp4", method=method).dequantize() for each in weights]
    assert model.get_submodule(EXPERTS).gate_up.weight.dequantize().equal(torch.stack(alone))


@pytest.mark.parametrize("name", ["Qwen3Next", "Llama4", "HunYuanMoEV1"])
def test_routers_stay_unquantized(name):
    model = lowprec.quantize_model(tiny_mixture(name), "fp8_w8a16")
    routers = [
        own for own, reason in lowprec.summary(model).unquantized.items() if reason == "it is a router"
    ]
    assert routers and not any(isinstance(model.get_submodule(own), Linear) for own in routers)


def test_llama_4_sends_a_token_only_to_its_experts_and_pickles():
    model = lowprec.quantize_model(tiny_mixture("Llama4"), ONLY_EXPERTS)
    block = pickle.loads(pickle.dumps(model.model.layers[0].feed_forward))
    shapes = []
    block.experts.register_forward_pre_hook(lambda _, args: shapes.extend(each.shape for each in args))
    x = torch.randn(1, 5, 64)
    assert block(x)[0].equal(model.model.layers[0].feed_forward(x)[0])
    assert shapes == [(5, 64), (5, 2), (5, 2)]


def with_forward(model, change):
    module = model.get_submodule(EXPERTS)
    module.__class__ = type("Changed", (type(module),), {"forward": change(type(module).forward)})
    return model


def squared(forward):
    return lambda self, x, ids, weights: forward(self, x, ids, weights**2)


def clamped(forward):
    return lambda self, x, ids, weights: forward(self, x, ids, weights).clamp(-1e4, 1e4)


def with_identity(forward):
    def changed(self, x, ids, weights):
        is_past = ids == 12
        return forward(self, x, ids.clamp(max=11), weights * ~is_past) + x * is_past.any(1, keepdim=True)

    return changed


def with_last_doubled(forward):
    return lambda self, x, ids, weights: forward(self, x, ids, weights * (1 + (ids == 11)))


def without_routing(forward):
    return lambda self, x: x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: with_forward(model, squared), "compute something that lowprec.moe does not"),
        (lambda model: with_forward(model, clamped), "compute something that lowprec.moe does not"),
        (lambda model: with_forward(model, with_identity), "more experts than it has weights for"),
        (lambda model: with_forward(model, with_last_doubled), "compute something"),
        (lambda model: with_forward(model, without_routing), "cannot be called"),
        (lambda model: setattr(model.get_submodule(EXPERTS), "act_fn", torch.nn.Tanh()), "compute something"),
        (lambda model: setattr(model.get_submodule(EXPERTS), "norm", torch.nn.RMSNorm(64)), "norm.weight"),
        (lambda model: model.get_submodule(EXPERTS).register_forward_hook(print), "hooks"),
    ],
)
def test_experts_that_we_cannot_reproduce_stay_with_the_reason(change, reason, caplog):
    change(model := tiny_mixture())
    lowprec.quantize_model(model, ONLY_EXPERTS)
    assert list(experts_of(model)) == ["model.layers.1.mlp.experts"]
    assert reason in lowprec.summary(model).unquantized[EXPERTS] and reason in caplog.text


def test_experts_are_probed_on_one_thread_and_the_count_comes_back():
    model = with_forward(tiny_mixture(), lambda forward: lambda *_: 1 / 0)
    with thread_counts_at(recognition._Probe, "routed_output") as counts:
        lowprec.quantize_model(model, ONLY_EXPERTS)
    assert counts == {1}


@pytest.mark.parametrize(
    ("name", "changes", "act_fn"),
    [
        ("Qwen3Moe", {"hidden_act": "gelu"}, "gelu"),
        ("Qwen3Moe", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("GptOss", {}, lowprec.SwiGLU(1.702, 7.0, 1.0)),
        ("NemotronH", {"moe_latent_size": 32}, "relu2"),
    ],
)
def test_the_activation_is_the_one_that_the_module_computes(name, changes, act_fn):
    model = tiny_mixture(name, **changes)
    state = torch.get_rng_state()
    lowprec.quantize_model(model, ONLY_EXPERTS)
    assert {each.act_fn for each in experts_of(model).values()} == {act_fn}
    assert torch.get_rng_state().equal(state)


def test_a_width_that_the_format_lacks_is_the_reason():
    model = lowprec.quantize_model(tiny_mixture(moe_intermediate_size=48), "mxfp4_w4a16")
    assert "48, is not a multiple of 32" in lowprec.summary(model).unquantized[EXPERTS]


def test_patterns_match_experts_by_their_own_name():
    model = lowprec.quantize_model(tiny_mixture("DeepseekV3"), {"down_proj": "fp8_w8a8", "*": "nvfp4_w4a16"})
    assert {each.down.weight.format for each in experts_of(model).values()} == {"nvfp4"}
    for skip in ("experts", "mlp", "experts.down_proj"):
        assert not experts_of(lowprec.quantize_model(tiny_mixture(), "fp8_w8a16", skip=skip))
    with pytest.raises(ValueError, match="'down_proj' in recipe matches no layer"):
        lowprec.quantize_model(tiny_mixture(), {"down_proj": "fp8_w8a8"})


def test_a_nan_in_an_expert_is_named_before_anything_changes():
    model = tiny_mixture()
    model.model.layers[1].mlp.experts.down_proj.data[5, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts.down_proj holds NaN"):
        lowprec.quantize_model(model, "nvfp4_w4a16")
    assert not any(isinstance(each, Linear | Experts) for each in model.modules())


class OneLayer(torch.nn.Module):
    """Real experts, and the routing that the caller gives."""

    def __init__(self, name="Qwen3Moe"):
        super().__init__()
        self.experts = tiny_mixture(name).model.layers[0].mlp.experts

    def forward(self, x, ids, attention_mask=None):
        return self.experts(x, ids, torch.ones(ids.shape))


def correlated(count):
    mixing = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 8) @ mixing / 3 + 0.1 * torch.randn(count, 64)


def row_errors(model, original, x, ids):
    expected = original(x, ids)
    return (model(x, ids) - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4_w4a16"])
@torch.no_grad()
def test_gptq_fits_each_expert_to_its_own_tokens(name, recipe):
    original = OneLayer(name)
    ids = torch.arange(600)[:, None] % 2
    # Each expert's tokens lie in a subspace of their own.
    x, held_out = (torch.where(ids == 0, each, each.flip(1)) for each in (correlated(600), correlated(600)))

    def error(method, calibration_ids):
        model = lowprec.quantize_model(
            copy.deepcopy(original), recipe, method=method, calibration=[(x, calibration_ids)]
        )
        return row_errors(model, original, held_out, ids).mean()

    assert error("gptq", ids) < 0.7 * min(error("search", ids), error("gptq", 1 - ids))


@pytest.mark.fault(kind="unreached-expert")
@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "fp8_w8a8_tensor"])
@torch.no_grad()
def test_an_expert_that_calibration_never_reached_is_named_and_works(recipe, method, caplog):
    original = OneLayer()
    original.experts.gate_up_proj.data[3] *= 30
    ids = torch.tensor([0, 1, 2, *range(4, 12)]).repeat(70)[:, None]
    batch = torch.randn(len(ids), 64), ids
    model = lowprec.quantize_model(copy.deepcopy(original), recipe, method=method, calibration=[batch])
    assert "reached these experts of experts: 3." in caplog.text
    scales = model.experts.down.static_scale
    assert scales.isfinite().all() and (scales > 0).all() and len(scales.unique()) == 12
    x = torch.randn(50, 64)
    missed, usual = (row_errors(model, original, x, torch.full((50, 1), at)).mean() for at in (3, 4))
    assert missed < 1.3 * usual


@torch.no_grad()
def test_static_scales_come_from_each_experts_real_tokens():
    model = OneLayer()
    x, ids = torch.randn(200, 64), torch.arange(200)[:, None] % 2
    mask = torch.arange(200) < 190
    x[190:] *= 1000
    gate, up = (x[:190:2] @ model.experts.gate_up_proj[0].T).chunk(2, 1)
    lowprec.quantize_model(model, "fp8_w8a8_tensor", calibration=[(x, ids, mask)])
    hidden = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(model.experts.gate_up.static_scale, x[:190].abs().max() / 448)
    torch.testing.assert_close(model.experts.down.static_scale[0], hidden.abs().max() / 448)


@pytest.mark.parametrize("name", ["Llama4", "NemotronH"])
@torch.no_grad()
def test_a_whole_model_calibrates(name):
    original = tiny_mixture(name)
    model = lowprec.quantize_model(
        copy.deepcopy(original), "fp8_w8a8_tensor", method="gptq", calibration=[TOKENS]
    )
    assert all(each.down.static_scale is not None for each in experts_of(model).values())
    expected = original(TOKENS).logits
    assert ((model(TOKENS).logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.15


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss", "Llama4"])
def test_load_into_follows_the_stored_experts(name, tmp_path):
    model = lowprec.quantize_model(tiny_mixture(name), "nvfp4_w4a4", calibration=[TOKENS])
    for empty in (
        tiny(f"{name}ForCausalLM", **MIXTURES[name]),
        lowprec.quantize_model(tiny_mixture(name), "fp8_w8a8"),
    ):
        filled = lowprec.load_into(empty, model.state_dict(), recipe="nvfp4_w4a4")
        assert filled(TOKENS).logits.equal(model(TOKENS).logits)
        assert not experts_of(lowprec.dequantize_model(filled))


def test_a_module_of_the_users_own_is_saved_and_filled_on_the_meta_device(tmp_path):
    model = lowprec.quantize_model(OneLayer("GptOss"), "mxfp4_w4a8")
    lowprec.save(model, tmp_path)
    call = torch.randn(5, 64), torch.arange(5)[:, None]
    assert lowprec.load_into(OneLayer("GptOss").to("meta"), tmp_path)(*call).equal(model(*call))


@pytest.mark.parametrize(
    "own", ["down.qweight.scale", "down.qweight.data", "gate_up.bias", "down.recipe_record"]
)
def test_a_state_dict_that_lacks_a_part_of_the_experts_changes_nothing(own):
    state = lowprec.quantize_model(OneLayer("GptOss"), "nvfp4_w4a16").state_dict()
    del state[f"experts.{own}"]
    with pytest.raises(ValueError, match=f"experts.*{own.rpartition('.')[2]}"):
        lowprec.load_into(model := OneLayer("GptOss"), state)
    assert not experts_of(model)


def test_a_state_dict_with_16_bit_experts_asks_for_load_into():
    old = lowprec.quantize_model(tiny_mixture(), "fp8_w8a16", skip=("experts", "lm_head"))
    with pytest.raises(ValueError, match=r"unquantized experts.*load_into"):
        lowprec.quantize_model(tiny_mixture(), "fp8_w8a16").load_state_dict(old.state_dict(), strict=False)
    filled = lowprec.load_into(tiny("Qwen3MoeForCausalLM"), old.state_dict(), recipe="fp8_w8a16")
    assert filled(TOKENS).logits.equal(old(TOKENS).logits)


@pytest.mark.parametrize("name", ["Qwen3Moe", "Llama4"])
def test_lora_elsewhere_gets_the_gradients_of_the_float_model(name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(lowprec.quantize_model(tiny_mixture(name), "nvfp4_w4a16"), config)
    twin = lowprec.dequantize_model(copy.deepcopy(model))
    for each in (model, twin):
        each(TOKENS, labels=TOKENS).loss.backward()
    trained = {own: each for own, each in model.named_parameters() if each.requires_grad}
    assert len(trained) == 8
    for own, parameter in trained.items():
        expected = twin.get_parameter(own).grad
        assert (parameter.grad - expected).norm() <= 1e-3 * expected.norm(), own


def test_an_adapter_on_the_experts_keeps_them_float_and_is_refused_by_quantized_ones(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = lowprec.quantize_model(peft.get_peft_model(tiny_mixture(), config), "fp8_w8a16")
    assert not experts_of(model) and "adapter reads its weights" in repr(lowprec.summary(model))
    model.save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning), pytest.raises(lowprec.LowprecError, match="adapter on the experts"):
        peft.PeftModel.from_pretrained(lowprec.quantize_model(tiny_mixture(), "fp8_w8a16"), tmp_path)


@pytest.mark.parametrize("is_trainable", [False, True])
def test_load_into_leaves_the_experts_biases_as_trainable_as_they_were(is_trainable):
    state = lowprec.quantize_model(OneLayer("GptOss"), "nvfp4_w4a16").state_dict()
    model = lowprec.load_into(OneLayer("GptOss").requires_grad_(is_trainable), state)
    (experts,) = (each for each in model.modules() if isinstance(each, Experts))
    assert experts.gate_up.bias.requires_grad == experts.down.bias.requires_grad == is_trainable


def test_warmup_takes_top_k_from_its_argument_or_a_config_and_never_guesses():
    model, slots = lowprec.quantize_model(OneLayer(), "fp8_w8a16"), set()
    model.experts.register_forward_pre_hook(lambda layer, inputs: slots.add(inputs[1].shape[1]))
    for top_k in (None, 0, True, 2.0):
        with pytest.raises(ValueError, match="top_k"):
            lowprec.warmup(model, 1, top_k)
    model.config = SimpleNamespace(moe_k=3)
    lowprec.warmup(model, 1)
    lowprec.warmup(model, 1, top_k=1)
    assert slots == {1, 3}
