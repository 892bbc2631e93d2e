"""NVFP4 on AMD, where no matrix core multiplies it."""

import pytest

import lowprec
from lowprec.testing import pretend
from tests.helpers.support import assert_same_bytes, every_tiled_layout, gaussian, needs_triton

pytestmark = [pytest.mark.amd, pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])]


@pytest.mark.fault(kind="false-reason")
@pytest.mark.fault(kind="chip-family")
@needs_triton
def test_triton_emulates_w4a4_and_the_reason_is_the_chip(arch):
    w = lowprec.quantize(gaussian(128, 128), "nvfp4")
    with pretend(arch):
        choice = lowprec.explain(lowprec.scaled_mm, w, w)
    assert choice.backend == "triton"
    assert f"{arch} has no FP4" in choice.rejected["torch"][0]
    assert choice.rejected["flashinfer"] == [f"its kernels are for NVIDIA GPUs, not {arch}"]


@every_tiled_layout
def test_prepare_turns_any_layout_into_the_linear_one(arch, layout):
    w = lowprec.quantize(gaussian(48, 64), "nvfp4")
    with pretend(arch):
        assert_same_bytes(lowprec.prepare(w.with_layout(layout)), w)
