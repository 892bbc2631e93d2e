"""What users do with a diffusers model once it is quantized: offloading, fusing, compiling and LoRA."""

import copy
from functools import partial

import pytest
import torch

import lowprec
from lowprec.formats.recipes import RECIPES
from tests.helpers.support import assert_rows_close

peft = pytest.importorskip("peft")
pytest.importorskip("diffusers")

import lowprec.integrations.diffusers  # noqa: E402
from tests.helpers.tiny_diffusers import (  # noqa: E402
    ARCHITECTURES,
    image_of,
    inputs_of,
    output_of,
    quantized_layers,
    quantized_pipeline,
    tiny,
    tiny_pipeline,
)

CPU = torch.device("cpu")
LORA_FILE = "pytorch_lora_weights.safetensors"
PROJECTIONS = ["to_q", "to_k", "to_v"]


def quantized(name, recipe="nvfp4_w4a16", **options):
    return lowprec.quantize_model(tiny(name), recipe, **options)


@pytest.fixture
def offload(monkeypatch):
    """Offloads a pipeline from the CPU to the CPU, also when diffusers does it anew after a LoRA."""
    accelerate = pytest.importorskip("accelerate")
    cpu_offload = accelerate.cpu_offload
    # diffusers asks for cpu:0, on which accelerate fails with any model.
    monkeypatch.setattr(
        accelerate, "cpu_offload", lambda model, _, **options: cpu_offload(model, CPU, **options)
    )

    def start(pipeline, mode):
        monkeypatch.setattr(pipeline, mode, partial(getattr(pipeline, mode), device="cpu"))
        getattr(pipeline, mode)()

    return start


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading_to_disk_keeps_the_output(name, level, tmp_path):
    model = quantized(name, "nvfp4_w4a4", calibration=[inputs_of(tiny(name))])
    expected = output_of(model)
    model.enable_group_offload(CPU, CPU, level, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    assert output_of(model).equal(expected)
    assert output_of(model).equal(expected)


@pytest.mark.parametrize("mode", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_an_offloaded_pipeline_draws_the_same_image(offload, mode):
    pipeline = quantized_pipeline()
    expected = image_of(pipeline)
    offload(pipeline, mode)
    assert image_of(pipeline).equal(expected)
    assert image_of(pipeline).equal(expected)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("flux", recipe) for recipe in RECIPES] + [(name, "nvfp4_w4a16") for name in ("sd3", "unet", "wan")],
)
def test_fused_projections_keep_the_output_and_can_be_undone(name, recipe):
    model = quantized(name, recipe, calibration=[inputs_of(tiny(name))])
    expected = output_of(model)
    layers = quantized_layers(model)
    model.fuse_qkv_projections()
    model.fuse_qkv_projections()
    fused = [layer for name, layer in quantized_layers(model).items() if name not in layers]
    called = set()
    for layer in fused:
        layer.register_forward_hook(lambda layer, *_: called.add(layer) and None)
    assert_close(output_of(model), expected)
    assert fused and called == set(fused)
    model.unfuse_qkv_projections()
    assert quantized_layers(model) == layers
    assert output_of(model).equal(expected)


@pytest.mark.parametrize("recipe", [{"to_q": "fp8_w8a8", "*": "nvfp4_w4a16"}, {"to_k": "fp8_w8a16"}])
def test_projections_of_different_recipes_keep_their_output_when_fused(recipe):
    model = quantized("flux", recipe)
    expected = output_of(model)
    model.fuse_qkv_projections()
    assert_close(output_of(copy.deepcopy(model)), expected)


def test_an_offloaded_model_refuses_to_fuse_projections(tmp_path):
    model = quantized("flux")
    model.enable_group_offload(CPU, CPU, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    with pytest.raises(lowprec.LowprecError, match="before you offload"):
        model.fuse_qkv_projections()


def test_repeated_blocks_compile_to_one_graph():
    model = quantized("wan", "fp8_w8a8")
    expected = output_of(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(output_of(model), expected)


def adapter_of(model, targets=PROJECTIONS):
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False))
    return peft.get_peft_model_state_dict(model)


def dequantized(model):
    return lowprec.dequantize_model(copy.deepcopy(model))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_adapter_acts_as_on_the_dequantized_model_and_unloads(name):
    model = quantized(name)
    plain = dequantized(model)
    before = output_of(model)
    adapter = adapter_of(tiny(name))
    for each in (model, plain):
        each.load_lora_adapter(dict(adapter), prefix=None)
    assert not torch.allclose(output_of(model), before, atol=1e-4)
    assert_close(output_of(model), output_of(plain))
    model.unload_lora()
    assert output_of(model).equal(before)


def test_an_adapter_that_fused_projections_would_ignore_is_refused():
    model = quantized("flux")
    model.fuse_qkv_projections()
    with pytest.raises(lowprec.LowprecError, match="unfuse_qkv_projections first"):
        model.load_lora_adapter(adapter_of(tiny("flux")), prefix=None)


def test_fused_projections_keep_an_adapter():
    model = quantized("flux")
    adapter_of(model)
    expected = output_of(model)
    model.fuse_qkv_projections()
    assert_close(output_of(model), expected)


@pytest.fixture(scope="module")
def lora_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    pipeline = tiny_pipeline()
    pipeline.save_lora_weights(
        folder,
        transformer_lora_layers=adapter_of(pipeline.transformer, [*PROJECTIONS, "x_embedder"]),
        text_encoder_lora_layers=adapter_of(pipeline.text_encoder, ["q_proj", "v_proj"]),
    )
    return folder


@pytest.mark.parametrize("offloading", [None, "enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_a_pipeline_loads_a_lora_file(lora_folder, offloading, offload):
    pipeline = quantized_pipeline()
    plain = copy.deepcopy(pipeline)
    for model in (plain.transformer, plain.text_encoder, plain.text_encoder_2):
        lowprec.dequantize_model(model)
    before = image_of(pipeline)
    if offloading:
        offload(pipeline, offloading)
    for each in (pipeline, plain):
        each.load_lora_weights(lora_folder, weight_name=LORA_FILE)
    assert not torch.allclose(image_of(pipeline), before, atol=1e-3)
    assert_close(image_of(pipeline), image_of(plain))


def test_adapters_stay_as_they_are_once_a_model_is_offloaded_to_disk(lora_folder, tmp_path):
    pipeline = quantized_pipeline()
    pipeline.load_lora_weights(lora_folder, weight_name=LORA_FILE)
    expected = image_of(pipeline)
    pipeline.transformer.enable_group_offload(CPU, CPU, "leaf_level", offload_to_disk_path=str(tmp_path))
    with pytest.raises(lowprec.LowprecError, match="before you offload"):
        pipeline.load_lora_weights(lora_folder, weight_name=LORA_FILE)
    with pytest.raises(lowprec.LowprecError, match="before you offload"):
        pipeline.transformer.unload_lora()
    assert image_of(pipeline).equal(expected)


def test_fuse_lora_is_refused_before_it_changes_anything(lora_folder):
    pipeline = tiny_pipeline()
    lowprec.quantize_model(pipeline.text_encoder, "fp8_w8a16", skip=["q_proj"])
    pipeline.load_lora_weights(lora_folder, weight_name=LORA_FILE)
    expected = image_of(pipeline)
    with pytest.raises(lowprec.LowprecError, match="fuse it before you quantize"):
        pipeline.fuse_lora(components=["transformer", "text_encoder"], lora_scale=0.5)
    assert image_of(pipeline).equal(expected)
    pipeline.fuse_lora(components=["transformer"])
    assert_close(image_of(pipeline), expected)
    model = quantized("flux")
    adapter_of(model)
    with pytest.raises(lowprec.LowprecError, match="to_q is quantized"):
        model.fuse_lora(0.5)


@pytest.mark.parametrize(("model_width", "adapter_width"), [(16, 32), (32, 16)])
def test_a_flux_control_lora_may_differ_in_width_from_the_model(model_width, adapter_width):
    model = lowprec.quantize_model(tiny("flux", in_channels=model_width), "nvfp4_w4a16")
    adapter = adapter_of(tiny("flux", in_channels=adapter_width), ["x_embedder"])
    x = torch.randn(4, 32)
    outputs = []
    for each in (dequantized(model), model):
        pipeline = tiny_pipeline()
        pipeline.transformer = each
        pipeline.load_lora_weights({f"transformer.{key}": value for key, value in adapter.items()})
        outputs.append(each.x_embedder(x).detach())
    assert_rows_close(*outputs)
