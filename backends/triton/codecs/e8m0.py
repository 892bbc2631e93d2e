"""MX's scales, which are powers of two, for use inside kernels."""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import widen
from lowprec.formats import mx

E8M0_NAN = tl.constexpr(mx.E8M0_NAN)


@triton.jit
def decode_e8m0(scale: tl.tensor) -> tl.tensor:
    """A byte is a float32's exponent field, but 0 is 2^-127 and 255 is NaN. Both set the next bit."""
    byte = scale.to(tl.int32)
    bits = byte << 23 | tl.where((byte == 0) | (byte == E8M0_NAN), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode_e8m0_words(words: tl.tensor, SM: tl.constexpr, FOLDED: tl.constexpr = False) -> tl.tensor:
    """A matrix of uint32 as the scales of its bytes, in bfloat16. FOLDED ones are 2^126 times as large."""
    if SM >= 80:
        # Two at a time. The maximum makes 0 into 2^-127, and Inf * 0 + Inf makes 255 into NaN.
        a, b, c, d = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, least;
            mov.b32 least, 0x00400040;
            prmt.b32 low, $4, 0, 0x4140;
            prmt.b32 high, $4, 0, 0x4342;
            shl.b32 low, low, 7;
            shl.b32 high, high, 7;
            max.bf16x2 low, low, least;
            max.bf16x2 high, high, least;
            fma.rn.bf16x2 low, low, $5, low;
            fma.rn.bf16x2 high, high, $5, high;
            mov.b32 {$0, $1}, low;
            mov.b32 {$2, $3}, high;
            }""",
            "=h,=h,=h,=h,r,r",
            [words, tl.full(words.shape, 0x7E807E80 if FOLDED else 0, tl.uint32)],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
        scales = tl.join(tl.join(a, c), tl.join(b, d))
    else:
        fours = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
        scales = as_bfloat16(decode_e8m0(fours & 0xFF) * (2.0**126 if FOLDED else 1.0))
    return scales.reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def as_bfloat16(x: tl.tensor) -> tl.tensor:
    """For values that it holds exactly."""
    return (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def scale_e2m1_pair(
    pair: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The halves of `pair`, each a code's value * 2^-126 in bfloat16, as code * scale in bfloat16.

    That is exact for every scale. It takes two multiplies, since 2^126 * scale can overflow. A FOLDED
    `scale` is that product, and takes one.
    """
    if SM >= 80 and FOLDED:
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 scale, zero, both;
            mov.b32 scale, {$3, $3};
            mov.b32 zero, 0x80008000;
            fma.rn.bf16x2 both, $2, scale, zero;
            mov.b32 {$0, $1}, both;
            }""",
            "=h,=h,r,h",
            [pair, scale],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    elif SM >= 80:
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 factor, zero, both;
            mov.b32 zero, 0x80008000;
            mov.b32 factor, 0x7E807E80; // 2^126
            fma.rn.bf16x2 both, $2, factor, zero;
            mov.b32 factor, {$3, $3};
            fma.rn.bf16x2 both, both, factor, zero;
            mov.b32 {$0, $1}, both;
            }""",
            "=h,=h,r,h",
            [pair, scale],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        UNIT: tl.constexpr = 1.0 if FOLDED else 2.0**126
        low = as_bfloat16((pair << 16).to(tl.float32, bitcast=True) * UNIT * widen(scale))
        high = as_bfloat16((pair >> 16 << 16).to(tl.float32, bitcast=True) * UNIT * widen(scale))
    return low, high
