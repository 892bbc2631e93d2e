"""Every quantizer gives the bytes that the reference gives on a CPU."""

import pytest
import torch

import lowprec
from lowprec.formats import resolve_group_size, scale_shape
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
    cpu_reference,
    every_format,
    every_fp8_format,
    float64,
    gaussian,
    raw,
    uneven,
)

pytestmark = pytest.mark.usefixtures("quantizer")
both_fp8_dtypes = pytest.mark.parametrize("fp8_dtype", [FN, FNUZ], ids=["fn", "fnuz"])


def check(x, format, **options):
    q = lowprec.quantize(x, format, **options)
    assert (q.device, q.dtype) == (x.device, x.dtype)
    assert_same_bytes(q, cpu_reference(x, format, **options))
    return q


@every_format
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((130, 464), BF16),
        ((130, 464), FP16),
        ((130, 464), FP32),
        ((1, 16), BF16),
        ((2, 131, 256), BF16),
        ((2, 33008), BF16),
    ],
    ids=str,
)
def test_dynamic_scales(format, shape, dtype):
    check(uneven(*shape, dtype=dtype), format)


@pytest.mark.fault(kind="alignment")
@every_fp8_format
@pytest.mark.parametrize("width", [1, 200, 1368, 10944])
def test_fp8_takes_any_width(format, width):
    check(uneven(5, width), format)


@every_fp8_format
def test_fnuz_has_the_bytes_of_fn_at_twice_the_scale(format):
    x = uneven(130, 464)
    x[0, :3] = torch.tensor([-0.0, -1e-20, NAN])
    assert_same_bytes(check(x, format, fp8_dtype=FNUZ), check(x, format, fp8_dtype=FN).to(fp8_dtype=FNUZ))


@every_fp8_format
@both_fp8_dtypes
def test_given_fp8_scales_are_used_and_saturate(format, fp8_dtype):
    x, kind = uneven(130, 464), lowprec.Format(format)
    scale = (torch.rand(scale_shape(kind, x.shape, resolve_group_size(kind, None))) / 100 + 1e-3).to(DEVICE)
    q = check(x, format, scale=scale, fp8_dtype=fp8_dtype)
    assert torch.equal(q.scale, scale)
    assert q.scale.data_ptr() != scale.data_ptr()
    assert raw(q.data).eq(0x7E).any()


@pytest.mark.parametrize("global_scale", [1e-3, 1.0, 37.7, 1e5])
def test_a_given_global_scale_is_used(global_scale):
    assert check(uneven(130, 464), "nvfp4", global_scale=global_scale).global_scale == global_scale


@pytest.mark.parametrize("group_size", [1, 24, 64, 1000, 2**40])
def test_any_group_size(group_size):
    check(uneven(7, 464), "fp8_group", group_size=group_size)


@pytest.mark.fault(kind="tiny-tensor")
@every_format
@pytest.mark.parametrize("magnitude", [1e-42, 1e-17, 1e-9, 1e19, 1e36])
def test_the_whole_range_of_float32(format, magnitude):
    check(uneven(130, 464, dtype=FP32) * magnitude, format)


@pytest.mark.fault(kind="double-rounding")
@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shuffled", [False, True])
def test_every_16_bit_pattern(format, dtype, shuffled):
    order = torch.randperm(65536) if shuffled else torch.arange(65536)
    x = order.to(torch.int16).view(dtype).view(256, 256).to(DEVICE)
    check(x, format)
    check(x, format, **{"global_scale" if format == "nvfp4" else "scale": 1.0})
    if format != "nvfp4":
        check(x, format, scale=1.0, fp8_dtype=FNUZ)


VIEWS = {
    "columns": lambda x: x[:, 64:192],
    "unaligned": lambda x: x[:, 1:129],
    "every other": lambda x: x[:, ::2],
    "transposed": lambda x: x.t(),
    "expanded": lambda x: x[:1, :128].expand(5, 128),
    "rank 3": lambda x: x[:6, :128].view(2, 3, 128),
    "rank 3 permuted": lambda x: x[:6, :128].view(2, 3, 128).transpose(0, 1),
    "rank 1": lambda x: x[3, :128],
}


@pytest.mark.fault(kind="dense-input")
@every_format
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_bytes_of_its_contiguous_copy(format, view):
    check(VIEWS[view](uneven(128, 256)), format)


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
    q, alone = check(x, format, **options), lowprec.quantize(x[:5], format, **options)
    assert torch.equal(raw(q.data[:5]), raw(alone.data))
    assert_same_values(float64(q)[:5], float64(alone))
    assert float64(q)[5:].isnan().all()


@pytest.mark.fault(kind="tiny-tensor")
@pytest.mark.fault(kind="zero-block")
@every_format
def test_zeros_have_finite_scales_and_come_back_as_zeros(format):
    x = gaussian(4, 208 if format == "nvfp4" else 200)
    x[0] = 0
    for values in (x, torch.zeros_like(x)):
        q = check(values, format)
        outer = q.global_scale if format == "nvfp4" else q.scale
        assert (outer.isfinite() & (outer > 0)).all()
        assert (float64(q)[0] == 0).all()


@pytest.mark.fault(kind="empty-batch")
@every_format
@pytest.mark.parametrize("shape", [(0, 128), (0, 3, 128), (3, 0, 128), (3, 0)], ids=str)
def test_an_empty_tensor_gives_empty_parts(format, shape):
    q = check(gaussian(*shape), format)
    assert q.shape == q.dequantize().shape == shape


@pytest.mark.gpu
@every_format
def test_a_million_values_of_a_real_width(format):
    check(uneven(260, 4096), format)
