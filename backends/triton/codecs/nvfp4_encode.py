"""Rounding blocks of 16 to E2M1, for use inside kernels. A block comes as two halves of shape [blocks, 8].

On an H200 this arithmetic, and not memory, limits the quantizer. So where PTX allows, 16-bit values are
handled two to a register.
"""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import decode_e4m3, encode_e4m3, widen
from lowprec.formats import E2M1_MAX

_E2M1_MAX = tl.constexpr(E2M1_MAX)
_ONE_SIXTH = tl.constexpr(1 / E2M1_MAX)
# The bits of 2^23, 0x4B000000, ride along with each code; the first two leave theirs in the word.
_CANCEL_ROUND = tl.constexpr(0x05000000)


def _amax_assembly(kind: str) -> str:
    largest = f"max.NaN.xorsign.abs.{kind}"
    steps = "".join(f"{largest}x2 m, m, ${word};" for word in range(2, 9))
    return (
        f"{{ .reg .b32 m; .reg .b16 a, b; mov.b32 m, $1; {steps} mov.b32 {{a, b}}, m; {largest} $0, a, b; }}"
    )


# The signs are the top bits of the odd bytes: gather those of the even values, and of the odd ones.
_ADD_SIGNS = """
    prmt.b32 front, $1, $2, 0x7351;
    prmt.b32 back, $3, $4, 0x7351;
    prmt.b32 even, front, back, 0x5410;
    prmt.b32 odd, front, back, 0x7632;
    shr.u32 even, even, 4;
    lop3.b32 word, even, 0x08080808, word, 0xEA;
    lop3.b32 $0, odd, 0x80808080, word, 0xEA;"""


def _pack_assembly(widen_pair: str) -> str:
    """`_round_and_pack` from four words and a multiplier. The compiler's own version is longer."""
    code = """
        abs.f32 m, VALUE;
        mul.rn.f32 m, m, $5;
        fma.rn.f32 steep, m, 0f40000000, 0f4B000000;
        add.rn.f32 middle, m, 0f4B000002;
        fma.rn.f32 flat, m, 0f3F000000, 0f4B000004;
        min.f32 flat, flat, 0f4B000007;
        min.s32 steep, steep, middle;
        min.s32 steep, steep, flat;
        mad.lo.s32 word, word, 16, steep;"""
    pairs = (
        widen_pair.replace("PAIR", f"${pair}") + code.replace("VALUE", "odd") + code.replace("VALUE", "even")
        for pair in (4, 3, 2, 1)
    )
    return f"""{{
        .reg .b32 even, odd, m, steep, middle, flat, word, front, back; .reg .b16 a, b;
        mov.b32 word, 0;
        {"".join(pairs)}
        add.u32 word, word, {_CANCEL_ROUND.value};
        {_ADD_SIGNS}
    }}"""


def _pack_by_pairs_assembly() -> str:
    """The same in bfloat16, for a multiplier that is a power of two. There 2^7, 0x4300, does the rounding."""
    code = """
        and.b32 m, $PAIR, 0x7FFF7FFF;
        mul.rn.bf16x2 m, m, multiplier;
        fma.rn.bf16x2 steep, m, two, round;
        add.rn.bf16x2 middle, m, round_2;
        fma.rn.bf16x2 flat, m, half, round_4;
        min.bf16x2 flat, flat, round_7;
        min.u16x2 steep, steep, middle;
        min.u16x2 codesPAIR, steep, flat;"""
    return f"""{{
        .reg .b32 multiplier, two, half, round, round_2, round_4, round_7, m, steep, middle, flat;
        .reg .b32 codes<5>, even, odd, word, front, back;
        prmt.b32 multiplier, $5, $5, 0x3232;
        mov.b32 two, 0x40004000;
        mov.b32 half, 0x3F003F00;
        mov.b32 round, 0x43004300;
        mov.b32 round_2, 0x43024302;
        mov.b32 round_4, 0x43044304;
        mov.b32 round_7, 0x43074307;
        {"".join(code.replace("PAIR", pair) for pair in "1234")}
        prmt.b32 front, codes1, codes2, 0x6240;
        prmt.b32 back, codes3, codes4, 0x6240;
        prmt.b32 even, front, back, 0x5410;
        prmt.b32 odd, front, back, 0x7632;
        mad.lo.s32 word, odd, 16, even;
        {_ADD_SIGNS}
    }}"""


_AMAX_BF16 = tl.constexpr(_amax_assembly("bf16"))
_AMAX_FP16 = tl.constexpr(_amax_assembly("f16"))
_PACK_BF16 = tl.constexpr(_pack_assembly("shl.b32 even, PAIR, 16; and.b32 odd, PAIR, 0xFFFF0000;"))
_PACK_BY_PAIRS = tl.constexpr(_pack_by_pairs_assembly())
_PACK_FP16 = tl.constexpr(_pack_assembly("mov.b32 {a, b}, PAIR; cvt.f32.f16 even, a; cvt.f32.f16 odd, b;"))


@triton.jit
def _registers(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's eight 16-bit values as the four words that they were loaded in."""
    even, odd = x.to(tl.uint16, bitcast=True).reshape(x.shape[0], 4, 2).split()
    words = tl.inline_asm_elementwise(
        "mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], tl.uint32, is_pure=True, pack=1
    )
    even, odd = words.reshape(x.shape[0], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each 16 values of `x`, as two of [blocks, 8]."""
    return x.reshape(x.numel // 16, 2, 8).permute(0, 2, 1).split()


@triton.jit
def side_by_side(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two of [blocks, width], as [blocks, 2 * width]."""
    return tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 2 * low.shape[1])


@triton.jit
def block_amax(low: tl.tensor, high: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """The largest magnitude of each block in float32; NaN or Inf if the block has one."""
    if SM >= 89 and low.dtype != tl.float32:
        a, b, c, d = _registers(low)
        e, f, g, h = _registers(high)
        ASSEMBLY: tl.constexpr = _AMAX_BF16 if low.dtype == tl.bfloat16 else _AMAX_FP16
        signed = tl.inline_asm_elementwise(
            ASSEMBLY, "=h,r,r,r,r,r,r,r,r", [a, b, c, d, e, f, g, h], low.dtype, is_pure=True, pack=1
        )
        amax = tl.abs(widen(signed))
    else:
        # As integers, magnitudes keep their order, and NaN lies above Inf.
        low_bits = widen(low).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        high_bits = widen(high).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        amax = tl.max(tl.maximum(low_bits, high_bits), 1).to(tl.float32, bitcast=True)
    return amax


@triton.jit
def _round_and_pack(x: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    """As a function of the magnitude m, the code is the least of three lines, rounded.

    They are 2m up to 2, m + 2 up to 4, then m/2 + 4. Adding 2^23 rounds each to the nearest even integer,
    in the low bits.
    """
    ROUND: tl.constexpr = 2.0**23
    m = tl.abs(x) * multiplier
    steep = tl.fma(m, 2.0, ROUND).to(tl.int32, bitcast=True)
    middle = (m + (ROUND + 2)).to(tl.int32, bitcast=True)
    flat = tl.minimum(tl.fma(m, 0.5, ROUND + 4), ROUND + 7).to(tl.int32, bitcast=True)
    codes = tl.minimum(tl.minimum(steep, middle), flat) | ((x.to(tl.int32, bitcast=True) >> 28) & 8)
    return tl.sum(codes << (4 * tl.arange(0, 8))[None, :], 1).to(tl.uint32, bitcast=True) + _CANCEL_ROUND


@triton.jit
def _encode_words(
    x: tl.tensor,
    multiplier: tl.tensor,
    HAS_FP4_CVT: tl.constexpr,
    SM: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    """Round each row times its multiplier and pack it into 32 bits."""
    if HAS_FP4_CVT:
        even, odd = (widen(x) * multiplier[:, None]).reshape(x.shape[0], 4, 2).split()
        pairs = tl.inline_asm_elementwise(
            "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $2, $1; cvt.u32.u8 $0, pair; }",
            "=r,r,r",
            [even, odd],
            tl.uint32,
            is_pure=True,
            pack=1,
        )
        words = tl.sum(pairs << (8 * tl.arange(0, 4))[None, :], 1)
    elif SM >= 80 and x.dtype != tl.float32:
        a, b, c, d = _registers(x)
        FOR_BF16: tl.constexpr = _PACK_BY_PAIRS if POWER_OF_TWO and SM >= 90 else _PACK_BF16
        ASSEMBLY: tl.constexpr = FOR_BF16 if x.dtype == tl.bfloat16 else _PACK_FP16
        words = tl.inline_asm_elementwise(
            ASSEMBLY, "=r,r,r,r,r,r", [a, b, c, d, multiplier], tl.uint32, is_pure=True, pack=1
        )
    else:
        words = _round_and_pack(widen(x), multiplier[:, None])
    return words


@triton.jit
def encode_blocks(
    low: tl.tensor,
    high: tl.tensor,
    multiplier: tl.tensor,
    HAS_FP4_CVT: tl.constexpr,
    SM: tl.constexpr,
    POWER_OF_TWO: tl.constexpr = False,
) -> tl.tensor:
    """Each block's codes in 64 bits."""
    packed = _encode_words(high, multiplier, HAS_FP4_CVT, SM, POWER_OF_TWO).to(tl.uint64) << 32
    return packed | _encode_words(low, multiplier, HAS_FP4_CVT, SM, POWER_OF_TWO).to(tl.uint64)


@triton.jit
def multiplier_of(scale: tl.tensor, g: tl.tensor) -> tl.tensor:
    # Dividing by zero would send the whole warp down the slow path.
    multiplier = tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale * tl.div_rn(1.0, g)))
    return tl.where(scale == 0, 0.0, multiplier)


@triton.jit
def block_scale(amax: tl.tensor, g: tl.tensor, SM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each block's scale as a byte and as a number, and what takes its values to E2M1's range."""
    codes = encode_e4m3(g * (amax * _ONE_SIXTH), False, SM)
    rounded = decode_e4m3(codes, False, SM).to(tl.float32)
    return codes, rounded, multiplier_of(rounded, g)


@triton.jit
def round_to_e2m1(x: tl.tensor) -> tl.tensor:
    """The nearest E2M1 value, as a float32. Their step is half of max(2^floor(log2 |x|), 1)."""
    x = tl.clamp(x, -_E2M1_MAX, _E2M1_MAX)
    binade = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 1.0)
    # The last place of this, give or take x, is that step. So the adder does the rounding.
    large = binade * (1.5 * 2.0**22)
    return (x + large) - large
