"""AITER's MXFP4 GEMM, against its stand-in."""

import pytest

import lowprec
from lowprec.backends.amd.aiter import mxfp4
from tests.amd.support import TWO_ROUNDINGS, kernels
from tests.helpers.support import BF16, FP16, assert_rows_close, exact_product, gaussian, operands, uneven

pytestmark = pytest.mark.amd


def own_operands(*arguments, **options):
    with lowprec.override(lowprec_backend="reference"):
        return operands(*arguments, **options)


@pytest.mark.parametrize("layout", ["linear", "128x4"])
@pytest.mark.parametrize(("rows", "dtype"), [((1,), BF16), ((2, 21), FP16)], ids=str)
def test_it_gets_plain_scales_as_bytes(aiter, become, layout, rows, dtype):
    become("gfx950")
    a, w = own_operands("mxfp4_w4a4", uneven(*rows, 96, dtype=dtype), uneven(40, 96), layout=layout)
    bias = 9 * gaussian(40, dtype=dtype)
    assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
    assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias), TWO_ROUNDINGS)
    assert kernels(aiter) == {"gemm_afp4wfp4"}


def test_rows_past_its_32_bit_offsets_go_in_several_calls(aiter, become, monkeypatch):
    become("gfx950")
    monkeypatch.setattr(mxfp4, "_MOST_BYTES", 32 * 48)
    a, w = own_operands("mxfp4_w4a4", uneven(70, 96), uneven(24, 96))
    assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
    assert [len(call.arguments["x"]) for call in aiter.calls[-3:]] == [32, 32, 6]


@pytest.mark.parametrize(
    ("arch", "recipe", "reason"),
    [
        ("gfx942", "mxfp4_w4a4", "no FP4 matrix cores"),
        ("gfx950", "mxfp4_w4a8", "mxfp4 on both sides"),
        ("gfx950", "mxfp4_w4a8_token", "mxfp4 on both sides"),
        ("gfx950", "mxfp4_w4a16", "mxfp4 on both sides"),
        ("gfx950", "mxfp8_w8a8", "mxfp4 on both sides"),
    ],
)
def test_other_arithmetic_is_refused(aiter, become, arch, recipe, reason):
    become(arch)
    a, w = own_operands(recipe, uneven(4, 128), uneven(32, 128))
    with pytest.raises(lowprec.LowprecError, match=reason):
        lowprec.scaled_mm(a, w)
    assert not aiter.calls
