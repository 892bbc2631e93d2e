"""The method `refine`, and calibration on a model's own text."""

import copy

import pytest
import torch
from torch import nn

import lowprec
from lowprec.nn import Experts
from lowprec.ptq import gptq, own_text, refine
from lowprec.ptq.calibration import batches_of
from lowprec.ptq.descent import descend
from lowprec.ptq.regression import Regression, residual_gains
from tests.helpers.support import DEVICE
from tests.helpers.tiny_models import key_sharing_gemma4, tiny_gpt2, tiny_llama
from tests.ptq.support import quantized_names, stack
from tests.ptq.test_gptq import Residual, correlated


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + 0.5 * self.down(self.up(x).tanh())


def tiny_mixtral():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=256, num_key_value_heads=2, num_local_experts=4, **sizes)
    return transformers.MixtralForCausalLM(config).eval()


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4_w4a16", "fp8_w8a16"])
def test_refine_is_nearer_than_gptq_on_unseen_inputs_in_the_same_bytes(recipe):
    model = nn.Sequential(*(Block() for _ in range(4))).to(DEVICE)
    batches, unseen = correlated(2048, 64).split(512), [correlated(512, 64)]
    by_gptq, refined = (
        lowprec.quantize_model(copy.deepcopy(model), recipe, method=method, calibration=batches)
        for method in ("gptq", "refine")
    )
    assert (
        lowprec.compare(model, refined, unseen).error < 0.95 * lowprec.compare(model, by_gptq, unseen).error
    )
    assert lowprec.summary(refined).formats == lowprec.summary(by_gptq).formats


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_descent_raises_the_cost_of_no_row(format):
    weight, x = torch.randn(48, 160, device=DEVICE), correlated(400, 160)
    hessian = x.t() @ x
    start = gptq.refine(weight, lowprec.quantize(weight, format), hessian)
    errors = [(weight - each.dequantize()).double() for each in (start, descend(weight, start, hessian))]
    before, after = ((error @ gptq.damped(hessian).double() * error).sum(1) for error in errors)
    assert (after <= before * (1 + 1e-4)).all() and after.sum() < 0.99 * before.sum()


def test_a_regression_takes_what_the_inputs_explain_and_leaves_noise():
    x, weight, change = torch.randn(1024, 64), torch.zeros(256, 64), torch.randn(256, 64)

    def fitted(misses):
        regression = Regression(weight)
        regression.add(x, torch.ones(len(x)), misses, 512)
        return regression.corrected(weight)

    assert (fitted(x @ change.t()) - change).norm() < 0.5 * change.norm()
    noise = torch.randn(1024, 256)
    assert fitted(noise).norm() < 0.05 * torch.linalg.lstsq(x, noise).solution.norm()


def test_the_layers_that_add_to_the_residual_stream_are_found_with_their_factors():
    outputs = {name: torch.randn(20, 32) for name in ("query", "out", "down")} | {"up": torch.randn(20, 64)}
    update = 0.25 * outputs["out"] + outputs["down"]
    assert residual_gains(update, outputs) == pytest.approx({"out": 0.25, "down": 1}, rel=1e-4)
    assert residual_gains(update.tanh(), outputs) == {}


def test_a_token_that_the_result_ignores_gets_the_least_weight():
    class FirstToken(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[:1]

    model = FirstToken(nn.Linear(32, 32), nn.ReLU(inplace=True)).requires_grad_(False)
    weights = refine.token_weights(model, {"0": model[0]}, batches_of([torch.randn(4, 32)], model))
    assert weights["0"][0].tolist() == pytest.approx([4.3, 0.3, 0.3, 0.3])


def test_refine_does_without_gradients_where_the_model_gives_none(caplog):
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    model = Detached(nn.Linear(32, 32))
    lowprec.quantize_model(model, "nvfp4_w4a16", method="refine", calibration=[torch.randn(40, 32)])
    assert quantized_names(model) == ["0"] and "weighs all tokens alike" in caplog.text


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)])
def test_refine_takes_skip_connections_and_unused_layers_in_any_mode(mode, caplog):
    model, x = Residual(skips=1).to(DEVICE), correlated(300)
    with mode():
        refined = copy.deepcopy(model)
        lowprec.quantize_model(refined, "nvfp4_w4a16", method="refine", calibration=[x[:100], {"x": x[100:]}])
    searched = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")
    assert len(quantized_names(refined)) == 7 and all(module.training for module in refined.modules())
    assert lowprec.compare(model, refined, [x]).error < lowprec.compare(model, searched, [x]).error


def test_layers_that_a_router_feeds_are_not_fitted_to_other_tokens():
    theirs = torch.randn(64, 256) + 3
    ours = torch.cat([theirs[:32] + 0.1, theirs[32:].roll(1, 0)])
    misses = refine._difference(theirs, ours)
    torch.testing.assert_close(misses[:32], torch.full((32, 256), -0.1))
    assert not misses[32:].any()


def test_a_layer_that_runs_twice_is_refined_from_both_calls():
    layer = nn.Linear(96, 96)
    model, x = nn.Sequential(layer, nn.Tanh(), layer).to(DEVICE), correlated(500)
    refined = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16", method="refine", calibration=[x])
    searched = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")
    assert refined[0] is refined[2]
    assert lowprec.compare(model, refined, [x]).error < lowprec.compare(model, searched, [x]).error


@pytest.mark.parametrize("build", [key_sharing_gemma4, tiny_gpt2, tiny_mixtral])
def test_refine_takes_shared_keys_conv1d_and_experts(build):
    model, tokens = build(), [torch.randint(3, 256, (4, 48))]
    refined = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16", method="refine", calibration=tokens)
    searched = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")
    assert quantized_names(refined) == quantized_names(searched)
    assert any(isinstance(each, Experts) for each in refined.modules()) == (build is tiny_mixtral)
    assert all(each.grad is None for each in refined.parameters())
    assert lowprec.compare(model, refined, tokens).kl < lowprec.compare(model, searched, tokens).kl


def test_an_interrupt_leaves_every_layer_whole_and_a_second_call_finishes(monkeypatch):
    model, x, calls, one_weight = stack(), [torch.randn(40, 32)], [], gptq.refine

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return one_weight(*arguments)

    monkeypatch.setattr(gptq, "refine", interrupted)
    floats = [layer.weight.clone() for layer in model[1:]]
    with pytest.raises(KeyboardInterrupt):
        lowprec.quantize_model(model, "nvfp4_w4a16", method="refine", calibration=x)
    assert quantized_names(model) == ["0"]
    assert all(layer.weight.equal(weight) for layer, weight in zip(model[1:], floats, strict=True))
    lowprec.quantize_model(model, "nvfp4_w4a16", method="refine", calibration=x)
    assert quantized_names(model) == ["0", "1", "2"]


def tokens_of(batches):
    return torch.cat([batch.args[0] for batch in batches])


def test_a_models_own_text_is_fixed_and_varied_whatever_its_generation_config():
    model = tiny_gpt2().to(DEVICE)
    first = tokens_of(own_text.own_text(model, 256))
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, max_length=5)
    state = torch.manual_seed(5).get_state()
    assert tokens_of(own_text.own_text(model.train(), 256)).equal(first)
    assert torch.get_rng_state().equal(state) and model.training
    assert first.shape == (4, 64) and len(first.unique()) > 100


@pytest.fixture
def written(monkeypatch):
    """The number of tokens in each text that a model writes."""
    counts, write = [], own_text._continued

    def counted(model, prompts, length):
        counts.append(len(prompts) * length)
        return write(model, prompts, length)

    monkeypatch.setattr(own_text, "_continued", counted)
    return counts


def test_refine_on_a_narrow_text_is_nearer_on_others_for_adding_the_models_own(monkeypatch):
    model, narrow, unseen = tiny_llama(), [torch.randint(3, 11, (4, 64))], [torch.randint(3, 256, (8, 64))]

    def refined():
        return lowprec.quantize_model(
            copy.deepcopy(model), "nvfp4_w4a16", method="refine", calibration=narrow
        )

    first, again = refined(), refined()
    assert first(unseen[0]).logits.equal(again(unseen[0]).logits)
    monkeypatch.setattr(own_text, "_can_write", lambda model: False)
    assert lowprec.compare(model, first, unseen).kl < lowprec.compare(model, refined(), unseen).kl


@pytest.mark.parametrize(
    ("method", "real", "expected"), [("refine", 10, [40]), ("refine", 64, [128]), ("gptq", 64, [])]
)
def test_only_refine_adds_as_many_tokens_as_are_not_padding_up_to_a_limit(
    method, real, expected, written, monkeypatch
):
    monkeypatch.setattr(own_text, "TOKENS", 128)
    mask = (torch.arange(64) < real).long().repeat(4, 1)
    batch = {"input_ids": torch.randint(3, 256, (4, 64)), "attention_mask": mask}
    lowprec.quantize_model(tiny_gpt2(), "nvfp4_w4a16", method=method, calibration=[batch])
    assert written == expected


def test_refine_adds_nothing_to_a_models_own_text_or_to_embeddings(written):
    model = tiny_gpt2()
    for batches in (iter(own_text.own_text(model, 64)), [{"inputs_embeds": torch.randn(1, 32, 64)}]):
        lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16", method="refine", calibration=batches)
    assert written == [64]


def test_static_scales_come_from_the_given_batches_alone():
    model, tokens = tiny_llama(), [torch.randint(3, 11, (2, 32))]
    searched, refined = (
        lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a4", method=method, calibration=tokens)
        for method in ("search", "refine")
    )
    scales = [each.model.layers[0].mlp.down_proj.input_global_scale for each in (searched, refined)]
    assert scales[0].equal(scales[1])


def test_refine_does_without_its_own_text_if_the_model_fails_to_write(caplog):
    model = tiny_gpt2()
    model.generate = lambda **options: 1 / 0
    lowprec.quantize_model(model, "nvfp4_w4a16", method="refine", calibration=[torch.randint(256, (2, 32))])
    assert len(quantized_names(model)) == 4 and "only the batches that it was given" in caplog.text


def test_self_gives_static_scales_so_that_w4a4_can_be_saved(tmp_path, monkeypatch):
    model = tiny_llama()
    model.config.max_position_embeddings = 32
    monkeypatch.setattr(own_text.own_text, "__defaults__", (128,))
    lowprec.quantize_model(model, "nvfp4_w4a4", calibration="self", kv_cache="fp8")
    lowprec.save(model, tmp_path)
    attention = lowprec.load(tmp_path).model.layers[0].self_attn
    assert attention.q_proj.input_global_scale > 0 and attention.kv_scales.k_scale > 0


def test_self_is_refused_for_a_model_that_cannot_generate():
    transformers = pytest.importorskip("transformers")
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )
    for model in (stack(), tiny_llama().model, t5):
        with pytest.raises(ValueError, match="cannot generate"):
            lowprec.quantize_model(model, "fp8_w8a16", method="refine", calibration="self")
        assert not quantized_names(model)
