"""`linear` where a backend fuses its quantize into the GEMM."""

import pytest
import torch

import lowprec
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    assert_same_values,
    exact_product,
    gaussian,
    uneven,
)


@pytest.fixture
def linear(multiplier):
    """A forced quantizer is never fused, so this leaves it to auto."""

    def run(*arguments, **options):
        with lowprec.override(lowprec_backend=f"scaled_mm={multiplier}"):
            return lowprec.linear(*arguments, **options)

    return run


def by_groups(x, w):
    return lowprec.quantize(x, "fp8_group", fp8_dtype=w.data.dtype, group_size=w.group_size)


@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ], ids=str)
def test_a_fused_fp8_quantize_has_the_same_codes_and_scales(linear, fp8_dtype):
    x, eye = uneven(2, 9, 256, dtype=FP32), torch.eye(256, device=DEVICE).repeat(2, 1, 1)
    w = lowprec.quantize(eye, "fp8_tensor", scale=1.0, fp8_dtype=fp8_dtype)
    assert_same_values(linear(x, w, activations="fp8_group"), by_groups(x, w).dequantize())


@pytest.mark.fault(kind="ties")
@pytest.mark.fault(kind="unrounded-scale")
@pytest.mark.fault(kind="no-saturation")
@pytest.mark.fault(kind="subnormal-scale")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_a_fused_nvfp4_quantize_has_the_same_values(linear, dtype):
    x = uneven(7, 160, dtype=dtype)[:, 16:96]
    x[0, :9] = torch.tensor([6, -0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5, 2.5000004])
    x[0, 9:16], x[1, :16], x[2, :16], x[3, :16] = 0, 0, 6 * 2**-9, 6000
    x[4, :16] = torch.tensor([6.3, 2.55] * 8)
    w = lowprec.quantize(6 * torch.eye(80, device=DEVICE), "nvfp4", global_scale=1.0)
    expected = lowprec.scaled_mm(lowprec.quantize(x, "nvfp4", global_scale=1.0), w)
    assert_same_values(linear(x, w, activations="nvfp4", input_global_scale=1.0), expected)
    assert_rows_close(
        linear(x[3:], w, activations="nvfp4"), exact_product(lowprec.quantize(x[3:], "nvfp4"), w)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("b", "m", "n", "k"),
    [
        (70000, 1, 16, 32),
        *((b, m, n, k) for b in (16, 128) for m in (1, 16, 50, 256) for n, k in [(512, 128), (128, 512)]),
    ],
)
def test_real_batches_are_right_and_four_runs_give_the_same_bits(linear, b, m, n, k):
    x, w = gaussian(b, m, k), lowprec.quantize(gaussian(b, n, k), "fp8_tensor")
    out = linear(x, w, activations="fp8_group")
    assert_rows_close(out, exact_product(by_groups(x, w), w))
    assert all(torch.equal(linear(x, w, activations="fp8_group"), out) for _ in range(3))
