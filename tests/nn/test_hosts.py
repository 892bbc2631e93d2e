"""A quantized module under torch's distributed and tracing tools, and under accelerate."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from lowprec.testing import pretend
from tests.helpers.processes import python
from tests.helpers.support import DEVICE, FP32, assert_rows_close, gaussian

chips_and_recipes = pytest.mark.parametrize(
    ("chip", "recipe"), [("sm_90", "nvfp4_w4a4"), ("sm_100", "nvfp4_w4a16"), ("sm_90", "fp8_w8a8_tensor")]
)


def tied_network(recipe):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(DEVICE)
    model[2].weight = model[1].weight
    return lowprec.quantize_model(model, recipe, calibration=[gaussian(8, 64, dtype=FP32)])


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks_train_save_and_load_as_one_process(tmp_path):
    def run(rank):
        return python(
            "-m", "tests.nn.ranks", rank, tmp_path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=""
        )

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, "01"):
            assert result.returncode == 0, result.stderr[-3000:]


@chips_and_recipes
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_accelerate_offloads_every_weight_and_brings_it_back(chip, recipe, place, offload_buffers, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    x = gaussian(3, 64, dtype=FP32)
    with pretend(chip), torch.no_grad():
        model = tied_network(recipe)
        expected = model(x)
        if place == "cpu":
            accelerate.cpu_offload(model, x.device, offload_buffers=offload_buffers)
        else:
            accelerate.disk_offload(model, tmp_path, x.device, offload_buffers=offload_buffers)
        for _ in range(2):
            assert_rows_close(model(x), expected)
            assert all(parameter.is_meta for parameter in model.parameters())
        accelerate.hooks.remove_hook_from_submodules(model)
        assert_rows_close(model(x), expected)


@chips_and_recipes
def test_a_state_dict_serves_functional_call_and_safetensors(chip, recipe, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    x = gaussian(3, 64, dtype=FP32)
    with pretend(chip):
        layer = tied_network(recipe)[0]
        other = tied_network(recipe)[0]
        safetensors.save_model(layer, tmp_path / "layer.safetensors")
        state = safetensors.load_file(tmp_path / "layer.safetensors", DEVICE)
        assert_rows_close(torch.func.functional_call(other, state, (x,), strict=True), layer(x))
        safetensors.load_model(other, tmp_path / "layer.safetensors")
        assert torch.equal(other(x), layer(x))


@chips_and_recipes
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(chip, recipe, strict):
    x = gaussian(3, 64, dtype=FP32)
    file = io.BytesIO()
    with pretend(chip):
        model = tied_network(recipe)
        torch.export.save(torch.export.export(model, (x,), strict=strict), file)
        assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))
