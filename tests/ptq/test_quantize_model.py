import copy
import re
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import lowprec
from lowprec.nn import Linear, prepare_qat
from tests.helpers.support import DEVICE, FP32, NAN, assert_rows_close, every_recipe, gaussian
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama
from tests.ptq.support import Watcher, quantized_names, stack


@every_recipe
@pytest.mark.parametrize(("build", "layers"), [(tiny_llama, 7), (tiny_gpt2, 4)])
def test_a_language_model_stays_close_and_its_state_round_trips(recipe, build, layers):
    model, other = build().to(DEVICE), build().to(DEVICE)
    tokens = torch.randint(100, (2, 9), device=DEVICE)
    original = model(tokens).logits
    assert lowprec.quantize_model(model, recipe) is model
    assert len(quantized_names(model)) == layers
    logits = model(tokens).logits
    assert not torch.equal(logits, original)
    assert_rows_close(logits, original, 0.3 if "fp4" in recipe else 0.1)
    lowprec.quantize_model(other, recipe).load_state_dict(model.state_dict())
    assert torch.equal(other(tokens).logits, logits)


def test_a_square_conv1d_is_transposed():
    model = tiny_gpt2().to(DEVICE)
    attention = model.transformer.h[0].attn
    x = gaussian(3, 64, dtype=FP32)
    original = attention.c_proj(x)
    lowprec.quantize_model(model, "fp8_w8a16")
    assert_rows_close(attention.c_proj(x), original, 0.05)


def test_each_skipped_layer_is_reported_with_its_reason(caplog):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "good": nn.Linear(32, 8),
            "lm_head": nn.Linear(32, 8),
            "narrow": nn.Linear(24, 8),
            "wide": nn.Linear(32, 8, dtype=torch.float64),
            "custom": Doubled(32, 8),
            "hooked": nn.Linear(32, 8),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)),
            "attention": nn.MultiheadAttention(32, 2),
        }
    )
    model.hooked.register_forward_hook(lambda *_: None)
    lowprec.quantize_model(model, "nvfp4_w4a16")
    assert quantized_names(model) == ["good"]
    for line in (
        "lm_head: skip names it",
        "narrow: its input width, 24, is not a multiple of 16",
        "wide: its weight is torch.float64",
        "custom: it has a forward of its own",
        "hooked: it has hooks",
        "normed: its weight is not a plain parameter",
        "attention.out_proj: MultiheadAttention reads",
    ):
        assert line in caplog.text


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("1", ["10.0", "10.10"]),
        (["10"], ["1.0"]),
        (["*.0"], ["1.10", "10.10"]),
        (["1.0"], ["1.10", "10.0", "10.10"]),
        ([r"re:1\."], ["10.0", "10.10"]),
        ([r"re:(?!.*\.10)"], ["1.10", "10.10"]),
    ],
)
def test_skip_matches_whole_parts_of_a_name(skip, left):
    model = nn.ModuleDict(
        {a: nn.ModuleDict({b: nn.Linear(16, 16) for b in ("0", "10")}) for a in ("1", "10")}
    )
    assert quantized_names(lowprec.quantize_model(model, "fp8_w8a8", skip=skip)) == left


@pytest.mark.parametrize("convert", [partial(lowprec.quantize_model, recipe="fp8_w8a8"), prepare_qat])
@pytest.mark.parametrize(
    "pattern", ["donw_proj", "re:down_proj", "re:.*mlp$", "down_proj.weight", "re:(", ""]
)
def test_a_pattern_that_matches_nothing_is_refused_before_anything_changes(convert, pattern):
    model = tiny_llama()
    before = list(model.modules())
    with pytest.raises(ValueError, match=re.escape(f"{pattern!r} in skip")):
        convert(model, skip=["lm_head", pattern])
    assert list(model.modules()) == before


def test_skip_may_name_a_missing_head_or_what_is_never_quantized():
    model = lowprec.quantize_model(tiny_llama().model, "fp8_w8a8", skip=["lm_head", "embed_tokens", "*norm"])
    assert len(quantized_names(model)) == 7


def test_a_head_that_skip_leaves_out_is_quantized_and_logged(caplog):
    model = lowprec.quantize_model(tiny_llama(), "fp8_w8a8", skip="down_proj")
    assert isinstance(model.lm_head, Linear) and "replaced the output head, lm_head" in caplog.text


def test_a_layer_gets_the_first_recipe_that_matches_unless_skip_names_it():
    recipes = {"re:.*down_proj": "fp8_w8a8", "mlp": "nvfp4_w4a16", "[qk]_proj": "fp8_w8a16"}
    model = lowprec.quantize_model(tiny_llama(), recipes, skip="k_proj")
    layers = {name.rpartition(".")[2]: model.get_submodule(name) for name in quantized_names(model)}
    assert {name: (layer.weight.format, layer.activations) for name, layer in layers.items()} == {
        "q_proj": ("fp8_token", None),
        "gate_proj": ("nvfp4", None),
        "up_proj": ("nvfp4", None),
        "down_proj": ("fp8_token", "fp8_token"),
    }


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ({}, "is empty"),
        ({"7": "fp8_w8a8"}, "'7' in recipe matches no layer"),
        ({"0": "fp8"}, "Unknown recipe 'fp8'"),
        ({0: "fp8_w8a8"}, "names or patterns, not 0"),
        ({"0": "fp8_w8a8", "*": "nvfp4_w4a16"}, "0 and 1 share a weight"),
    ],
)
def test_a_bad_mapping_is_refused_before_anything_changes(recipes, message):
    model = stack()
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=message):
        lowprec.quantize_model(model, recipes)
    assert not quantized_names(model)


def test_a_head_tied_to_the_embedding_stays_tied(caplog):
    model = lowprec.quantize_model(tiny_gpt2(), "nvfp4_w4a16", skip=())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert "lm_head: its weight is tied to transformer.wte" in caplog.text


def test_layers_with_one_weight_keep_one_weight_through_copies_and_moves():
    model = stack()
    model[1].weight = model[0].weight
    model.append(model[2])
    lowprec.quantize_model(model, "nvfp4_w4a16")
    for each in (model, copy.deepcopy(model).half(), copy.deepcopy(model).to("meta")):
        assert each[0].qweight is each[1].qweight
        assert each[0].bias is not each[1].bias
        assert each[2] is each[3]


def test_a_layer_tied_to_a_skipped_one_is_skipped_too():
    model = stack()
    model[1].weight = nn.Parameter(model[0].weight.data)
    assert quantized_names(lowprec.quantize_model(model, "fp8_w8a8", skip="0")) == ["2"]


def test_torchs_own_transformer_layer_runs():
    model, x = (
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).to(DEVICE).eval(),
        gaussian(2, 5, 32, dtype=FP32),
    )
    with torch.no_grad():
        original = model(x)
        assert_rows_close(lowprec.quantize_model(model, "fp8_w8a16")(x), original, 0.05)
    assert quantized_names(model) == ["linear1", "linear2"]


def test_a_module_that_reads_a_weight_itself_still_runs_and_warns():
    model, x = lowprec.quantize_model(stack(), "fp8_w8a16"), gaussian(32, 3, dtype=FP32)
    with pytest.warns(lowprec.LowprecWarning, match="matmul.*dequantizes it"):
        assert torch.equal(model[0].weight @ x, model[0].weight.dequantize() @ x)


def test_weights_outside_linear_layers_are_reported(caplog):
    model = stack()
    model.experts = nn.Parameter(torch.ones(4, 32, 32))
    lowprec.quantize_model(model, "fp8_w8a8")
    assert "skipped experts: it is not in a linear layer" in caplog.text


def test_layers_that_a_float16_model_keeps_in_float32_are_left(caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    model = lowprec.quantize_model(
        transformers.T5EncoderModel(transformers.T5Config(**sizes)).half(), "fp8_w8a16"
    )
    assert "DenseReluDense.wo: the model keeps it in float32" in caplog.text
    assert len(quantized_names(model)) == 5


@pytest.mark.parametrize("dtype", [FP32, torch.bfloat16])
@pytest.mark.parametrize("pattern", ["mlp.down_proj", "down_proj.weight"])
def test_a_layer_that_must_be_float32_in_any_model_is_left(dtype, pattern):
    model = tiny_llama().to(dtype)
    model._keep_in_fp32_modules_strict = {pattern}
    lowprec.quantize_model(model, "fp8_w8a16")
    assert len(quantized_names(model)) == 6 and not isinstance(model.model.layers[0].mlp.down_proj, Linear)


def test_a_layer_that_the_loader_has_widened_by_part_of_its_name_is_left():
    model = tiny_llama().bfloat16()
    model._keep_in_fp32_modules = {"down"}
    assert len(quantized_names(lowprec.quantize_model(copy.deepcopy(model), "fp8_w8a16"))) == 7
    model.model.layers[0].mlp.down_proj.float()
    assert len(quantized_names(lowprec.quantize_model(model, "fp8_w8a16"))) == 6


def test_a_nan_weight_is_named_before_anything_changes():
    model = stack()
    model[2].weight.data[0, 0] = NAN
    with pytest.raises(lowprec.LowprecError, match="weight of 2 holds NaN"):
        lowprec.quantize_model(model, "fp8_w8a8")
    assert quantized_names(model) == []


def test_after_a_failure_every_layer_works_and_a_second_call_finishes(register):
    model, x = stack(), gaussian(3, 32, dtype=FP32)
    original = model(x)

    def run_out_of_memory():
        if len(quantized_names(model)) == 2:
            raise torch.OutOfMemoryError

    register("failing", Watcher(run_out_of_memory))
    with pytest.raises(torch.OutOfMemoryError):
        lowprec.quantize_model(model, "fp8_w8a16")
    assert_rows_close(model(x), original, 0.1)
    with lowprec.override(lowprec_disabled_backends="failing"):
        assert quantized_names(lowprec.quantize_model(model, "fp8_w8a16")) == ["0", "1", "2"]


def test_each_float_weight_is_freed_before_the_next_is_quantized(register):
    model, alive = stack(), []
    weights = [weakref.ref(layer.weight) for layer in model]
    register("watcher", Watcher(lambda: alive.append(sum(weight() is not None for weight in weights))))
    lowprec.quantize_model(model, "nvfp4_w4a16")
    assert alive == [3, 2, 1]
    assert all(weight() is None for weight in weights)


def test_progress_goes_to_stderr(capsys):
    lowprec.quantize_model(stack(), "fp8_w8a8")
    captured = capsys.readouterr()
    assert (captured.out, "Quantizing to fp8_w8a8" in captured.err) == ("", True)
