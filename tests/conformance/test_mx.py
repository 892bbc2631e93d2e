"""MXFP4 and MXFP8 against their definition, torchao, and values that are known by hand."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from lowprec.accuracy import values as v
from lowprec.backends.triton import TritonMM
from lowprec.backends.triton.support import interprets_dot_scaled
from lowprec.formats.layouts import unpack_nibbles
from lowprec.ops.gemm_problems import mm_problem
from lowprec.platform import parse_target
from tests.helpers import oracle
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FP16,
    FP32,
    INF,
    NAN,
    assert_rows_close,
    assert_same_values,
    every_byte,
    exact_product,
    needs_triton,
    operands,
    prepared,
    raw,
    row,
    uneven,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
both_formats = pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
every_rule = pytest.mark.parametrize("scale_rule", ["floor", "even", "rceil"])
# The byte of `data` that holds the value 4, once or twice.
FOURS = {"mxfp4": 0x66, "mxfp8": 0x48}


def codes(q):
    return (unpack_nibbles(raw(q.data)) if q.format == "mxfp4" else raw(q.data)).tolist()


def filled(format, byte, scale):
    """A tensor with `byte` all over its data, under these scale bytes."""
    width = scale.shape[1] * (16 if format == "mxfp4" else 32)
    data = torch.full((len(scale), width), byte, dtype=torch.uint8, device=DEVICE)
    return QuantizedTensor.from_parts(data if format == "mxfp4" else data.view(FN), scale, format)


@both_formats
@every_rule
def test_the_bytes_are_those_of_the_definition(quantizer, format, scale_rule):
    x = torch.cat(
        [v.whole_range((6, 256)), v.subnormal((1, 256)), v.zeros((1, 256)), v.uneven((2, 256)).to(BF16)]
    )
    q = lowprec.quantize(x.to(DEVICE), format, scale_rule=scale_rule)
    assert (codes(q), raw(q.scale).tolist()) == oracle.mx(x, format, scale_rule)


@both_formats
def test_a_search_takes_the_best_of_three_scales(quantizer, format):
    x = v.uneven((4, 256))
    q = lowprec.quantize(x.to(DEVICE), format, scale_rule="floor", method="search")
    assert (codes(q), raw(q.scale).tolist()) == oracle.mx(x, format, "floor", searches=True)
    assert raw(q.scale).tolist() != oracle.mx(x, format, "floor")[1]


@both_formats
@every_rule
def test_the_bytes_are_torchaos(quantizer, format, scale_rule):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.cat([v.every_amax((32, 256)), v.uneven((32, 256))]).to(BF16)
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else FN
    scale, data = theirs.to_mx(x, element, 32, theirs.ScaleCalculationMode[scale_rule.upper()])
    q = lowprec.quantize(x.to(DEVICE), format, scale_rule=scale_rule)
    assert raw(q.scale).equal(raw(scale)) and raw(q.data).equal(raw(data))
    assert raw(q.with_layout("128x4").scale).equal(raw(theirs.to_blocked(scale)))
    assert_same_values(q.dequantize(), theirs.to_dtype(data, scale, element, 32, FP32))


@pytest.mark.parametrize(
    ("format", "amax", "scale_rule", "byte", "value"),
    [
        ("mxfp4", 7.5, "floor", 127, 6),
        ("mxfp4", 7.5, "rceil", 128, 8),
        ("mxfp4", 6, "rceil", 127, 6),
        ("mxfp4", 6.5, None, 127, 6),
        ("mxfp4", 7, None, 128, 8),
        ("mxfp8", 500, "floor", 127, 448),
        ("mxfp8", 500, "rceil", 128, 512),
        ("mxfp8", 448, None, 127, 448),
        ("mxfp8", 449, None, 128, 448),
        ("mxfp4", 0, None, 0, 0),
        ("mxfp8", 0, None, 0, 0),
    ],
)
def test_each_rule_rounds_a_scale_its_own_way(quantizer, format, amax, scale_rule, byte, value):
    q = lowprec.quantize(row([amax], 256), format, scale_rule=scale_rule)
    assert (raw(q.scale)[0], q.dequantize()[0, 0]) == (byte, value)


@both_formats
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_block_with_nan_or_inf_is_nan_and_spoils_no_other(quantizer, format, bad):
    q = lowprec.quantize(row([-1, bad] + [1] * 62, 256), format)
    assert raw(q.scale)[0] == 255 and codes(q)[:32] == [0] * 32
    assert_same_values(q.dequantize(), row([NAN] * 32 + [1] * 32, 256))


@both_formats
def test_every_scale_byte_is_decoded(dequantizer, format):
    scale = every_byte().view(32, 8)
    powers = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [NAN], dtype=torch.float64)
    powers = powers.view(32, 8).repeat_interleave(32, 1)
    for byte, value in ((FOURS[format], 4), (0, 0)):
        assert_same_values(prepared(filled(format, byte, scale)).dequantize(), (value * powers).float())


@both_formats
@pytest.mark.parametrize("m", [1, 18])
def test_a_gemm_reads_byte_0_as_a_number_and_255_as_nan(multiplier, format, m):
    scale = torch.zeros(144, 10, dtype=torch.uint8, device=DEVICE)
    scale[1, 9] = 255
    x = row([2.0**120] * 32, 320, BF16).repeat(m, 1)
    out = lowprec.scaled_mm(x, prepared(filled(format, FOURS[format], scale)), out_dtype=FP32)
    assert_same_values(out, row([1, NAN] + [1] * 142, 144).repeat(m, 1))


@both_formats
@pytest.mark.parametrize("m", [1, 4])
def test_a_gemm_takes_every_scale_that_leaves_a_weight_finite(multiplier, format, m):
    scale = every_byte()[:, None].clamp(max=252).repeat(1, 4)
    x = row([0, 0.25] * 2, 128, BF16).repeat(m, 1)
    x[:, 4:] = 0
    out = lowprec.scaled_mm(x, prepared(filled(format, FOURS[format], scale)), out_dtype=FP32)
    expected = row([2.0 ** (min(byte, 252) - 126) for byte in range(256)], 256)
    assert_same_values(out, expected.repeat(m, 1))


@both_formats
@pytest.mark.parametrize(("inputs", "weights"), [(2.0**-14, 2.0**18), (2.0**8, 2.0**-24)])
def test_a_float16_gemm_is_right_for_scales_outside_its_range(multiplier, format, inputs, weights):
    x = (uneven(18, 320, dtype=FP32) * inputs).to(FP16)
    w = prepared(lowprec.quantize(uneven(144, 320, dtype=FP32) * weights, format))
    assert_rows_close(lowprec.scaled_mm(x, w, out_dtype=FP32), exact_product(x, w), 1e-5)


@needs_triton
@pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
@pytest.mark.parametrize("recipe", ["mxfp4_w4a4", "mxfp4_w4a8", "mxfp8_w8a8"])
@pytest.mark.parametrize(("arch", "layout"), [("sm_100", "128x4"), ("gfx950", "linear")])
def test_the_native_gemm_needs_a_known_answer_and_is_right_in_the_interpreter(recipe, arch, layout):
    a, w = operands(recipe, uneven(5, 160), uneven(130, 160), layout=layout)
    problem = mm_problem(parse_target(arch), a, w, None, FP32)
    assert TritonMM().needs_known_answer(problem)
    if not interprets_dot_scaled():
        pytest.skip("this interpreter cannot run dot_scaled")
    assert_rows_close(TritonMM().plan(problem)(a, w, None), exact_product(a, w), 1e-5)
