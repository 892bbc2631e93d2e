"""Inputs on which other libraries have gone wrong, with the answers worked out from the formats."""

import pytest
import torch

import lowprec
from lowprec.testing.cases.base import width_for
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    INF,
    NAN,
    assert_same_bytes,
    assert_same_values,
    every_format,
    every_fp8_format,
    float64,
    gaussian,
    raw,
    row,
    uneven,
)

pytestmark = pytest.mark.usefixtures("quantizer")


def nvfp4(values):
    q = lowprec.quantize(row(values), "nvfp4", global_scale=1.0)
    return raw(q.scale).item(), float64(q)[0, : len(values)].tolist()


def test_the_even_element_is_in_the_low_nibble():
    q = lowprec.quantize(row([0.5, 6, -1, 3]), "nvfp4", global_scale=1.0)
    assert raw(q.data).tolist() == [0x71, 0x5A, 0, 0, 0, 0, 0, 0]


@pytest.mark.fault(kind="scale-dtype")
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float64])
@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("device", sorted({DEVICE, "cpu"}))
def test_a_global_scale_of_any_float_type_gives_the_same_bytes(dtype, shape, device):
    x, given = gaussian(4, 64), torch.full(shape, 512, dtype=dtype, device=device)
    expected = lowprec.quantize(x, "nvfp4", global_scale=512)
    assert_same_bytes(lowprec.quantize(x, "nvfp4", global_scale=given), expected)


@pytest.mark.fault(kind="scale-dtype")
def test_a_small_float16_input_has_a_finite_global_scale():
    x = row([0.03], dtype=FP16)
    assert lowprec.quantize(x, "nvfp4").global_scale.item() == pytest.approx(2688 / x.max().item())


@pytest.mark.fault(kind="no-saturation")
def test_a_block_scale_saturates():
    assert nvfp4([6000] * 16) == (0x7E, [2688] * 16)


@pytest.mark.fault(kind="subnormal-scale")
def test_subnormal_and_zero_block_scales_are_kept():
    assert nvfp4([6 * 2**-9] * 16) == (0x01, [6 * 2**-9] * 16)
    assert nvfp4([6 * 2**-11] * 16) == (0x00, [0] * 16)


@pytest.mark.fault(kind="ties")
@pytest.mark.parametrize("sign", [1, -1])
def test_ties_go_to_the_even_code(sign):
    values = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 2.500004]
    assert nvfp4([sign * v for v in values])[1] == [sign * v for v in [6, 0, 1, 1, 2, 2, 4, 4, 3]]


@pytest.mark.fault(kind="ties")
@pytest.mark.parametrize(
    ("toward", "expected"), [(0, [0, 0.5, 1, 1.5, 2, 3, 4]), (9, [0.5, 1, 1.5, 2, 3, 4, 6])]
)
def test_one_float32_step_breaks_a_tie(toward, expected):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert nvfp4([6, *ties.nextafter(torch.tensor(float(toward))).tolist()])[1][1:] == expected


@pytest.mark.fault(kind="unrounded-scale")
def test_codes_are_made_with_the_rounded_scale():
    assert nvfp4([6.3, 2.55]) == (0x38, [6, 3])


@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_block_with_nan_or_inf_has_the_nan_scale_and_no_codes(poison):
    q = lowprec.quantize(row([-1, poison] + [0] * 14 + [6], width=32), "nvfp4")
    assert q.global_scale == 448
    assert raw(q.scale).tolist() == [0x7F, 0x7E]
    assert raw(q.data).tolist() == [0] * 8 + [7] + [0] * 7


@pytest.mark.fault(kind="negative-zero")
def test_fnuz_has_no_negative_zero():
    x = row([-1e-6, -0.0])
    assert raw(lowprec.quantize(x, "fp8_tensor", scale=1.0, fp8_dtype=FNUZ).data)[:2].tolist() == [0, 0]
    assert raw(lowprec.quantize(x, "fp8_tensor", scale=1.0, fp8_dtype=FN).data)[:2].tolist() == [0x80, 0x80]


@pytest.mark.fault(kind="two-maxima")
def test_fnuz_stops_at_224():
    q = lowprec.quantize(row([448]), "fp8_tensor", fp8_dtype=FNUZ)
    assert (q.scale.item(), raw(q.data)[0].item()) == (2, 0x7E)
    q = lowprec.quantize(row([240, 248, 3e38, -3e38]), "fp8_tensor", scale=0.5, fp8_dtype=FNUZ)
    assert raw(q.data)[:4].tolist() == [0x7E, 0x7E, 0x7E, 0xFE]


@pytest.mark.fault(kind="double-rounding")
def test_float32_is_rounded_to_fp8_once():
    q = lowprec.quantize(
        row([1.0625001, 1.0625, 126.24, 400.2], dtype=FP32), "fp8_tensor", scale=1, fp8_dtype=FN
    )
    assert float64(q)[0, :4].tolist() == [1.125, 1, 128, 416]


@pytest.mark.parametrize(("fp8_dtype", "byte"), [(FN, 0x7F), (FNUZ, 0x80)])
def test_nan_and_inf_are_stored_as_nan(fp8_dtype, byte):
    q = lowprec.quantize(row([NAN, -NAN, INF, -INF, 1]), "fp8_token", fp8_dtype=fp8_dtype)
    assert raw(q.data)[:5].tolist() == [byte] * 4 + [0x7E]


@pytest.mark.fault(kind="alignment")
def test_a_ragged_weight_has_ragged_blocks():
    assert lowprec.quantize(gaussian(130, 192), "fp8_block").scale.shape == (2, 2)


@pytest.mark.fault(kind="leaking-row")
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {}),
        ("nvfp4", {"global_scale": 512.0}),
        ("fp8_token", {}),
        ("fp8_group", {}),
        ("fp8_tensor", {}),
    ],
)
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_a_bad_row_does_not_leak_into_others(format, options, poison):
    x = gaussian(8, 256)
    x[5:] = poison
    q, alone = lowprec.quantize(x, format, **options), lowprec.quantize(x[:5], format, **options)
    assert torch.equal(raw(q.data[:5]), raw(alone.data))
    assert_same_values(float64(q)[:5], float64(alone))
    assert float64(q)[5:].isnan().all()


@pytest.mark.fault(kind="tiny-tensor")
@pytest.mark.fault(kind="zero-block")
@every_format
def test_zeros_have_finite_scales_and_come_back_as_zeros(format):
    x = gaussian(4, width_for(200, lowprec.Format(format)))
    x[0] = 0
    for values in (x, torch.zeros_like(x)):
        q = lowprec.quantize(values, format)
        outer = q.global_scale if format == "nvfp4" else q.scale.cpu().float()
        assert (outer.isfinite() & (outer > 0)).all()
        assert (float64(q)[0] == 0).all()


@every_fp8_format
def test_fnuz_has_the_bytes_of_fn_at_twice_the_scale(format):
    x = uneven(8, 256)
    x[0, :3] = torch.tensor([-0.0, -1e-20, NAN])
    fn, fnuz = (lowprec.quantize(x, format, fp8_dtype=dtype) for dtype in (FN, FNUZ))
    assert_same_bytes(fnuz, fn.to(fp8_dtype=FNUZ))


@every_fp8_format
def test_given_fp8_scales_are_copied_and_saturate(format):
    x = uneven(8, 256)
    scale = torch.rand(lowprec.Format(format).spec.scale_shape(x.shape), device=DEVICE) / 100 + 1e-3
    q = lowprec.quantize(x, format, scale=scale)
    assert torch.equal(q.scale, scale)
    assert q.scale.data_ptr() != scale.data_ptr()
    assert raw(q.data).eq(0x7E).any()


def test_a_given_global_scale_is_used():
    assert lowprec.quantize(uneven(8, 256), "nvfp4", global_scale=37.5).global_scale == 37.5


def block_errors(q, x):
    return (float64(q) - float64(x)).unflatten(-1, (-1, 16)).square().sum(-1)


def test_each_block_gets_the_best_of_the_nearby_scales():
    x = uneven(16, 256)
    nearest, found = lowprec.quantize(x, "nvfp4"), lowprec.quantize(x, "nvfp4", method="search")
    codes = (nearest.scale.view(torch.uint8).cpu().int()[..., None] + torch.arange(-2, 7)).clamp(0, 126)
    scales = codes.to(torch.uint8).view(FN).double() / nearest.global_scale.item()
    levels = scales[..., None, None] * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    misses = (float64(x).abs().view(16, 16, 1, 16, 1) - levels).square().amin(-1)
    torch.testing.assert_close(block_errors(found, x), misses.sum(-1).amin(-1), rtol=1e-4, atol=0)
    assert (block_errors(found, x) < block_errors(nearest, x)).float().mean() > 0.5


def test_fp8_has_nothing_to_search():
    x = uneven(4, 128)
    assert_same_bytes(lowprec.quantize(x, "fp8_token", method="search"), lowprec.quantize(x, "fp8_token"))
