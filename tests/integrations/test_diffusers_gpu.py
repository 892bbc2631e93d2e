"""Offloading between the CPU and a GPU, on which a weight has a layout of its own."""

import pytest
import torch

import lowprec
from lowprec.accuracy.bounds import GEMM_ERROR

pytest.importorskip("diffusers")

from lowprec.integrations.diffusers import LowprecConfig
from tests.helpers.tiny_diffusers import (
    assert_same_bytes,
    image_of,
    output_of,
    quantized_layers,
    quantized_pipeline,
    tiny,
)

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
# Offloaded NVFP4 is multiplied in the linear layout, by another kernel than the prepared one.
RECIPES = ["nvfp4_w4a16", "fp8_w8a8"]


def assert_near(actual, expected, roundings=4):
    """The last bits of each GEMM may differ, and a few follow one another."""
    error = (actual.double().cpu() - expected.double().cpu()).norm() / expected.double().norm().cpu()
    assert error <= roundings * GEMM_ERROR[torch.bfloat16]


def devices_of_parts(*models):
    layers = [layer for model in models for layer in quantized_layers(model).values()]
    return {part.device.type for layer in layers for part in layer.qweight.parameters()}


def flux(recipe):
    return lowprec.quantize_model(tiny("flux").bfloat16(), recipe)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("use_stream", [False, True], ids=["blocking", "stream"])
@pytest.mark.parametrize("to_disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_group_offloading_keeps_the_output_and_frees_the_gpu(
    recipe, level, use_stream, to_disk, start, tmp_path
):
    model = flux(recipe).to(GPU)
    expected = output_of(model, GPU)
    model.to(start).enable_group_offload(
        GPU,
        offload_type=level,
        num_blocks_per_group=1,
        use_stream=use_stream,
        offload_to_disk_path=str(tmp_path) if to_disk else None,
    )
    # With a stream, the first call finds the order in which the second prefetches.
    for _ in range(2):
        assert_near(output_of(model, GPU), expected)
        assert devices_of_parts(model) == {"cpu"}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("mode", "place"), [("enable_model_cpu_offload", "cpu"), ("enable_sequential_cpu_offload", "meta")]
)
def test_an_offloaded_pipeline_draws_the_same_image_and_frees_the_gpu(recipe, mode, place):
    pipeline = quantized_pipeline(recipe).to(GPU, torch.bfloat16)
    expected = image_of(pipeline)
    getattr(pipeline, mode)()
    for _ in range(2):
        assert_near(image_of(pipeline), expected, roundings=8)
        assert devices_of_parts(pipeline.transformer, pipeline.text_encoder, pipeline.text_encoder_2) == {
            place
        }


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_that_loads_onto_the_gpu_has_the_bytes_of_the_cpu_and_saves_them(recipe, tmp_path):
    expected = flux(recipe).to(GPU)
    tiny("flux").save_pretrained(tmp_path / "float")
    options = {"torch_dtype": torch.bfloat16, "device_map": "cuda"}
    model = type(expected).from_pretrained(
        tmp_path / "float", quantization_config=LowprecConfig(recipe), **options
    )
    model.save_pretrained(tmp_path / "quantized")
    for each in (model, type(expected).from_pretrained(tmp_path / "quantized", **options)):
        assert devices_of_parts(each) == {"cuda"}
        assert_same_bytes(each, expected)
        assert output_of(each, GPU).equal(output_of(expected, GPU))


@pytest.mark.parametrize("recipe", RECIPES)
def test_fused_projections_keep_the_output_on_the_gpu(recipe):
    model = flux(recipe).to(GPU)
    expected = output_of(model, GPU)
    model.fuse_qkv_projections()
    assert_near(output_of(model, GPU), expected)
