"""GEMMs with an exact answer, GEMMs that must agree with another call, and those of real layers."""

from importlib.util import find_spec

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from tests.conformance.backends import every_gemm
from tests.helpers.oracle import E2M1, e4m3_values
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    ROW_ERROR,
    assert_a_thousand_queued_calls_equal_synchronised_ones,
    assert_rows_close,
    assert_same_values,
    every_byte,
    every_format,
    every_fp8_format,
    exact_product,
    float64,
    gaussian,
    operands,
    prepared,
    row,
    uneven,
)

pytestmark = pytest.mark.usefixtures("multiplier")
on_gpu = pytest.mark.gpu


def check(a, w, bias=None, out_dtype=None):
    out = lowprec.scaled_mm(a, w, bias, out_dtype)
    assert (out.dtype, out.device) == (out_dtype or a.dtype, w.device)
    assert_rows_close(out, exact_product(a, w, bias))
    return out


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


@every_format
@pytest.mark.parametrize(("m", "dtype"), [(2, FP16), (2, FP32), (70, FP16), (70, FP32)], ids=str)
def test_float_activations_by_a_weight_that_is_not_prepared(format, m, dtype):
    x, w = uneven(m, 320, dtype=dtype), lowprec.quantize(uneven(144, 320), format)
    # Far tighter than 16-bit activations could give: float32 ones must not be rounded on the way.
    assert_rows_close(lowprec.scaled_mm(x, w, out_dtype=FP32), exact_product(x, w), 1e-5)


@on_gpu
@every_gemm("fp8_w8a16", "fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block")
@pytest.mark.parametrize("m", [40, 301])
@pytest.mark.usefixtures("long_sums")
def test_a_long_sum_of_one_sign_is_right_to_16_bits(recipe, m):
    check(*operands(recipe, gaussian(m, 16384).abs(), gaussian(128, 16384).abs()))


@pytest.mark.fault(kind="alignment")
@pytest.mark.parametrize(
    ("recipe", "n", "k"),
    [
        pytest.param("nvfp4_w4a16", 17, 10944, marks=pytest.mark.slow),
        pytest.param("fp8_w8a8_block", 17, 10944, marks=pytest.mark.slow),
        ("nvfp4_w4a4", 1, 16),
        pytest.param("nvfp4_w4a16", 50257, 64, marks=on_gpu),
        pytest.param("fp8_w8a8", 50257, 64, marks=on_gpu),
    ],
)
def test_no_alignment_is_demanded(recipe, n, k):
    check(*operands(recipe, uneven(2, k), uneven(n, k)), out_dtype=FP32)


@pytest.mark.fault(kind="crossed-group")
@every_gemm("fp8_w8a8_block")
@pytest.mark.parametrize("m", [1, 8, 16, 32, 64, 128, 256, 512, pytest.param(4096, marks=pytest.mark.slow)])
def test_no_tile_crosses_a_scale_group(recipe, m):
    a, w = operands(recipe, ones(m, 256), ones(128, 256), scale=1.0)
    a.scale[:, 1] = 8
    assert (lowprec.scaled_mm(a, w) == 1152).all()


@pytest.mark.fault(kind="crossed-group")
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.slow
@every_gemm("fp8_w8a8_tensor", "fp8_w8a8_block")
@pytest.mark.usefixtures("long_sums")
def test_a_long_sum_of_ones_is_exact(recipe, m):
    a, w = operands(recipe, ones(m, 12800), ones(128, 12800), scale=1.0)
    assert (lowprec.scaled_mm(a, w) == 12800).all()


@pytest.mark.fault(kind="narrow-sum")
@every_gemm("nvfp4_w4a16", "nvfp4_w4a4")
@pytest.mark.parametrize("m", [1, 40])
def test_a_sum_is_scaled_before_it_is_narrowed(recipe, m):
    assert (check(*operands(recipe, ones(m, 4096, dtype=FP16), ones(16, 4096, dtype=FP16))) == 4096).all()


@every_gemm("nvfp4_w4a16", "nvfp4_w4a4", "fp8_w8a16")
@pytest.mark.parametrize("m", [256, pytest.param(2050, marks=pytest.mark.slow)])
def test_with_an_outlier_channel_only_a_folded_weight_adds_its_own_rounding(recipe, m):
    weight = gaussian(256, 128)
    weight[3] *= 100
    a, w = operands(recipe, gaussian(m, 128), weight)
    if m <= 256 or recipe == "nvfp4_w4a4":
        check(a, w)
    exact = exact_product(a, w)
    allowed = 2**-8 * (exact.abs() + float64(a).abs() @ float64(w).abs().T)
    assert ((float64(lowprec.scaled_mm(a, w)) - exact).abs() <= allowed).all()


def test_a_weight_outside_float16_is_not_folded_into_it():
    check(*operands("nvfp4_w4a16", 1000 * gaussian(300, 128, dtype=FP16), 1e-7 * gaussian(256, 128)))


@pytest.mark.fault(kind="subnormal-scale")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_subnormal_scale_survives_the_gemm(dtype):
    w = lowprec.quantize(row([6 * 2**-9] * 16), "nvfp4", global_scale=1.0)
    assert lowprec.scaled_mm(ones(1, 16, dtype=dtype), w).item() == 96 * 2**-9


@pytest.mark.fault(kind="subnormal-scale")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("layout", [prepared, lambda q: q], ids=["prepared", "linear"])
def test_every_code_under_every_scale_byte_is_decoded_exactly(dtype, layout):
    pairs = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8, device=DEVICE)
    w = QuantizedTensor.from_parts(
        pairs.repeat(256, 4), every_byte()[:, None].repeat(1, 4), "nvfp4", global_scale=1
    )
    out = lowprec.scaled_mm(torch.eye(64, dtype=dtype, device=DEVICE), layout(w), out_dtype=FP32)
    assert_same_values(out, torch.tensor(E2M1 * 4)[:, None] * torch.tensor(e4m3_values(FN)))


@pytest.mark.fault(kind="fn-as-fnuz")
@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_fp8_byte_is_decoded_exactly(fp8_dtype, dtype):
    w = QuantizedTensor.from_parts(every_byte()[:, None].view(fp8_dtype), ones(1, dtype=FP32), "fp8_tensor")
    assert_same_values(
        lowprec.scaled_mm(ones(1, 1, dtype=dtype), w, out_dtype=FP32)[0], torch.tensor(e4m3_values(fp8_dtype))
    )


@pytest.mark.parametrize("shape", [(1, 384), (2, 9, 384), (2, 128, 384), (384,)], ids=str)
def test_linear_by_blocks_is_the_same_with_our_quantizers_column_major_scales(multiplier, shape):
    x, w = uneven(*shape), lowprec.quantize(uneven(128, 384), "fp8_block")
    quantizer = "triton" if find_spec("triton") else "reference"
    with lowprec.override(lowprec_backend=f"{quantizer},scaled_mm={multiplier}"):
        out = lowprec.linear(x, w, activations="fp8_group")
    assert torch.equal(out, check(lowprec.quantize(x, "fp8_group"), w))


@every_fp8_format
def test_linear_is_quantize_and_then_the_gemm(format):
    x, bias, w = uneven(2, 9, 320), gaussian(144), lowprec.quantize(uneven(144, 320), "fp8_token")
    assert torch.equal(lowprec.linear(x, w, bias, format), check(lowprec.quantize(x, format), w, bias))


@on_gpu
@every_gemm(but=["reference"])
@pytest.mark.parametrize("m", [1, 16, 32, 64, 128, 255, 1000])
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (28672, 512)])
def test_a_real_layer_is_right_and_repeats_bit_for_bit(recipe, m, n, k):
    x, weight = gaussian(m, k), torch.randn(n, k, device=DEVICE, dtype=BF16)
    a, w = operands(recipe, x, weight)
    out = lowprec.scaled_mm(a, w)
    exact = (a if a is x else a.dequantize()).double() @ w.dequantize().double().T
    assert ((out - exact).norm(dim=1) / exact.norm(dim=1)).max() < ROW_ERROR[BF16]
    assert all(torch.equal(lowprec.scaled_mm(a, w), out) for _ in range(3))


@pytest.mark.fault(kind="subnormal-scale")
@every_gemm("nvfp4_w4a4")
@pytest.mark.parametrize(("value", "total"), [(6 * 2**-9, 128 * 36 * 2**-18), (6 * 2**-11, 0)])
def test_subnormal_scales_on_both_sides_survive_the_gemm(recipe, value, total):
    a, w = operands(recipe, value * ones(3, 128), value * ones(32, 128), global_scale=1.0)
    assert (lowprec.scaled_mm(a, w) == total).all()


@pytest.mark.fault(kind="launch-race")
@on_gpu
@every_gemm("nvfp4_w4a4", "fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block")
def test_a_thousand_quantizes_and_gemms_on_a_side_stream_equal_synchronised_ones(multiplier, recipe):
    def pair(x):
        return lowprec.scaled_mm(lowprec.quantize(x, a.format), w)

    a, w = operands(recipe, uneven(16, 384), uneven(128, 384))
    with lowprec.override(lowprec_backend=f"scaled_mm={multiplier}"):
        assert_a_thousand_queued_calls_equal_synchronised_ones(pair, 384)
