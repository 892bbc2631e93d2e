"""Each error names the file, and the tensor or the field."""

import re

import pytest
import torch

import lowprec
from tests.checkpoints.support import Q
from tests.helpers.support import FN, FP16, NAN

GROUP = "config_groups.group_0"


def refused(checkpoint, *parts, **options):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, parts))) as caught:
        lowprec.load(checkpoint.path, **options)
    assert isinstance(caught.value, lowprec.LowprecError)


@pytest.mark.fault(kind="foreign-checkpoint")
@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("ct-nvfp4", f"{Q}.weight_packed", None, "is missing"),
        ("ct-nvfp4", f"{Q}.weight_global_scale", None, "is missing"),
        ("ct-nvfp4", "model.norm.weight", None, "is missing"),
        ("ct-nvfp4", "lm_head.weight", None, "is missing"),
        ("hf-fp8-block", f"{Q}.weight_scale_inv", None, "is missing"),
        ("ct-nvfp4", f"{Q}.weight_scale", lambda x: x.fill_(NAN), "NaN"),
        ("ct-nvfp4", f"{Q}.weight_scale", lambda x: x.fill_(-1), "negative"),
        ("ct-nvfp4", f"{Q}.weight_scale", lambda x: x.float(), "is torch.float32"),
        ("ct-nvfp4", f"{Q}.input_global_scale", lambda x: x * NAN, "NaN"),
        ("modelopt-nvfp4", f"{Q}.weight_scale_2", lambda x: x * 0, "holds 0"),
        ("modelopt-fp8-kv", "model.layers.0.self_attn.k_proj.k_scale", lambda x: x / 0, "holds inf"),
        ("modelopt-fp8-kv", f"{Q}.weight", lambda x: x.bfloat16(), "is torch.bfloat16"),
        ("ct-fp8-block", "lm_head.weight", lambda x: x.to(FN), "is torch.float8_e4m3fn"),
        ("ct-fp8-block", f"{Q}.weight", lambda x: x[:64], "has shape (64, 128)"),
        (
            "ct-fp8-block",
            "model.layers.0.mlp.up_proj.weight_scale",
            lambda x: x.view(1, 2),
            "has shape (1, 2)",
        ),
        ("ct-fp8-channel-dynamic", f"{Q}.weight_scale", lambda x: x[:1], "has shape (1, 1)"),
        ("ct-fp8-block", f"{Q}.weight_zero_point", lambda x: torch.ones(1), "is not zero"),
        ("ct-fp8-block", f"{Q}.weight_shape", lambda x: torch.tensor(128), "contradicts the config"),
        ("modelopt-nvfp4", f"{Q}.pre_quant_scale", lambda x: torch.ones(128), "has no place"),
    ],
)
def test_a_bad_tensor(sample, name, tensor, change, cause):
    checkpoint = sample(name)
    with checkpoint.tensors() as tensors:
        old = tensors.pop(tensor, None)
        tensors |= {tensor: change(old)} if change else {}
    refused(checkpoint, "model.safetensors", tensor, cause)


@pytest.mark.fault(kind="foreign-checkpoint")
@pytest.mark.parametrize(
    ("name", "field", "value", "cause"),
    [
        ("ct-nvfp4", "quant_method", "gptq", "'gptq'"),
        ("ct-nvfp4", "transform_config", {"config_groups": {"v": {"type": "hadamard"}}}, "rotations"),
        ("ct-nvfp4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24"),
        ("ct-nvfp4", "ignore", ["re:("], "regular expression"),
        ("ct-nvfp4", "ignore", ["re:a{9999999999}"], "regular expression"),
        ("ct-nvfp4", "ignore", ["re:" + "(" * 2000], "regular expression"),
        ("ct-fp8-block", f"{GROUP}.weights.block_structure", [2**64, 128], str(2**64)),
        ("ct-nvfp4", f"{GROUP}.weights.type", "int", "'int'"),
        ("ct-nvfp4", f"{GROUP}.weights.symmetric", False, "False"),
        (
            "ct-nvfp4",
            GROUP,
            {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 32}},
            "32",
        ),
        ("ct-fp8-block", f"{GROUP}.output_activations", {"num_bits": 8}, "quantized outputs"),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ", "NVFP4_AWQ"),
        ("modelopt-nvfp4", "group_size", 32, "32"),
        ("hf-fp8-block", "fmt", "e5m2", "e5m2"),
        ("hf-fp8-block", "weight_block_size", [128, 0], "0"),
        ("hf-fp8-block", "weight_block_size", [2**64, 128], str(2**64)),
        ("hf-fp8-block", "expert_dtype", "fp4", "fp4"),
    ],
)
def test_a_feature_that_we_lack(sample, name, field, value, cause):
    checkpoint, (*parents, last) = sample(name), ["quantization_config", *field.split(".")]
    with checkpoint.config() as section:
        for parent in parents:
            section = section[parent]
        section[last] = value
    refused(checkpoint, "config.json", field, cause)


def test_quarks_rotations(sample):
    checkpoint = sample("modelopt-fp8-kv")
    with checkpoint.config() as config:
        config["quantization_config"] = {
            "quant_method": "quark",
            "global_quant_config": {},
            "algo_config": [{"name": "rotation"}],
        }
    refused(checkpoint, "config.json", "algo_config", "rotation")


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"intermediate_size": 512}, ("model.safetensors", "gate_proj.weight", "has shape (256, 128)")),
        ({"num_hidden_layers": 1}, ("model.safetensors", "model.layers.1.", "has no place")),
        ({"quantization_config": None}, ("model.safetensors", "is torch.float8_e4m3fn")),
        ({"hidden_size": "wide"}, ("config.json", "hidden_size")),
        (
            {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}},
            ("config.json", "'mine'", "never run"),
        ),
        (
            {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]},
            ("model.safetensors", "experts", "is missing"),
        ),
    ],
)
def test_a_config_that_contradicts_the_tensors(sample, changes, parts):
    checkpoint = sample("ct-fp8-block")
    with checkpoint.config() as config:
        config |= changes
    refused(checkpoint, *parts)


def test_a_weight_too_large_for_float16(sample):
    checkpoint = sample("ct-fp8-block")
    with checkpoint.tensors() as tensors:
        tensors["model.norm.weight"][3] = 1e5
    refused(checkpoint, "model.norm.weight", "bfloat16", dtype=FP16)


@pytest.mark.parametrize("kept", [0, 100, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file(sample, name, kept):
    checkpoint = sample("ct-nvfp4")
    (checkpoint.path / name).write_bytes((checkpoint.path / name).read_bytes().rstrip()[:kept])
    refused(checkpoint, name)


def test_a_missing_shard_and_a_pickle(sample):
    checkpoint = sample("ct-nvfp4")
    places = checkpoint.split()
    checkpoint.index(places | {"lm_head.weight": "x" * 300 + ".safetensors"})
    refused(checkpoint, "x.safetensors is missing")
    checkpoint.index(places)
    (checkpoint.path / "model-1.safetensors").unlink()
    refused(checkpoint, "model-1.safetensors is missing")
    (checkpoint.path / "model.safetensors.index.json").rename(checkpoint.path / "pytorch_model.bin")
    refused(checkpoint, "only safetensors")


@pytest.mark.parametrize("place", ["../{}", "/{}", "a/../../{}", "..\\{}", "C:{}"])
def test_an_index_cannot_point_outside_its_folder(sample, place):
    checkpoint = sample("ct-nvfp4")
    checkpoint.index(checkpoint.split() | {"lm_head.weight": place.format("model-0.safetensors")})
    refused(checkpoint, "index.json", "lm_head.weight", "outside its folder")


def test_a_path_that_is_no_folder(tmp_path):
    for name in ("absent", "x" * 300):
        with pytest.raises(ValueError, match="not a folder"):
            lowprec.load(tmp_path / name)
    with pytest.raises(ValueError, match=r"Cannot read .*config.json"):
        lowprec.load(tmp_path)
