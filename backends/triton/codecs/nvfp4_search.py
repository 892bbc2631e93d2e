"""Choosing a block's scale for the least squared error, for use inside kernels."""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import FN_NAN, decode_e4m3, widen
from lowprec.backends.triton.codecs.nvfp4_encode import multiplier_of, round_to_e2m1
from lowprec.formats import NVFP4_SEARCH_STEPS

_STEPS = tl.constexpr(NVFP4_SEARCH_STEPS)
_COUNT = tl.constexpr(len(NVFP4_SEARCH_STEPS))


@triton.jit
def _squares(x: tl.tensor, scale: tl.tensor, multiplier: tl.tensor, g: tl.tensor) -> tl.tensor:
    error = round_to_e2m1(x * multiplier[:, None]) * scale[:, None] - x * g
    return error * error


@triton.jit
def neighbours_added(x: tl.tensor) -> tl.tensor:
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even + odd


@triton.jit
def best_scale(
    low: tl.tensor, high: tl.tensor, nearest: tl.tensor, g: tl.tensor, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its byte and its multiplier. Errors are added in the reference's order, so that ties fall alike."""
    low = widen(low)
    high = widen(high)
    best = nearest
    for index in tl.static_range(_COUNT):
        codes = tl.minimum(tl.maximum(nearest.to(tl.int32) + _STEPS[index], 0), FN_NAN - 1).to(tl.uint8)
        scale = decode_e4m3(codes, False, SM).to(tl.float32)
        multiplier = multiplier_of(scale, g)
        squares = _squares(low, scale, multiplier, g) + _squares(high, scale, multiplier, g)
        error = neighbours_added(neighbours_added(neighbours_added(squares))).reshape(nearest.shape)
        if index == 0:
            least = error
        else:
            best = tl.where(error < least, codes, best)
            least = tl.where(error < least, error, least)
    return best, multiplier_of(decode_e4m3(best, False, SM).to(tl.float32), g)
