"""[B, M, K] by [B, N, K], and `linear` where a backend fuses its quantize into the product."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    INF,
    NAN,
    assert_rows_close,
    assert_same_values,
    every_recipe,
    exact_product,
    gaussian,
    operands,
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


@pytest.mark.usefixtures("multiplier")
@every_recipe
@pytest.mark.parametrize(("m", "bias_shape"), [(3, (3, 1, 40)), (70, (40,))], ids=str)
def test_each_batch_has_its_own_scales_and_bias(recipe, m, bias_shape):
    a, w = operands(recipe, uneven(m, 3, 208).transpose(0, 1), uneven(3, 40, 208))
    bias = 10 * gaussian(*bias_shape)
    assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias))


@pytest.mark.nvidia
@pytest.mark.usefixtures("multiplier")
def test_batched_nvfp4_in_a_tiled_layout_and_with_a_global_scale_for_each_row():
    q = lowprec.quantize(uneven(2, 20, 64), "nvfp4", layout="128x4")
    scales = 1 + torch.rand(2, 20, 1, device=DEVICE)
    w = QuantizedTensor.from_parts(q.data, q.scale, "nvfp4", global_scale=scales, layout="128x4")
    assert_rows_close(lowprec.scaled_mm(w, w), exact_product(w, w))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "format", "fp8_dtype"),
    [
        (1, 48, 512, BF16, "fp8_tensor", FN),
        (16, 130, 128, FP16, "fp8_tensor", FNUZ),
        (5, 33, 200, BF16, "fp8_token", FNUZ),
        (70, 130, 300, BF16, "fp8_block", FN),
        (20, 16, 96, FP32, "fp8_group", FN),
    ],
    ids=str,
)
def test_linear_quantizes_each_group_as_quantize_does(linear, m, n, k, dtype, format, fp8_dtype):
    x, bias = uneven(m, 2, k, dtype=dtype).transpose(0, 1), gaussian(2, 1, n, dtype=dtype)
    x[0, 0, :128] = 0
    group = {"group_size": 32} if format == "fp8_group" else {}
    w = lowprec.quantize(uneven(2, n, k), format, fp8_dtype=fp8_dtype, **group)
    assert_rows_close(linear(x, w, bias, "fp8_group"), exact_product(by_groups(x, w), w, bias))


@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ], ids=str)
def test_a_fused_fp8_quantize_has_the_same_codes_and_scales(linear, fp8_dtype):
    x, eye = uneven(2, 9, 256, dtype=FP32), torch.eye(256, device=DEVICE).repeat(2, 1, 1)
    w = lowprec.quantize(eye, "fp8_tensor", scale=1.0, fp8_dtype=fp8_dtype)
    assert_same_values(linear(x, w, activations="fp8_group"), by_groups(x, w).dequantize())


@pytest.mark.fault(kind="ties")
@pytest.mark.fault(kind="unrounded-scale")
@pytest.mark.fault(kind="no-saturation")
@pytest.mark.fault(kind="subnormal-scale")
@pytest.mark.nvidia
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


@pytest.mark.fault(kind="leaking-row")
@pytest.mark.parametrize(("activations", "format"), [("nvfp4", "nvfp4"), ("fp8_group", "fp8_tensor")])
def test_a_bad_value_spoils_its_own_row_of_a_fused_product(linear, activations, format):
    x, w = gaussian(2, 4, 256), lowprec.quantize(gaussian(2, 16, 256), format)
    x[0, 1, 5], x[1, 2, 200] = NAN, -INF
    assert torch.equal(linear(x, w, activations=activations).isnan().any(-1), ~x.isfinite().all(-1))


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


@pytest.mark.fault(kind="tiny-tensor")
@pytest.mark.fault(kind="zero-block")
@pytest.mark.parametrize(("activations", "format"), [("nvfp4", "nvfp4"), ("fp8_group", "fp8_tensor")])
@pytest.mark.parametrize("size", [0, 1e-17])
def test_tiny_and_zero_operands_of_a_fused_product_stay_finite(linear, activations, format, size):
    x = torch.full((2, 16, 256), size, dtype=BF16, device=DEVICE)
    w, a = lowprec.quantize(x, format), lowprec.quantize(x, activations)
    out = linear(x, w, activations=activations)
    torch.testing.assert_close(out.cpu().double(), exact_product(a, w), rtol=2**-7, atol=0)
