"""Single files in the original models' names, with 16-bit weights or in ComfyUI's layouts."""

import json

import pytest
import torch
from safetensors.torch import save_file

import lowprec
from lowprec import Format

diffusers = pytest.importorskip("diffusers")

from lowprec.integrations.diffusers import LowprecConfig, disable, enable  # noqa: E402
from tests.helpers.tiny_diffusers import (  # noqa: E402
    assert_same_bytes,
    image_of,
    quantized_layers,
    tiny,
    tiny_pipeline,
)

SD3 = diffusers.SD3Transformer2DModel
FP8 = "float8_e4m3fn"
PREFIX = "model.diffusion_model."
QKV = "joint_blocks.0.x_block.attn.qkv"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Rows and columns, for the tiny SD3 with a patch of 8 values and a pooled embedding of 24: NVFP4 pads both.
LAYERS = {
    "t_embedder.mlp.0": (32, 256),
    "t_embedder.mlp.2": (32, 32),
    "y_embedder.mlp.0": (32, 24),
    "y_embedder.mlp.2": (32, 32),
    "context_embedder": (32, 32),
    "joint_blocks.0.x_block.adaLN_modulation.1": (192, 32),
    QKV: (96, 32),
    "joint_blocks.0.x_block.attn.proj": (32, 32),
    "joint_blocks.0.x_block.mlp.fc1": (128, 32),
    "joint_blocks.0.x_block.mlp.fc2": (32, 128),
    "joint_blocks.0.context_block.adaLN_modulation.1": (64, 32),
    "joint_blocks.0.context_block.attn.qkv": (96, 32),
    "final_layer.adaLN_modulation.1": (64, 32),
    "final_layer.linear": (8, 32),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    tiny("sd3", num_layers=1, out_channels=2, pooled_projection_dim=24).save_config(folder)
    return str(folder)


@pytest.fixture
def enabled():
    enable()
    yield
    disable()


@pytest.fixture
def load(config, tmp_path_factory):
    def load_tensors(tensors, metadata=None, **options):
        file = tmp_path_factory.mktemp("file") / "model.safetensors"
        save_file({PREFIX + name: each for name, each in tensors.items()}, file, metadata)
        return SD3.from_single_file(str(file), config=config, **options)

    return load_tensors


def float_tensors():
    tensors = {
        "pos_embed": torch.randn(1, 64, 32),
        "x_embedder.proj.weight": torch.randn(32, 4, 2, 2),
        "x_embedder.proj.bias": torch.randn(32),
    }
    for name, shape in LAYERS.items():
        tensors |= {f"{name}.weight": torch.randn(shape) / 8, f"{name}.bias": torch.randn(shape[0])}
    return tensors


def fp8_layer(rows, columns):
    """Its tensors as ComfyUI stores them, and the values that they stand for."""
    codes = (torch.randn(rows, columns) * 64).to(torch.float8_e4m3fn)
    scale = torch.rand(()) / 256 + 1e-3
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def nvfp4_layer(rows, columns):
    codes = torch.randint(16, (rows + -rows % 16, columns + -columns % 16), dtype=torch.uint8)
    scales = (torch.rand(len(codes), codes.shape[1] // 16) * 400 + 1).to(torch.float8_e4m3fn)
    multiplier = torch.rand(()) / 8192 + 1e-5
    tiles_across = -(-scales.shape[1] // 4)
    tiled = torch.zeros(-(-len(codes) // 128) * 128, tiles_across * 4, dtype=torch.uint8)
    row, block = torch.meshgrid(torch.arange(len(codes)), torch.arange(scales.shape[1]), indexing="ij")
    tile = row // 128 * tiles_across + block // 4
    tiled.view(-1)[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = scales.view(torch.uint8)
    values = E2M1[codes.long()] * scales.float().repeat_interleave(16, dim=1) * multiplier
    parts = {
        "weight": codes[:, 0::2] << 4 | codes[:, 1::2],
        "weight_scale": tiled.view(torch.float8_e4m3fn),
        "weight_scale_2": multiplier,
    }
    return parts, values[:rows, :columns].contiguous()


def json_tensor(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def comfy_file(format, marking="tensor", **mark):
    """The file's tensors and metadata, and the tensors of a float file with the same values."""
    plain = float_tensors()
    tensors = dict(plain)
    mark = {"format": format} | mark
    for name, shape in LAYERS.items():
        parts, plain[f"{name}.weight"] = (nvfp4_layer if format == "nvfp4" else fp8_layer)(*shape)
        parts["input_scale"] = torch.tensor(0.03)
        if marking == "tensor":
            parts["comfy_quant"] = json_tensor(mark)
        if marking == "old":
            parts |= {"scale_weight": parts.pop("weight_scale"), "scale_input": parts.pop("input_scale")}
        tensors |= {f"{name}.{own}": part for own, part in parts.items()}
    if marking == "old":
        tensors["scaled_fp8"] = torch.zeros(2 if len(mark) > 1 else 0).to(torch.float8_e4m3fn)
    layers = {
        "metadata": {PREFIX + name: mark for name in LAYERS},
        "metadata without the prefix": dict.fromkeys(LAYERS, mark),
        "metadata of strings": dict.fromkeys(LAYERS, format),
    }.get(marking)
    metadata = layers and {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    return tensors, metadata, plain


def assert_same_values(model, plain):
    torch.testing.assert_close(
        lowprec.dequantize_model(model).state_dict(), plain.state_dict(), rtol=1e-6, atol=0
    )


def test_a_16_bit_file_gets_the_bytes_of_quantize_model(load):
    tensors = float_tensors()
    expected = lowprec.quantize_model(load(tensors, torch_dtype=torch.bfloat16), "nvfp4_w4a16")
    model = load(tensors, torch_dtype=torch.bfloat16, quantization_config=LowprecConfig("nvfp4_w4a16"))
    assert_same_bytes(model, expected)


MARKINGS = ["tensor", "metadata", "metadata without the prefix", "metadata of strings"]


@pytest.mark.parametrize(
    ("format", "marking"),
    [(FP8, "old"), *((format, marking) for format in (FP8, "nvfp4") for marking in MARKINGS)],
)
def test_a_comfyui_file_stays_packed_with_its_values_and_scales(enabled, load, format, marking):
    tensors, metadata, plain = comfy_file(format, marking)
    model = load(tensors, metadata)
    layers = quantized_layers(model)
    # Two fused layers become three each. NVFP4 has no layer of width 24.
    assert len(layers) == len(LAYERS) + 4 - (format == "nvfp4")
    for layer in layers.values():
        assert (
            layer.weight.format is layer.activations is (Format.FP8_TENSOR if format == FP8 else Format.NVFP4)
        )
        assert float(layer.input_scale if format == FP8 else 1 / layer.input_global_scale) == pytest.approx(
            0.03
        )
    assert_same_values(model, load(plain))


@pytest.mark.parametrize(("format", "marking"), [(FP8, "old"), (FP8, "metadata"), ("nvfp4", "tensor")])
def test_full_precision_matrix_mult_leaves_the_activations_alone(enabled, load, format, marking):
    tensors, metadata, plain = comfy_file(format, marking, full_precision_matrix_mult=True)
    model = load(tensors, metadata)
    assert {layer.activations for layer in quantized_layers(model).values()} == {None}
    inputs = {
        "hidden_states": torch.randn(1, 4, 8, 8),
        "encoder_hidden_states": torch.randn(1, 8, 32),
        "pooled_projections": torch.randn(1, 24),
        "timestep": torch.ones(1),
    }
    torch.testing.assert_close(model(**inputs)[0], load(plain)(**inputs)[0], rtol=1e-3, atol=1e-3)


def test_an_old_files_input_scale_of_one_means_none(enabled, load):
    tensors, _, _ = comfy_file(FP8, "old")
    tensors[f"{QKV}.scale_input"] = torch.ones(())
    assert load(tensors).transformer_blocks[0].attn.to_k.input_scale is None


def test_weights_that_were_only_cast_to_fp8_stay_in_fp8_or_take_a_recipe(enabled, load):
    tensors = {name: each.to(torch.float8_e4m3fn) for name, each in float_tensors().items()}
    plain = {name: each.float() for name, each in tensors.items()}
    model = load(tensors)
    assert len(quantized_layers(model)) == len(LAYERS) + 4
    assert_same_values(model, load(plain))
    config = LowprecConfig("nvfp4_w4a16")
    assert_same_bytes(load(tensors, quantization_config=config), load(plain, quantization_config=config))


@pytest.mark.parametrize("format", [FP8, "nvfp4"])
def test_a_comfyui_file_can_be_saved_as_a_folder(enabled, load, format, tmp_path):
    model = load(*comfy_file(format)[:2], torch_dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    assert_same_bytes(SD3.from_pretrained(tmp_path, torch_dtype=torch.bfloat16), model)


@pytest.mark.parametrize(
    ("format", "own", "value", "message"),
    [
        (FP8, "comfy_quant", json_tensor({"format": "float8_e5m2"}), "float8_e5m2"),
        (FP8, "comfy_quant", json_tensor({"format": "int8_tensorwise"}), "int8_tensorwise"),
        (FP8, "comfy_quant", json_tensor({"format": "mxfp8"}), "mxfp8"),
        (FP8, "comfy_quant", json_tensor({"format": FP8, "convrot": True}), "rotation"),
        (FP8, "comfy_quant", json_tensor({"format": FP8})[:-1], "Invalid JSON"),
        (FP8, "comfy_quant", None, "nothing says in which format"),
        (FP8, "weight_scale", None, "weight_scale is missing"),
        (FP8, "weight_scale", torch.ones(96, 1), r"has shape \(96, 1\)"),
        (FP8, "weight_scale", torch.tensor(torch.nan), "NaN"),
        (FP8, "weight", torch.ones(96, 32).to(torch.float8_e5m2), "float8_e5m2"),
        (FP8, "weight", torch.ones(96, 64).to(torch.float8_e4m3fn), r"shape \(32, 64\)"),
        ("nvfp4", "pre_quant_scale", torch.ones(32), "pre_quant_scale"),
        ("nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("nvfp4", "weight_scale", torch.ones(96, 2).to(torch.float8_e4m3fn), "128x4"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(enabled, load, format, own, value, message):
    tensors, _, _ = comfy_file(format)
    tensors[f"{QKV}.{own}"] = value
    with pytest.raises(lowprec.LowprecError, match=message):
        load({name: each for name, each in tensors.items() if each is not None})


def test_a_recipe_is_refused_for_a_file_that_is_quantized(load):
    with pytest.raises(lowprec.LowprecError, match="quantized already"):
        load(*comfy_file(FP8, "metadata")[:2], quantization_config=LowprecConfig("nvfp4_w4a16"))


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_pipeline_loads_from_a_single_file(enabled, tmp_path, is_quantized):
    expected = tiny_pipeline()
    expected.save_pretrained(tmp_path / "config")
    encoder = {
        f"text_encoders.t5xxl.transformer.{n}": t.clone()
        for n, t in expected.text_encoder_2.state_dict().items()
    }
    config = None
    if is_quantized:
        layer = "encoder.block.0.layer.1.DenseReluDense.wi"
        parts, expected.text_encoder_2.get_submodule(layer).weight.data = fp8_layer(64, 32)
        parts["comfy_quant"] = json_tensor({"format": FP8})
        encoder |= {f"text_encoders.t5xxl.transformer.{layer}.{own}": part for own, part in parts.items()}
    else:
        config = LowprecConfig("fp8_w8a8")
        lowprec.quantize_model(expected.text_encoder_2, "fp8_w8a8")
    save_file(encoder, tmp_path / "all.safetensors")
    given = {name: each for name, each in expected.components.items() if name != "text_encoder_2"}
    pipeline = diffusers.FluxPipeline.from_single_file(
        str(tmp_path / "all.safetensors"),
        config=str(tmp_path / "config"),
        quantization_config=config,
        **given,
    )
    pipeline.text_encoder_2.eval()
    assert image_of(pipeline).equal(image_of(expected))


def test_a_pipelines_pattern_that_names_no_component_is_refused():
    config = LowprecConfig("fp8_w8a8", skip=["proj_out"])
    with pytest.raises(lowprec.LowprecError, match=r"'proj_out' .* component"):
        diffusers.FluxPipeline.from_single_file("unread.safetensors", quantization_config=config)
