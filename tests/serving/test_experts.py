"""Models with experts on one rank."""

import pytest
import torch

import lowprec
from tests.serving.engines import assert_same_tokens, calibration, engine, mixture, reference, sample
from tests.serving.weights import assert_same_layers


def assert_served_as(model, folder, *quantization):
    with engine(folder, *quantization) as llm:
        assert_same_layers(llm, model)
        assert_same_tokens(llm, model)


@pytest.mark.parametrize(
    "name", ["ct-nvfp4-qwen3-moe", "modelopt-nvfp4-mixtral", "gpt-oss-mxfp4", "fp8-block-deepseek-v3"]
)
def test_other_tools_experts_give_the_tokens_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # it has no kernel for so small a head
    checkpoint = sample(f"experts/{name}", tmp_path)
    with checkpoint.config() as config:
        if config["model_type"] == "deepseek_v3":
            config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # as published; vLLM needs them
    assert_served_as(reference(checkpoint.path), checkpoint.path)


@pytest.mark.parametrize(
    ("family", "recipe"), [("Qwen3Moe", "nvfp4_w4a16"), ("GraniteMoe", "fp8_w8a8_tensor")]
)
def test_saved_experts_give_the_tokens_of_transformers(family, recipe, tmp_path):
    lowprec.save(lowprec.quantize_model(mixture(family), recipe, calibration=calibration()), tmp_path)
    assert_served_as(reference(tmp_path), tmp_path)


@pytest.mark.parametrize(("family", "recipe"), [("Mixtral", "fp8_w8a16"), ("GptOss", "mxfp4_w4a16")])
def test_a_recipe_gives_experts_the_values_of_quantize_model(family, recipe, tmp_path):
    mixture(family).save_pretrained(tmp_path)
    assert_served_as(lowprec.quantize_model(reference(tmp_path), recipe), tmp_path, f"lowprec_{recipe}")


@pytest.mark.parametrize("recipe", [None, "nvfp4_w4a16"])
def test_an_engine_in_bfloat16_rounds_no_scale(recipe, tmp_path):
    """vLLM makes the model's dtype the default one while it loads."""
    if recipe:
        mixture().save_pretrained(tmp_path)
        model = lowprec.quantize_model(reference(tmp_path, torch.bfloat16), recipe)
    else:
        tmp_path = sample("experts/modelopt-nvfp4-mixtral", tmp_path).path
        model = reference(tmp_path, torch.bfloat16)
    with engine(tmp_path, f"lowprec_{recipe}" if recipe else "lowprec", dtype=torch.bfloat16) as llm:
        assert_same_layers(llm, model)
