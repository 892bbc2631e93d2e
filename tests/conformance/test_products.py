"""Every product is close, row by row, to float64 on the dequantized operands."""

from importlib.util import find_spec

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from tests.helpers.oracle import E2M1, e4m3_values
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FORMATS,
    FP16,
    FP32,
    NAN,
    assert_a_thousand_queued_calls_equal_synchronised_ones,
    assert_rows_close,
    assert_same_values,
    every_byte,
    every_format,
    every_fp8_format,
    every_recipe,
    every_tiled_layout,
    exact_product,
    float64,
    gaussian,
    operands,
    prepared,
    row,
    uneven,
)

pytestmark = pytest.mark.usefixtures("multiplier")
# One count for each family of tiles.
few_and_many_rows = pytest.mark.parametrize("m", [3, 40])
fp8_recipes = pytest.mark.parametrize(
    "recipe", ["fp8_w8a16", "fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block"]
)
on_gpu = pytest.mark.gpu


def check(a, w, bias=None, out_dtype=None):
    out = lowprec.scaled_mm(a, w, bias, out_dtype)
    assert (out.dtype, out.device) == (out_dtype or a.dtype, w.device)
    assert_rows_close(out, exact_product(a, w, bias))
    return out


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


@pytest.mark.fault(kind="alignment")
@every_recipe
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 48, 1152),
        (7, 35, 464),
        (16, 80, 576),
        (33, 256, 1152),
        (130, 130, 192),
        (300, 256, 128),
        (2050, 256, 128),
    ],
)
def test_any_shape(recipe, m, n, k):
    check(*operands(recipe, uneven(m, k), uneven(n, k)))


@every_recipe
@pytest.mark.parametrize(
    ("m", "dtype", "bias_dtype"),
    [(3, BF16, FP32), (40, FP16, FP16), (20, FP32, FP32), (300, BF16, BF16)],
    ids=str,
)
@pytest.mark.usefixtures("long_sums")
def test_a_bias_and_any_float_type(recipe, m, dtype, bias_dtype):
    k = 1152 if m < 300 else 128
    bias = 30 * gaussian(512, dtype=bias_dtype)
    check(*operands(recipe, uneven(m, k, dtype=dtype), uneven(256, k)), bias[::2])


@pytest.mark.parametrize("w_format", FORMATS)
@pytest.mark.parametrize("a_format", [None, *FORMATS])
def test_any_format_by_any_other(a_format, w_format):
    x = uneven(2, 9, 320)
    a = x if a_format is None else lowprec.quantize(x, a_format)
    check(a, prepared(lowprec.quantize(uneven(144, 320), w_format)), out_dtype=FP32)


@every_format
@pytest.mark.parametrize(("m", "dtype"), [(2, FP16), (2, FP32), (70, FP16), (70, FP32)], ids=str)
def test_float_activations_by_a_weight_that_is_not_prepared(format, m, dtype):
    x, w = uneven(m, 320, dtype=dtype), lowprec.quantize(uneven(144, 320), format)
    # Far tighter than 16-bit activations could give: float32 ones must not be rounded on the way.
    assert_rows_close(lowprec.scaled_mm(x, w, out_dtype=FP32), exact_product(x, w), 1e-5)


@every_recipe
@few_and_many_rows
def test_a_long_sum_stays_in_float32(recipe, m):
    x, weight = gaussian(m, 16384), gaussian(32, 16384)
    check(*operands(recipe, x, weight), out_dtype=FP32)
    # With terms of one sign, the errors of a unit that truncates add up.
    check(*operands(recipe, x.abs(), weight.abs()), out_dtype=FP32)


@on_gpu
@fp8_recipes
@pytest.mark.parametrize("m", [40, 301])
@pytest.mark.usefixtures("long_sums")
def test_a_long_sum_of_one_sign_is_right_to_16_bits(recipe, m):
    check(*operands(recipe, gaussian(m, 16384).abs(), gaussian(128, 16384).abs()))


@pytest.mark.fault(kind="alignment")
@fp8_recipes
@few_and_many_rows
@pytest.mark.parametrize("k", [1, 1368])
def test_fp8_takes_any_k(recipe, m, k):
    check(*operands(recipe, uneven(m, k), uneven(50, k)))


@pytest.mark.fault(kind="alignment")
@pytest.mark.parametrize(
    ("recipe", "n", "k"),
    [
        ("nvfp4_w4a16", 17, 10944),
        ("fp8_w8a8_block", 17, 10944),
        ("nvfp4_w4a4", 1, 16),
        pytest.param("nvfp4_w4a16", 50257, 64, marks=on_gpu),
        pytest.param("fp8_w8a8", 50257, 64, marks=on_gpu),
    ],
)
def test_no_alignment_is_demanded(recipe, n, k):
    check(*operands(recipe, uneven(2, k), uneven(n, k)), out_dtype=FP32)


@pytest.mark.fault(kind="fn-as-fnuz")
@few_and_many_rows
@pytest.mark.parametrize(("a_dtype", "w_dtype"), [(FN, FNUZ), (FNUZ, FN), (FNUZ, FNUZ)], ids=str)
def test_fn_and_fnuz_mix(m, a_dtype, w_dtype):
    a = lowprec.quantize(uneven(m, 256), "fp8_token", fp8_dtype=a_dtype)
    check(a, lowprec.quantize(uneven(48, 256), "fp8_token", fp8_dtype=w_dtype))


@few_and_many_rows
@pytest.mark.parametrize(("a_group", "w_group"), [(32, 64), (256, 96), (24, 128)])
def test_group_sizes_may_differ(m, a_group, w_group):
    a = lowprec.quantize(uneven(m, 400), "fp8_group", group_size=a_group)
    check(a, lowprec.quantize(uneven(48, 400), "fp8_group", group_size=w_group))


@pytest.mark.fault(kind="dense-input")
@few_and_many_rows
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16"])
def test_strided_activations(recipe, m):
    x, w = operands(recipe, uneven(m, 512), uneven(48, 128))
    for view in (
        x[:, 1:129],
        x[:, :256:2],
        x[:1, :128].expand(m, 128),
        x[0, :128],
        x[:, :128].t().contiguous().t(),
    ):
        check(view, w)


@pytest.mark.fault(kind="padded-stride")
@few_and_many_rows
def test_a_padded_weight_is_read_by_its_stride(m):
    a, w = operands("fp8_w8a8", uneven(m, 512), uneven(64, 512), fp8_dtype=FN)
    padded = torch.full((64, 768), 0x7F, dtype=torch.uint8, device=DEVICE).view(FN)[:, :512].copy_(w.data)
    assert torch.equal(check(a, QuantizedTensor.from_parts(padded, w.scale, w.format)), check(a, w))


@pytest.mark.fault(kind="scale-order")
def test_column_major_scales_give_the_same_product():
    x = gaussian(3, 2, 128).clamp(-1, 1) * 2 ** torch.arange(6, device=DEVICE).view(3, 2, 1)
    a, w = operands("fp8_w8a8_block", x.view(3, 256), uneven(256, 256))
    turned = [QuantizedTensor.from_parts(q.data, q.scale.t().contiguous().t(), q.format) for q in (a, w)]
    assert torch.equal(check(*turned), check(a, w))


@pytest.mark.fault(kind="crossed-group")
@pytest.mark.parametrize("m", [1, 8, 16, 32, 64, 128, 256, 512, 4096])
def test_no_tile_crosses_a_scale_group(m):
    scales = torch.tensor([[1.0, 8.0]], device=DEVICE)
    a = QuantizedTensor.from_parts(ones(m, 256).to(FN), scales.repeat(m, 1), "fp8_group")
    w = QuantizedTensor.from_parts(ones(128, 256).to(FN), ones(1, 2, dtype=FP32), "fp8_block")
    assert (lowprec.scaled_mm(a, w) == 1152).all()


@pytest.mark.fault(kind="crossed-group")
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("recipe", ["fp8_w8a8_tensor", "fp8_w8a8_block"])
@pytest.mark.usefixtures("long_sums")
def test_a_long_sum_of_ones_is_exact(recipe, m):
    a, w = operands(recipe, ones(m, 12800), ones(128, 12800), scale=1.0)
    assert (lowprec.scaled_mm(a, w) == 12800).all()


@pytest.mark.fault(kind="narrow-sum")
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "nvfp4_w4a4"])
@pytest.mark.parametrize("m", [1, 40])
def test_a_sum_is_scaled_before_it_is_narrowed(recipe, m):
    assert (check(*operands(recipe, ones(m, 4096, dtype=FP16), ones(16, 4096, dtype=FP16))) == 4096).all()


@pytest.mark.fault(kind="tiny-tensor")
@every_recipe
@pytest.mark.parametrize("m", [4, 300])
def test_tiny_and_zero_operands_stay_finite(recipe, m):
    a, w = operands(recipe, ones(m, 128) * 1e-17, ones(256, 128) * 1e-17)
    torch.testing.assert_close(float64(lowprec.scaled_mm(a, w)), exact_product(a, w), rtol=2**-7, atol=0)
    assert (lowprec.scaled_mm(*operands(recipe, 0 * ones(m, 128), 0 * ones(256, 128))) == 0).all()


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "nvfp4_w4a4", "fp8_w8a16"])
@pytest.mark.parametrize("m", [256, 2050])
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
def test_a_subnormal_scale_survives_the_product(dtype):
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


@pytest.mark.parametrize("m", [3, 40, 300])
def test_each_row_of_either_operand_may_have_its_own_global_scale(m):
    def rescaled(q):
        return QuantizedTensor.from_parts(
            q.data, q.scale, "nvfp4", global_scale=100 * torch.rand(len(q.data), 1, device=DEVICE) + 1
        )

    x, w = uneven(m, 128), prepared(rescaled(lowprec.quantize(uneven(256, 128), "nvfp4")))
    check(x, w)
    check(rescaled(lowprec.quantize(x, "nvfp4")), w)


@pytest.mark.fault(kind="leaking-row")
@every_recipe
@few_and_many_rows
def test_nan_stays_in_its_row_and_its_column(recipe, m):
    x, weight = gaussian(m, 256), gaussian(128, 256)
    x[1, 5] = weight[7, 200] = NAN
    a, w = operands(recipe, x, weight)
    assert torch.equal(lowprec.scaled_mm(a, w).isnan().cpu(), exact_product(a, w).isnan())


@pytest.mark.fault(kind="empty-batch")
@every_recipe
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((0, 128), (16, 128)),
        ((2, 0, 128), (16, 128)),
        ((3, 128), (0, 128)),
        ((3, 0), (16, 0)),
        ((0, 3, 128), (0, 16, 128)),
    ],
    ids=str,
)
def test_empty_operands_give_the_right_shape(recipe, x_shape, w_shape):
    bias = gaussian(w_shape[-2])
    out = lowprec.scaled_mm(*operands(recipe, gaussian(*x_shape), gaussian(*w_shape)), bias)
    assert torch.equal(out, bias.expand(*x_shape[:-1], w_shape[-2]))


@pytest.mark.parametrize("shape", [(1, 384), (2, 9, 384), (2, 128, 384), (384,)], ids=str)
def test_linear_by_blocks_is_the_same_with_our_quantizers_column_major_scales(multiplier, shape):
    x, w = uneven(*shape), lowprec.quantize(uneven(128, 384), "fp8_block")
    quantizer = "triton" if find_spec("triton") else "reference"
    with lowprec.override(lowprec_backend=f"{quantizer},scaled_mm={multiplier}"):
        out = lowprec.linear(x, w, activations="fp8_group")
    assert torch.equal(out, check(lowprec.quantize(x, "fp8_group"), w))


@every_fp8_format
def test_linear_is_quantize_and_then_the_product(format):
    x, bias, w = uneven(2, 9, 320), gaussian(144), lowprec.quantize(uneven(144, 320), "fp8_token")
    assert torch.equal(lowprec.linear(x, w, bias, format), check(lowprec.quantize(x, format), w, bias))


@on_gpu
@every_recipe
@pytest.mark.parametrize("m", [1, 16, 32, 64, 128, 255, 1000])
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (28672, 512)])
def test_a_real_layer_is_right_and_repeats_bit_for_bit(recipe, m, n, k):
    x, weight = gaussian(m, k), torch.randn(n, k, device=DEVICE, dtype=BF16)
    a, w = operands(recipe, x, weight)
    out = lowprec.scaled_mm(a, w)
    exact = (a if a is x else a.dequantize()).double() @ w.dequantize().double().T
    assert ((out - exact).norm(dim=1) / exact.norm(dim=1)).max() < 5e-3
    assert all(torch.equal(lowprec.scaled_mm(a, w), out) for _ in range(3))


@pytest.mark.nvidia
@every_tiled_layout
@few_and_many_rows
def test_nvfp4_operands_in_any_layout(layout, m):
    x, w = uneven(2, m, 208), lowprec.quantize(uneven(150, 208), "nvfp4", layout=layout)
    check(x, w)
    a = lowprec.quantize(x, "nvfp4", layout=layout)
    assert torch.equal(check(a, w), lowprec.linear(x, w, activations="nvfp4"))


@pytest.mark.fault(kind="shared-scale")
@every_recipe
def test_joined_weights_do_not_share_the_largest_scale(recipe):
    (a, small), (_, large) = (operands(recipe, ones(1, 64), size * ones(16, 64)) for size in (1, 4))
    joined = lowprec.prepare(lowprec.concat([small, large]))
    assert lowprec.scaled_mm(a, joined).tolist() == [[64] * 16 + [256] * 16]


@pytest.mark.fault(kind="scale-padding")
@pytest.mark.nvidia
@pytest.mark.parametrize("layout", ["128x4", "8x4"])
@pytest.mark.parametrize("shape", [(1, 48), (129, 80)], ids=str)
def test_the_padding_of_scales_does_not_reach_the_product(layout, shape):
    a, w = (lowprec.quantize(uneven(rows, shape[1]), "nvfp4", layout=layout) for rows in (shape[0], 16))
    expected = check(a, w)
    # A vendor's kernel multiplies the padding, and is promised zeros there.
    if lowprec.explain(lowprec.scaled_mm, a, w).backend not in ("torch", "flashinfer"):
        for q in (a, w):
            q.scale.view(torch.uint8).masked_fill_(q.scale.view(torch.uint8) == 0, 0x7F)
        assert torch.equal(lowprec.scaled_mm(a, w), expected)


@pytest.mark.fault(kind="subnormal-scale")
@pytest.mark.parametrize(("value", "total"), [(6 * 2**-9, 128 * 36 * 2**-18), (6 * 2**-11, 0)])
def test_subnormal_scales_on_both_sides_survive_the_product(value, total):
    a, w = operands("nvfp4_w4a4", value * ones(3, 128), value * ones(32, 128), global_scale=1.0)
    assert (lowprec.scaled_mm(a, w) == total).all()


@pytest.mark.fault(kind="launch-race")
@on_gpu
@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block"])
def test_a_thousand_quantizes_and_products_on_a_side_stream_equal_synchronised_ones(multiplier, recipe):
    def pair(x):
        return lowprec.scaled_mm(lowprec.quantize(x, a.format), w)

    a, w = operands(recipe, uneven(16, 384), uneven(128, 384))
    with lowprec.override(lowprec_backend=f"scaled_mm={multiplier}"):
        assert_a_thousand_queued_calls_equal_synchronised_ones(pair, 384)
