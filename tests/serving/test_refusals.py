"""What cannot be served stops the engine as it starts, with the cause."""

import importlib
import sys
from importlib import metadata

import pytest
import torch

import lowprec
from lowprec.checkpoints.dialects.base import Scheme
from tests.serving.engines import engine, mixture, sample, toy

Q = "model.layers.0.self_attn.q_proj"


def assert_refused(folder, message, quantization="lowprec", **options):
    # vLLM's config turns a ValueError into pydantic's.
    with (
        pytest.raises((lowprec.LowprecError, ValueError), match=message),
        engine(folder, quantization, **options),
    ):
        pass


def test_a_16_bit_checkpoint_needs_a_recipe(tmp_path):
    toy().save_pretrained(tmp_path)
    assert_refused(tmp_path, "is not quantized.* --quantization lowprec_nvfp4_w4a16")


def test_a_quantized_checkpoint_takes_no_recipe(tmp_path):
    assert_refused(sample("ct-nvfp4", tmp_path).path, "already quantized", "lowprec_fp8_w8a8")


def test_another_format_is_named(tmp_path):
    checkpoint = sample("ct-nvfp4", tmp_path)
    with checkpoint.config() as config:
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    assert_refused(checkpoint.path, "quant_method is 'gptq', but lowprec reads")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{Q}.weight_scale_2", None, "q_proj.weight_scale_2 is missing"),
        ("model.norm.weight", None, "model.norm.weight is missing"),
        (f"{Q}.weight_scale_2", torch.tensor(torch.nan), "q_proj.weight_scale_2 holds NaN"),
        (
            f"{Q}.pre_quant_scale",
            torch.ones(128),
            "pre_quant_scale may belong to a feature that lowprec lacks",
        ),
        (
            "lm_head.weight",
            torch.ones(256, 128).to(torch.float8_e4m3fn),
            "lm_head.weight is torch.float8_e4m3fn",
        ),
    ],
)
def test_a_bad_tensor_is_named(name, value, message, tmp_path):
    checkpoint = sample("modelopt-nvfp4", tmp_path)
    with checkpoint.tensors() as tensors:
        tensors.pop(name, None)
        tensors |= {} if value is None else {name: value}
    assert_refused(checkpoint.path, message)


def test_experts_take_no_adapter(tmp_path):
    lowprec.save(lowprec.quantize_model(mixture(), "fp8_w8a16"), tmp_path)
    assert_refused(tmp_path, "no LoRA adapter on experts.* --lora-target-modules", enable_lora=True)


def test_a_layer_that_vllm_builds_in_16_bits_gets_no_codes(tmp_path, monkeypatch):
    from vllm.model_executor.models import qwen3

    kind = qwen3.RowParallelLinear
    monkeypatch.setattr(
        qwen3, "RowParallelLinear", lambda *sizes, **given: kind(*sizes, **given | {"quant_config": None})
    )
    lowprec.save(lowprec.quantize_model(toy(), "fp8_w8a16"), tmp_path)
    assert_refused(tmp_path, "vLLM builds model.layers.0.mlp.down_proj without quantization")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_format": "sharded_state"}, "leave out --load-format sharded_state"),
        ({"additional_config": {"lowprec_skip": ["mlp"]}}, "lowprec_skip is for a recipe"),
        ({"additional_config": {"lowprec-fuse": False}}, "did you mean 'lowprec_fuse'"),
        ({"additional_config": {"lowprec_fuse": "false"}}, "must be true or false, not 'false'"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, message, tmp_path):
    assert_refused(sample("ct-nvfp4", tmp_path).path, message, **options)


def test_ranks_may_not_cut_a_block():
    from lowprec.integrations.vllm.rows import Rows

    with pytest.raises(
        lowprec.LowprecError, match="each rank 24 of the 96 inputs of down_proj, which cuts nvfp4"
    ):
        Rows("down_proj", Scheme(lowprec.Format.NVFP4), (24, 96), torch.device("cpu"))


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0rc1"])
def test_another_version_of_vllm_is_named(version, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    monkeypatch.delitem(sys.modules, "lowprec.integrations.vllm", raising=False)
    with pytest.raises(lowprec.LowprecError, match=f"works with vllm.* and {version} is installed"):
        importlib.import_module("lowprec.integrations.vllm")
