"""transformers and vLLM read what `save` writes rightly or raise, or else `save` refuses."""

import json
import re

import pytest
import torch
import transformers

import lowprec
from lowprec.formats.recipes import RECIPES
from lowprec.nn import Linear
from tests.checkpoints.conftest import safetensors
from tests.checkpoints.support import TOKENS, Q, layers, mixed, quantized, saved_quantization, tied_qwen
from tests.checkpoints.tiny import tiny
from tests.helpers.support import BF16, FP32, assert_rows_close
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama


def is_ignored(folder, name):
    """By the rule of compressed-tensors, which vLLM follows."""
    ignore = saved_quantization(folder)["ignore"]
    return name in ignore or any(re.match(each[3:], name) for each in ignore if each.startswith("re:"))


def assert_refused(model, tmp_path, message):
    with pytest.raises(ValueError, match=message):
        lowprec.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", [*RECIPES, "mixed"])
def test_the_real_compressed_tensors_reads_what_we_write(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    model = mixed() if recipe == "mixed" else quantized(recipe, tied_qwen, calibration=[TOKENS])
    # It decodes NVFP4 to bfloat16, whatever the model's type.
    dtype, tolerance = (FP32, 1e-6) if recipe.startswith("fp8") else (BF16, 2**-7)
    lowprec.save(model.to(dtype), tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert_rows_close(theirs(TOKENS).logits, model(TOKENS).logits, 0.2 if "w4a4" in recipe else 0.05)
    for name, layer in layers(model).items():
        torch.testing.assert_close(
            theirs.get_submodule(name).weight.to(FP32), layer.weight.dequantize(), rtol=tolerance, atol=0
        )


@pytest.mark.parametrize(
    ("architecture", "block", "expert_layer"),
    [("Qwen3MoeForCausalLM", "mlp", "gate_proj"), ("MixtralForCausalLM", "block_sparse_moe", "w1")],
)
def test_routers_and_16_bit_experts_are_ignored_and_published_alike(
    tmp_path, architecture, block, expert_layer
):
    lowprec.save(lowprec.quantize_model(tiny(architecture), {"self_attn": "nvfp4_w4a16"}), tmp_path)
    expert = f"model.layers.0.{block}.experts.0.{expert_layer}"
    assert is_ignored(tmp_path, f"model.layers.0.{block}.gate") and is_ignored(tmp_path, expert)
    assert not is_ignored(tmp_path, Q)
    assert f"{expert}.weight" in safetensors.load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16"])
def test_transformers_reads_16_bit_experts_beside_quantized_layers(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    model = lowprec.quantize_model(tiny("Qwen3MoeForCausalLM").to(BF16), {"self_attn": recipe})
    lowprec.save(model, tmp_path)
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert theirs.get_parameter(name).equal(model.get_parameter(name))
    tokens = TOKENS + 1  # the padding token's logits are all zero
    assert_rows_close(theirs(tokens).logits, model(tokens).logits, 0.2)


def test_a_quantized_conv1d_is_refused(tmp_path):
    assert_refused(quantized("nvfp4_w4a16", tiny_gpt2), tmp_path, r"c_attn.*Conv1D.*state_dict")


def test_16_bit_experts_that_transformers_would_replace_are_refused(tmp_path):
    model = lowprec.quantize_model(tiny("Llama4ForCausalLM"), {"self_attn": "fp8_w8a16"})
    assert_refused(model, tmp_path, "feed_forward.experts.*random weights")


def test_nvfp4_activations_without_a_static_scale_are_refused(tmp_path, fail, folder):
    assert_refused(quantized("nvfp4_w4a4"), tmp_path, f"{Q} and 6 more.*calibration")
    assert "--calibration" in fail("quantize", folder, str(tmp_path / "out"), "--recipe", "nvfp4_w4a4")


def test_joined_layers_with_their_own_global_scales_are_refused(tmp_path):
    model = quantized("nvfp4_w4a16", skip=("q_proj", "lm_head"))
    model.get_submodule(Q).weight.data *= 3
    model.set_submodule(Q, Linear.from_linear(model.get_submodule(Q), "nvfp4_w4a16"))
    assert_refused(model, tmp_path, f"{Q}.*k_proj.*different global scales")


def test_joined_layers_with_their_own_input_scales_are_refused(tmp_path):
    model = quantized("nvfp4_w4a4", calibration=[TOKENS])
    model.set_submodule(Q, Linear(model.get_submodule(Q).weight, None, "nvfp4", input_global_scale=3.0))
    assert_refused(model, tmp_path, f"{Q}.*different input scales")


def test_joined_layers_whose_recipes_vllm_cannot_tell_apart_are_refused(tmp_path):
    model = lowprec.quantize_model(quantized("fp8_w8a8", skip=("q_proj", "lm_head")), "fp8_w8a16")
    assert_refused(model, tmp_path, f"{Q}.*different recipes")


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_the_inputs_of_linear_attention_share_a_global_scale(tmp_path, method):
    model = tiny("Qwen3_5ForCausalLM")
    model.model.layers[0].linear_attn.in_proj_z.weight.data *= 3
    lowprec.save(lowprec.quantize_model(model, "nvfp4_w4a16", method=method), tmp_path)
    stored = safetensors.load_file(tmp_path / "model.safetensors")
    scales = [scale for name, scale in stored.items() if re.search(r"\.0\..*_(qkv|z)\.weight_global", name)]
    assert len(scales) == 2 and scales[0] == scales[1]


@pytest.mark.parametrize("options", [(), ("--kv", "fp8")])
def test_an_fp8_cache_is_declared_only_on_request(run, folder, text, tmp_path, options):
    out = tmp_path / "out"
    run("quantize", folder, str(out), "--recipe", "fp8_w8a16", "--calibration", text, *options)
    has_scales = hasattr(lowprec.load(out).model.layers[0].self_attn, "kv_scales")
    assert has_scales == bool(saved_quantization(out)["kv_cache_scheme"]) == bool(options)


def test_an_fp8_cache_is_not_declared_while_a_layer_lacks_its_scales(tmp_path):
    model = lowprec.quantize_model(
        tiny("LlamaForCausalLM"), "fp8_w8a16", calibration=[TOKENS], kv_cache="fp8"
    )
    del model.model.layers[1].self_attn.kv_scales
    lowprec.save(model, tmp_path)
    assert saved_quantization(tmp_path)["kv_cache_scheme"] is None


def test_a_head_of_its_own_is_not_called_tied(tmp_path):
    model = quantized("fp8_w8a16", tiny_llama)
    model.config.tie_word_embeddings = True
    lowprec.save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
