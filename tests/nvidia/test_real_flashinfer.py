"""Against the installed FlashInfer: its signatures anywhere, its kernels where they run."""

import importlib.util
import inspect

import pytest
import torch

import lowprec
from lowprec.backends import known_answers
from lowprec.backends.nvidia.flashinfer import FlashInferQuantizer
from lowprec.ops import quantization
from lowprec.platform import real_target
from tests.helpers.fused_experts import layer
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP16,
    assert_rows_close,
    cpu_reference,
    exact_product,
    float64,
    gaussian,
    operands,
    raw,
    uneven,
)

pytestmark = [
    pytest.mark.nvidia,
    pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="FlashInfer is not installed"),
]
TARGET = real_target(torch.device(DEVICE))
needs_hopper_or_later = pytest.mark.skipif(TARGET.sm < 90, reason="needs a Hopper or Blackwell GPU")
shapes = pytest.mark.parametrize("shape", [(90, 48), (150, 80), (64, 7152), (255, 2064), (256, 128)], ids=str)


@pytest.fixture
def real():
    return importlib.import_module("flashinfer")


def test_the_adapters_calls_fit_the_real_signatures(real, flashinfer, become, monkeypatch):
    become("sm_121")
    plain = flashinfer.nvfp4_quantize

    def as_real(*arguments, **options):
        inspect.signature(real.nvfp4_quantize).bind(*arguments, **options)
        assert isinstance(options["sfLayout"], real.SfLayout)
        return plain(*arguments, sfLayout=options["sfLayout"])

    as_real.__signature__ = inspect.signature(real.nvfp4_quantize)
    monkeypatch.setattr(flashinfer, "nvfp4_quantize", as_real)
    monkeypatch.setattr(flashinfer, "SfLayout", real.SfLayout, raising=False)
    x, fp8 = uneven(32, 64), lowprec.quantize(uneven(32, 64), "fp8_tensor")
    mx = [lowprec.quantize(uneven(128, 128), format) for format in ("mxfp4", "mxfp8")]
    with lowprec.override(lowprec_backend="flashinfer"):
        for layout in ("linear", "8x4", "128x4"):
            q = lowprec.quantize(x, "nvfp4", layout=layout)
        for operand in (q, fp8, *mx):
            lowprec.scaled_mm(operand, operand)
        with lowprec.override(lowprec_spark_fence="off"):
            lowprec.moe(**layer("nvfp4_w4a4"))
    functions = {"nvfp4_quantize", "mm_fp4", "mm_mxfp8", "bmm_fp8", "cutlass_fused_moe"}
    assert {name for name, *_ in flashinfer.calls} == functions
    for name, arguments, options in flashinfer.calls:
        bound = inspect.signature(getattr(real, name)).bind(*arguments, **options)
        assert (
            bound.arguments.keys()
            == inspect.signature(getattr(flashinfer, name)).bind(*arguments, **options).arguments.keys()
        )
    assert {layout.name: layout.value for layout in real.SfLayout} == {
        layout.name: layout.value for layout in lowprec.compat.SfLayout
    }


def test_shuffled_rows_are_those_of_shuffle_matrix_a(real):
    q = cpu_reference(uneven(256, 80), "nvfp4")
    assert torch.equal(q.with_layout("128x4_shuffled").data, real.shuffle_matrix_a(q.data, 128))


@pytest.mark.gpu
@needs_hopper_or_later
@shapes
def test_128x4_is_block_scale_interleave(real, shape):
    x = uneven(*shape)
    theirs = real.block_scale_interleave(lowprec.quantize(x, "nvfp4").scale.view(torch.uint8))
    assert torch.equal(raw(lowprec.quantize(x, "nvfp4", layout="128x4").scale), raw(theirs))


@pytest.mark.gpu
@needs_hopper_or_later
@shapes
def test_shuffled_is_shuffle_matrix_of_the_padded_rows(real, shape):
    x = uneven(*shape)
    q = lowprec.quantize(x, "nvfp4", layout="128x4_shuffled")
    padded = lowprec.quantize(torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 128)), "nvfp4")
    assert torch.equal(q.data, real.shuffle_matrix_a(padded.data, 128))
    whole_tiles = torch.nn.functional.pad(padded.scale.view(torch.uint8), (0, -padded.scale.shape[1] % 4))
    assert torch.equal(raw(q.scale), raw(real.shuffle_matrix_sf_a(whole_tiles, 128)))


@pytest.mark.gpu
@needs_hopper_or_later
@pytest.mark.parametrize(
    ("batch", "m", "dtype"),
    [((), 1, BF16), ((), 301, FP16), ((1,), 7, BF16), ((5,), 1, BF16), ((3,), 40, FP16)],
    ids=str,
)
def test_bmm_fp8(batch, m, dtype):
    a, w = operands("fp8_w8a8_tensor", uneven(*batch, m, 272, dtype=dtype), uneven(*batch, 48, 272))
    bias = 9 * gaussian(48, dtype=dtype)
    with lowprec.override(lowprec_backend="flashinfer"):
        assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
        assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias), 8e-3)


@pytest.mark.gpu
@pytest.mark.skipif(TARGET.sm != 90, reason="needs a Hopper GPU")
def test_the_known_answer_check_catches_its_quantizer_on_hopper():
    x = uneven(16, 256)
    problem = quantization.quantize_problem(TARGET, x, quantization.checked_request(x, "nvfp4"))
    assert "known-answer check" in known_answers.failure(FlashInferQuantizer(), problem)


@pytest.mark.gpu
@pytest.mark.skipif(not TARGET.has_fp4_mma, reason="needs a Blackwell GPU")
@pytest.mark.parametrize("layout", ["linear", "128x4", "8x4", "128x4_shuffled"])
@shapes
def test_its_quantizer_is_within_a_rare_step_of_ours(layout, shape):
    x = uneven(*shape)
    with lowprec.override(lowprec_backend="flashinfer"):
        theirs = lowprec.quantize(x, "nvfp4", layout=layout)
    assert (float64(theirs) != float64(cpu_reference(x, "nvfp4"))).float().mean() < 0.02
