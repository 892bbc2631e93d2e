import codecs
import re
import shutil
import sys

import pytest
import torch

import lowprec
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import DOWN, RECIPES, Q, assert_same_model, every_sample, layers
from tests.helpers.processes import python
from tests.helpers.support import (
    BF16,
    DEVICE,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    assert_same_bytes,
    assert_same_values,
)


@every_sample
def test_weights_and_logits_match_the_tool_that_wrote_them(sample, name):
    expected, model = sample(name).expected, lowprec.load(SAMPLES / name, DEVICE, weight_only=True)
    for layer in (Q, DOWN):
        weight, rtol = model.get_submodule(layer).weight, 2**-7 if name == "modelopt-fp8-kv" else 0
        torch.testing.assert_close(
            weight.dequantize(BF16).cpu(), expected[f"{layer}.weight"], rtol=rtol, atol=0
        )
    assert {layer.activations for layer in layers(model).values()} == {None}
    assert_rows_close(model(expected["input_ids"].to(DEVICE)).logits, expected["logits"], 0.02)


@every_sample
def test_the_recipe_is_kept(sample, name):
    expected, model = sample(name).expected, lowprec.load(str(SAMPLES / name), DEVICE)
    assert {(layer.weight.format, layer.activations) for layer in layers(model).values()} == {RECIPES[name]}
    assert (len(layers(model)), model.dtype, model.training) == (
        10 if name == "hf-fp8-block" else 14,
        BF16,
        False,
    )
    tokens = expected["input_ids"].to(DEVICE)
    assert_rows_close(model(tokens).logits, expected["logits"], 0.25 if "nvfp4" in name else 0.07)
    assert model.generate(tokens[:, :4], max_new_tokens=2, min_new_tokens=2).shape[1] == 6


@pytest.mark.fault(kind="scale-direction")
@pytest.mark.parametrize(
    ("name", "codes", "scales"),
    [
        ("ct-nvfp4", "weight_packed", {"weight_global_scale": 2688, "input_global_scale": 64}),
        ("modelopt-nvfp4", "weight", {"weight_scale_2": 1 / 2688, "input_scale": 1 / 64}),
    ],
)
def test_each_dialects_global_scale_goes_its_own_way(sample, name, codes, scales):
    checkpoint = sample(name)
    with checkpoint.tensors() as tensors:
        for part, value in (scales | {codes: 0x77, "weight_scale": 448}).items():
            tensors[f"{Q}.{part}"].fill_(value)
    layer = lowprec.load(checkpoint.path).get_submodule(Q)
    torch.testing.assert_close(layer.weight.dequantize(), torch.ones(128, 128), rtol=1e-6, atol=0)
    assert layer.input_global_scale == 64


def test_static_scales_are_read_and_weight_only_drops_them(sample):
    checkpoint = sample("modelopt-fp8-kv")
    model = lowprec.load(checkpoint.path, dtype=FP16).half()
    with checkpoint.tensors() as tensors:
        assert model.get_submodule(Q).input_scale == tensors[f"{Q}.input_scale"]
        scales = model.model.layers[1].self_attn.kv_scales
        assert (
            scales.v_scale == tensors["model.layers.1.self_attn.v_proj.v_scale"]
            and scales.v_scale.dtype == FP32
        )
    assert not [
        name for name in lowprec.load(checkpoint.path, weight_only=True).state_dict() if "_scale" in name
    ]


@pytest.mark.fault(kind="foreign-checkpoint")
def test_a_missing_input_scale_is_dynamic_and_said(sample):
    checkpoint = sample("ct-nvfp4")
    with checkpoint.tensors() as tensors:
        del tensors[f"{Q}.input_global_scale"]
    with pytest.warns(lowprec.LowprecWarning, match=f"{Q}.*dynamically"):
        layer = lowprec.load(checkpoint.path).get_submodule(Q)
    assert (layer.activations, layer.input_global_scale) == ("nvfp4", None)


@pytest.mark.amd
def test_a_load_on_mi300_converts_to_fnuz():
    plain = lowprec.load(SAMPLES / "modelopt-fp8-kv").get_submodule(Q)
    with lowprec.testing.pretend("gfx942"):
        layer = lowprec.load(SAMPLES / "modelopt-fp8-kv").get_submodule(Q)
    assert layer.weight.data.dtype == FNUZ and layer.input_scale == 2 * plain.input_scale
    assert_same_values(layer.weight.dequantize(), plain.weight.dequantize())


def test_shards_a_byte_order_mark_and_crlf_read_the_same(sample):
    checkpoint = sample("ct-nvfp4")
    checkpoint.split()
    for file in checkpoint.path.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "ct-nvfp4"))


def test_modelopts_own_file_is_enough(sample):
    checkpoint = sample("modelopt-fp8-kv")
    with checkpoint.config() as config:
        del config["quantization_config"]
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "modelopt-fp8-kv"))


def quark_numbers(qscheme, is_dynamic=False):
    return {"dtype": "fp8_e4m3", "qscheme": qscheme, "is_dynamic": is_dynamic, "ch_axis": 0}


@pytest.mark.parametrize(
    ("quantization", "kv_name"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}, "{0}_scale"),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": quark_numbers("per_channel")},
                "layer_quant_config": {
                    "*_proj": dict.fromkeys(("weight", "input_tensors"), quark_numbers("per_tensor"))
                },
                "exclude": ["lm_head"],
                "export": {"kv_cache_group": ["*k_proj", "*v_proj"], "weight_format": "real_quantized"},
            },
            "{0}_proj.output_scale",
        ),
    ],
    ids=["fp8", "quark"],
)
def test_the_other_dialects_with_a_scale_for_each_tensor(sample, quantization, kv_name):
    checkpoint = sample("modelopt-fp8-kv")
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        config["quantization_config"] = quantization
        for name in [name for name in tensors if name.endswith(("k_scale", "v_scale"))]:
            tensors[f"{name.rsplit('.', 2)[0]}.{kv_name.format(name[-7])}"] = tensors.pop(name)
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "modelopt-fp8-kv"))


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head*"]},
        {
            "quant_method": "quark",
            "global_quant_config": {
                "weight": quark_numbers("per_channel"),
                "input_tensors": quark_numbers("per_channel", True),
            },
        },
    ],
    ids=["modelopt", "quark"],
)
def test_the_other_dialects_with_a_scale_for_each_channel(sample, quantization):
    checkpoint = sample("ct-fp8-channel-dynamic")
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        config["quantization_config"] = quantization
        tensors |= {
            name: scale.flatten().float() for name, scale in tensors.items() if name.endswith("_scale")
        }
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "ct-fp8-channel-dynamic"))


def test_the_block_size_comes_from_the_config(sample):
    checkpoint, scales = sample("hf-fp8-block"), {}
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        config["quantization_config"] |= {"weight_block_size": [96, 64], "scale_fmt": "ue8m0"}
        for name in [name for name in tensors if name.endswith("_inv")]:
            n, k = tensors[name.removesuffix("_scale_inv")].shape
            tensors[name] = scales[name] = torch.randint(110, 127, (-(-n // 96), k // 64), dtype=torch.uint8)
    spread = 2.0 ** (scales[f"{Q}.weight_scale_inv"] - 127.0).repeat_interleave(96, 0).repeat_interleave(
        64, 1
    )
    assert (
        lowprec.load(checkpoint.path)
        .get_submodule(Q)
        .weight.dequantize()
        .equal(tensors[f"{Q}.weight"].float() * spread[:128])
    )


def test_formats_mix_by_name_then_pattern_then_class(sample):
    checkpoint, other = sample("ct-nvfp4"), sample("ct-fp8-block")
    with other.config() as config, other.tensors() as fp8_tensors:
        fp8_group = config["quantization_config"]["config_groups"]["group_0"]
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        groups = config["quantization_config"]["config_groups"]
        groups["group_0"]["targets"].append(DOWN)
        groups["fp8"] = fp8_group | {"targets": ["re:.*mlp"]}
        for name in [name for name in tensors if "mlp" in name and not name.startswith(DOWN)]:
            del tensors[name]
        tensors |= {
            name: part for name, part in fp8_tensors.items() if "mlp" in name and not name.startswith(DOWN)
        }
    formats = [layer.weight.format for layer in layers(lowprec.load(checkpoint.path)).values()]
    assert formats == ["nvfp4"] * 4 + ["fp8_block"] * 3 + ["nvfp4"] * 4 + ["fp8_block"] * 2 + ["nvfp4"]


def test_a_tied_head_stays_tied(sample):
    checkpoint = sample("ct-nvfp4")
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        config["tie_word_embeddings"], config["quantization_config"]["ignore"] = True, []
        del tensors["lm_head.weight"]
    model = lowprec.load(checkpoint.path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.equal(tensors["model.embed_tokens.weight"])


def test_a_model_does_not_depend_on_its_file_afterwards(sample):
    checkpoint = sample("ct-fp8-block")
    model = lowprec.load(checkpoint.path)
    with checkpoint.file.open("r+b") as file:
        file.write(bytes(checkpoint.file.stat().st_size))
    assert_same_model(model, lowprec.load(SAMPLES / "ct-fp8-block"))


def test_a_hub_name_downloads_no_code_and_no_pickle(monkeypatch):
    asked = {}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **options: asked.update(options, name=name) or SAMPLES / "ct-nvfp4",
    )
    assert len(layers(lowprec.load("someone/model"))) == 14
    assert asked["name"] == "someone/model" and all(
        each.endswith((".json", ".safetensors")) for each in asked["allow_patterns"]
    )


def test_the_hubs_whole_reason_is_given(monkeypatch):
    def download(*arguments, **options):
        raise OSError("401 Client Error.\n\nAccess to this model is restricted.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ValueError, match=r"401 Client Error\. Access to this model is restricted"):
        lowprec.load("someone/model")


def test_a_hub_download_brings_the_shards_that_the_index_names(sample, monkeypatch, tmp_path):
    checkpoint, cache = sample("ct-nvfp4"), tmp_path / "cache"
    places = checkpoint.split()
    (checkpoint.path / "model-1.safetensors").rename(checkpoint.path / "layers-1.safetensors")
    checkpoint.index({name: file.replace("model-1", "layers-1") for name, file in places.items()})
    cache.mkdir()

    def download(name, revision, allow_patterns):
        assert revision == (None if "config.json" in allow_patterns else cache.name)
        for pattern in allow_patterns:
            for file in checkpoint.path.glob(pattern):
                shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_model(lowprec.load("someone/model"), lowprec.load(SAMPLES / "ct-nvfp4"))
    assert not (cache / "expected.safetensors").exists()


@pytest.mark.parametrize("strategy", ["channel", None])
def test_a_group_size_of_minus_one_is_a_whole_channel(sample, strategy):
    checkpoint = sample("ct-fp8-channel-dynamic")
    with checkpoint.config() as config:
        weights = config["quantization_config"]["config_groups"]["group_0"]["weights"]
        weights |= {"strategy": strategy, "group_size": -1, "observer": "mse", "actorder": "weight"}
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "ct-fp8-channel-dynamic"))


def test_a_group_size_means_nothing_to_modelopts_fp8(sample):
    checkpoint = sample("modelopt-fp8-kv")
    with checkpoint.config() as config:
        config["quantization_config"]["group_size"] = 128
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "modelopt-fp8-kv"))


PEAK = """
import re, sys, lowprec
def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
lowprec.load(sys.argv[1])
before = megabytes("VmRSS")
model = lowprec.load(sys.argv[2])
sizes = [tensor.nbytes / 2**20 for tensor in (*model.parameters(), *model.buffers())]
print(megabytes("VmHWM") - before, sum(sizes), max(sizes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("blocks", [2, 20])
@pytest.mark.slow
def test_the_peak_is_the_quantized_model_and_its_largest_tensor(sample, blocks):
    checkpoint, widths = sample("ct-nvfp4"), {128: 1024, 64: 512, 256: 4096}
    with checkpoint.config() as config, checkpoint.tensors() as tensors:
        config |= {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "vocab_size": 4096,
            "num_hidden_layers": blocks,
        }
        config["head_dim"] *= 8
        small = {name: tensors.pop(name) for name in list(tensors)}
        for name, part in small.items():
            packing = {"weight_packed": 2, "weight_scale": 16}.get(name.rpartition(".")[2], 1)
            *rows, columns = (widths.get(size, size) for size in (*part.shape[:-1], part.shape[-1] * packing))
            for each in {re.sub(r"\.\d\.", f".{block}.", name) for block in range(blocks)}:
                tensors[each] = torch.ones(*rows, columns // packing, dtype=part.dtype)
    result = python("-c", PEAK, SAMPLES / "ct-nvfp4", checkpoint.path)
    assert result.returncode == 0, result.stderr
    peak, model, largest = map(float, result.stdout.split())
    # The modules themselves take a little.
    assert model / 2 < peak < model + largest + 4


@pytest.mark.gpu
def test_a_gpu_load_gives_the_cpus_bytes():
    ours, theirs = (layers(lowprec.load(SAMPLES / "ct-nvfp4", device)) for device in ("cuda", "cpu"))
    for name, layer in ours.items():
        assert_same_bytes(layer.weight.with_layout("linear"), theirs[name].weight)
