"""Other spellings of the samples, as vLLM reads them. Each must give the model that the sample gives."""

import json

import pytest
import torch

import lowprec
from lowprec.checkpoints import files, layers, packing
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.formats.recipes import RECIPES
from tests.checkpoints.conftest import SAMPLES, edited_tensors, safetensors
from tests.checkpoints.support import TOKENS, Q, assert_same_model
from tests.checkpoints.tiny import tiny
from tests.helpers.support import NAN

ATTENTION = "model.layers.0.self_attn"
SIDECAR = json.loads((SAMPLES / "modelopt-nvfp4/hf_quant_config.json").read_text())
FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def quark(weight, inputs):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}}


def quark_nvfp4(is_dynamic):
    codes = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": is_dynamic}
    return [codes, {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}]


QUARK_BLOCKS = quark(
    {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]},
    {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 128, "is_dynamic": True},
)


def rename(tensors, old, new, change=lambda tensor: tensor):
    for name in [name for name in tensors if name.endswith(old)]:
        tensors[name.removesuffix(old) + new] = change(tensors.pop(name))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("hf-fp8-block", {"fmt": "float8_e4m3fn"}),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4"}),
        ("modelopt-nvfp4", {"quant_method": "modelopt_mixed", "quant_algo": "nvfp4"}),
        ("modelopt-nvfp4", {"kv_cache_quant_algo": "none", "ignore": []}),
        ("ct-fp8-channel-dynamic", {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}),
        ("ct-fp8-block", {"config_groups": {"FP8_BLOCK": ["Linear"]}, "ignore": ["an.older.name"]}),
    ],
)
def test_a_field_may_be_spelled_otherwise(sample, name, fields):
    checkpoint = sample(name)
    with checkpoint.config() as config:
        config["quantization_config"] |= fields
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / name))


@pytest.mark.parametrize(
    ("name", "section", "renaming"),
    [
        ("modelopt-nvfp4", {"quant_method": "modelopt"}, None),
        ("modelopt-nvfp4", {"quant_method": "modelopt", **SIDECAR}, None),
        ("modelopt-nvfp4", quark(quark_nvfp4(False), quark_nvfp4(True)), ("input_scale", "input_scale_2")),
        ("hf-fp8-block", QUARK_BLOCKS, ("_inv", "")),
        (
            "hf-fp8-block",
            {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 128},
            ("_inv", "", lambda scale: scale[:, None, :, None]),
        ),
        ("ct-fp8-channel-dynamic", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, None),
    ],
)
def test_another_dialect_gives_the_same_model(sample, name, section, renaming):
    checkpoint = sample(name)
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        config["quantization_config"] = section
        if renaming:
            rename(tensors, *renaming)
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / name))


@pytest.mark.parametrize("scale", ["q_scale", "q_proj.q_scale", "q_proj.output_scale", "prob_output_scale"])
def test_a_scale_for_fp8_attention_is_dropped_with_a_warning(sample, scale):
    checkpoint = sample("ct-fp8-block")
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        group = {"targets": ["LlamaAttention"], "weights": None, "input_activations": FP8_CACHE}
        config["quantization_config"]["config_groups"]["attention"] = group
        tensors[f"{ATTENTION}.{scale}"] = torch.ones(1)
    with pytest.warns(lowprec.LowprecWarning, match=f"{scale}.*16 bits"):
        assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "ct-fp8-block"))
    lowprec.load(checkpoint.path, weight_only=True)


def test_the_scales_of_an_nvfp4_cache_are_not_taken_for_fp8s(sample):
    checkpoint = sample("modelopt-fp8-kv")
    with checkpoint.config() as config:
        config["quantization_config"]["kv_cache_scheme"] = "NVFP4"
    with pytest.warns(lowprec.LowprecWarning, match="NVFP4 KV cache"):
        assert not hasattr(lowprec.load(checkpoint.path).get_submodule(ATTENTION), "kv_scales")


def test_weight_only_judges_no_scale_that_it_drops(sample):
    checkpoint = sample("modelopt-fp8-kv")
    with checkpoint.tensors() as tensors:
        tensors[f"{Q}.input_scale"] = torch.tensor(NAN)
        tensors[f"{Q}.input_zero_point"] = torch.ones(1)
        tensors[f"{ATTENTION}.k_proj.k_scale"] = torch.zeros(7)
    expected = lowprec.load(SAMPLES / "modelopt-fp8-kv", weight_only=True)
    assert_same_model(lowprec.load(checkpoint.path, weight_only=True), expected)


def test_kv_scales_may_lie_under_a_fused_projection(tmp_path):
    model = lowprec.quantize_model(tiny("Phi3ForCausalLM"), "fp8_w8a8", calibration=[TOKENS], kv_cache="fp8")
    lowprec.save(model, tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for scale in ("k_scale", "v_scale"):
            rename(tensors, f"self_attn.{scale}", f"self_attn.qkv_proj.{scale}")
    assert_same_model(lowprec.load(tmp_path), model)


def test_a_scale_may_be_zero_only_over_codes_of_zero(sample):
    checkpoint = sample("ct-fp8-channel-dynamic")
    with checkpoint.tensors() as tensors:
        tensors[f"{Q}.weight_scale"][3] = 0
    with pytest.raises(lowprec.LowprecError, match="weight_scale holds 0"):
        lowprec.load(checkpoint.path)
    with checkpoint.tensors() as tensors:
        tensors[f"{Q}.weight"].view(torch.uint8)[3] = 0
    weight = lowprec.load(checkpoint.path).get_submodule(Q).weight.dequantize()
    assert weight.equal(tensors[f"{Q}.weight"].float() * tensors[f"{Q}.weight_scale"].float())


@pytest.mark.parametrize("recipe", RECIPES)
def test_tensors_cut_along_the_described_axes_build_the_layers_shard(recipe):
    layer = lowprec.nn.Linear.from_linear(torch.nn.Linear(256, 256, bias=False), recipe)
    scheme = packing.scheme_of("layer", layer)
    parts = packing.layer_tensors(layer, scheme)
    specs = layers.stored_tensors(CompressedTensors.names, scheme, (256, 256)).values()
    assert {spec.names[0]: (spec.shape, spec.dtype) for spec in specs} == {
        name: (part.shape, part.dtype) for name, part in parts.items()
    }
    for dim, shape in enumerate([(128, 256), (256, 128)]):
        axes = {spec.names[0]: (spec.output_axis, spec.input_axis)[dim] for spec in specs}
        shards = {
            f"layer.{name}": part if axes[name] is None else part.chunk(2, axes[name])[1]
            for name, part in parts.items()
        }
        stored = layers.read_layer(
            files.LoadedTensors(shards), "layer", CompressedTensors.names, scheme, shape
        )
        shard = layers.build_layer(stored, torch.float32, torch.device("cpu"))
        assert shard.weight.dequantize().equal(layer.weight.dequantize().chunk(2, dim)[1])


def test_a_file_with_ten_times_the_tensors_is_opened_no_more_often(tmp_path, monkeypatch):
    opened = []
    real = files._opened
    monkeypatch.setattr(files, "_opened", lambda file: opened.append(file.parent.name) or real(file))
    for count in (100, 1000):
        (folder := tmp_path / str(count)).mkdir()
        safetensors.save_file({str(name): torch.ones(2048) for name in range(count)}, folder / files.WEIGHTS)
        tensors = files.Tensors(folder)
        assert all(tensors.read(name).all() for name in tensors.entries)
    assert 0 < opened.count("1000") <= opened.count("100") + 1


def test_a_revision_a_subfolder_and_a_token_reach_the_hub(monkeypatch):
    asked = {}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **options: asked.update(options) or SAMPLES
    )
    model = lowprec.load("someone/model", revision="v2", subfolder="ct-nvfp4", token="mine")
    assert (asked["revision"], asked["token"]) == ("v2", "mine")
    assert "ct-nvfp4/config.json" in asked["allow_patterns"]
    assert_same_model(model, lowprec.load(SAMPLES, subfolder="ct-nvfp4"))
    for options in ({"subfolder": "../samples"}, {"revision": "v2"}):
        with pytest.raises(lowprec.LowprecError, match=next(iter(options))):
            lowprec.load(SAMPLES, **options)
