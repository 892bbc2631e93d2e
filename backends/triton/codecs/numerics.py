"""Exact float32 steps and the E4M3 codec, for use inside kernels.

`SM` is the NVIDIA compute capability times ten, or 0. Where it allows, a step uses a PTX instruction;
elsewhere integer operations give the same bits. Triton's own FP8 casts are avoided: they are missing on
some chips, round twice on others, and are wrong in the interpreter. Division is `div_rn`, because
`/` is approximate on NVIDIA.
"""

import triton
import triton.language as tl

from lowprec import formats
from lowprec.backends.triton.codecs.activations import gate_factor
from lowprec.platform import Target

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FN_NAN = tl.constexpr(formats.FP8_NAN[formats.FN])
FNUZ_NAN = tl.constexpr(formats.FP8_NAN[formats.FNUZ])
E4M3_MAX = tl.constexpr(formats.E4M3_MAX)
_AMAX_FLOOR = tl.constexpr(formats.FP8_AMAX_FLOOR)


def sm_of(target: Target) -> int:
    """The `SM` to compile for. The interpreter runs no PTX."""
    return 0 if INTERPRETED.value else target.sm


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To float32. Given a cast from bfloat16, LLVM would do arithmetic that ends in float16 in float16."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def widen_by_pairs(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """`widen`, for values that lie two to a register. Left alone, LLVM first takes those apart."""
    if SM and x.dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(
            "{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xFFFF0000; }",
            "=r,=r,r",
            [x],
            tl.float32,
            is_pure=True,
            pack=2,
        )
    else:
        wide = widen(x)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest even, which the interpreter's cast to bfloat16 does not."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def load_input(
    x: tl.tensor, inside: tl.tensor, up_offset: tl.tensor, SM: tl.constexpr, GATE: tl.constexpr = "silu"
) -> tl.tensor:
    """A quantizer's input: x or, given an offset, GATE(x) * up rounded to x's type."""
    values = tl.load(x, mask=inside, other=0.0)
    if up_offset is not None:
        gate = widen(values)
        up = widen(tl.load(x + up_offset, mask=inside, other=0.0))
        values = narrow(gate_factor(gate, GATE, SM) * up, x.dtype.element_ty)
    return values


@triton.jit
def infinity_to_nan(x: tl.tensor) -> tl.tensor:
    return tl.fma(x, 0.0, x)


@triton.jit
def is_usable_scale(scale: tl.tensor) -> tl.tensor:
    """As `validation.is_usable_scale`."""
    return (scale >= 2.0**-126) & (scale <= 2.0**126)


@triton.jit
def usable_or_nan(scale: tl.tensor) -> tl.tensor:
    """The host cannot refuse a scale on the GPU without a sync, so a bad one spoils what it scales."""
    return tl.where(is_usable_scale(scale), scale, float("nan"))


@triton.jit
def finite_magnitude(x: tl.tensor, SM: tl.constexpr = 0) -> tl.tensor:
    """|x|, for a maximum that leaves NaN and Inf out. They become 0 or, with SM, a NaN that it skips."""
    if SM:
        magnitude = tl.abs(infinity_to_nan(widen(x)))
    else:
        magnitude = tl.abs(widen(x))
        magnitude = tl.where(magnitude < float("inf"), magnitude, 0.0)
    return magnitude


@triton.jit
def _corrected_quotient(x: tl.tensor, divisor: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """One fused correction of x * (1/divisor) is exact (Brisebarre, Muller and Raina, 2004).

    The signs are placed so that -0 stays -0.
    """
    estimate = x * reciprocal
    return tl.fma(tl.fma(estimate, divisor, x * -1.0), reciprocal * -1.0, estimate)


@triton.jit
def divide_by_shared(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """x / divisor, correctly rounded, in three instructions an element. Inf gives NaN."""
    if INTERPRETED:  # its fma rounds twice
        quotient = tl.div_rn(infinity_to_nan(x), divisor)
    else:
        quotient = _corrected_quotient(x, divisor, tl.div_rn(1.0, divisor))
    return quotient


@triton.jit
def encode_e4m3(x: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Float32 to bytes: nearest even, saturating at 448 (fn) or 224 (fnuz). NaN stays NaN."""
    if FNUZ:
        x = x * 2.0  # the fnuz byte of x is the fn byte of 2x
    if SM >= 89:
        codes = tl.inline_asm_elementwise(
            """{
            .reg .b16 low, high;
            cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
            cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
            mov.b32 $0, {low, high};
            }""",
            "=r,r,r,r,r",
            [x],
            tl.uint8,
            is_pure=True,
            pack=4,
        )
    else:
        magnitude = tl.minimum(tl.abs(x), E4M3_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Round away 20 of 23 mantissa bits, and move the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # The last place of 2^14 is 2^-9, the subnormal step, so the adder does the rounding.
        subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(x != x, FN_NAN, tl.where(magnitude < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)
    if FNUZ:
        codes = _fn_to_fnuz(codes, SM)
    return codes


@triton.jit
def fp8_scale(amax: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    return tl.div_rn(tl.maximum(amax, _AMAX_FLOOR), E4M3_MAX / 2 if FNUZ else E4M3_MAX)


@triton.jit
def encode_with_scale(x: tl.tensor, scale: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """The codes of x under a scale that was given."""
    return encode_e4m3(infinity_to_nan(widen(x)) * tl.div_rn(1.0, scale), FNUZ, SM)


@triton.jit
def quantize_by_amax(
    x: tl.tensor, amax: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes of float32 x, and their scale."""
    if SM:
        # A scale and its reciprocal are normal numbers, which spares `div_rn`'s branches.
        LIMIT: tl.constexpr = E4M3_MAX / 2 if FNUZ else E4M3_MAX
        scale = _corrected_quotient(tl.maximum(amax, _AMAX_FLOOR), LIMIT, 1 / LIMIT)
        guess = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [scale], tl.float32, is_pure=True, pack=1
        )
        scaled = _corrected_quotient(x, scale, tl.fma(tl.fma(scale, guess * -1.0, 1.0), guess, guess))
    else:
        scale = fp8_scale(amax, FNUZ)
        scaled = divide_by_shared(x, scale)
    return encode_e4m3(scaled, FNUZ, SM), scale


@triton.jit
def quantize_along(
    x: tl.tensor, AXIS: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes of x, and the scale that each line along AXIS shares, as `quantize` gives them.

    It is for use inside a GEMM, where a NaN or Inf spoils its whole line anyway.
    """
    x = widen(x)
    return quantize_by_amax(x, tl.max(tl.abs(x), AXIS, keep_dims=True), FNUZ, SM)


@triton.jit
def _fn_to_fnuz(codes: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """-0 (0x80) becomes 0, and NaN (0x7F) becomes 0x80."""
    if SM >= 89:
        # Four bytes at once. With m = byte & 0x7F, bit 7 of m + 0x7F says m > 0, and of m + 1 says NaN.
        result = tl.inline_asm_elementwise(
            """{
            .reg .b32 m, nonzero, nan;
            and.b32 m, $1, 0x7F7F7F7F;
            add.u32 nonzero, m, 0x7F7F7F7F;
            add.u32 nan, m, 0x01010101;
            or.b32 nonzero, nonzero, 0x7F7F7F7F;
            and.b32 m, $1, nonzero;
            and.b32 nan, nan, 0x80808080;
            shr.u32 nan, nan, 7;
            add.u32 $0, m, nan;
            }""",
            "=r,r",
            [codes],
            tl.uint8,
            is_pure=True,
            pack=4,
        )
    else:
        result = tl.where(codes == FN_NAN, FNUZ_NAN, tl.where(codes == 0x80, 0, codes)).to(tl.uint8)
    return result


@triton.jit
def decode_e4m3(codes: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Bytes to float16, which holds every one exactly."""
    if SM >= 89 and not FNUZ:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # s eeee mmm -> s 0eeee mmm0000000: the same number but for the exponent's bias, subnormals too.
        wide = codes.to(tl.uint16)
        bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        if FNUZ:
            bits = tl.where(wide == FNUZ_NAN, 0x7E00, bits)
        else:
            bits = tl.where((wide & 0x7F) == FN_NAN, 0x7E00, bits)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * (2.0**7 if FNUZ else 2.0**8)
    return values


@triton.jit
def decode_e4m3_pairs(pairs: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high byte of each uint16, as float16."""
    if SM >= 89 and not FNUZ:
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 sorted; .reg .b16 lows, highs;
            prmt.b32 sorted, $2, $2, 0x3120;
            mov.b32 {lows, highs}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, lows;
            cvt.rn.f16x2.e4m3x2 $1, highs;
            }""",
            "=r,=r,r",
            [pairs],
            (tl.float16, tl.float16),
            is_pure=True,
            pack=2,
        )
    else:
        low = decode_e4m3(pairs & 0xFF, FNUZ, 0)
        high = decode_e4m3(pairs >> 8, FNUZ, 0)
    return low, high
