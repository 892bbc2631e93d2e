"""The online softmax, in base 2, and how its probabilities keep their precision in float16.

A row has a `base`: its probabilities, their sum and its accumulator are all relative to 2^base. Were that the
row's running maximum, an attention sink would push every later probability out of float16's range. So the
base follows each step's own maximum, which the float32 accumulator can afford.

That leaves the keys in the sink's own step. They matter only if the result is next to nothing, as when the
sink's value is zero. A kernel asks `needs_wider_range` after its loop, and then runs it again in bfloat16.
"""

import triton
import triton.language as tl

from lowprec.backends.triton.attention.scheduler import Work

# Below every score, but finite, so that a row with no key yet subtracts no infinities.
NO_SCORE = tl.constexpr(-3e38)
LOG2_E = tl.constexpr(1.4426950408889634)
# A step's best key gets the probability 2^15, at the top of float16's range.
_TOP_EXPONENT = tl.constexpr(15.0)
# The base drops only while a row's sum stays below 2 to this power, which keeps the accumulator finite.
_MAX_SUM_EXPONENT = tl.constexpr(40.0)
# Underflow costs each of a step's 128 keys at most 2^-40 of the step's best probability, and a code is at
# most 448. So a result, in codes, is off by about 2^-24 at worst, which is 0.2% of this.
_MIN_TRUSTED_RESULT = tl.constexpr(2.0**-15)


@triton.jit
def _rough_log2(x: tl.tensor) -> tl.tensor:
    """Within 0.1, and -127 for 0."""
    return x.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127.0


@triton.jit
def capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(scores / cap). The chips' own tanh is off by 2^-11, which a cap of 50 would make 2%."""
    ratio = tl.abs(scores) * (1.0 / cap)
    decay = tl.exp2(ratio * (-2 * LOG2_E))
    far = tl.where(scores < 0, -cap, cap) * ((1.0 - decay) / (1.0 + decay))
    # Near 0 that difference cancels, and the series needs only three terms.
    square = ratio * ratio
    near = scores * (1.0 + square * (square * (2 / 15) - 1 / 3))
    return tl.where(ratio < 0.1, near, far)


@triton.jit
def softmax_step(
    scores: tl.tensor, factor: tl.tensor, base: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """These keys' probabilities, what rescales the accumulator, and the rows' new base and sum."""
    min_base = base + (_rough_log2(row_sum) - _MAX_SUM_EXPONENT)
    new_base = tl.maximum(tl.max(scores, 1) * factor - _TOP_EXPONENT, min_base)
    probs = tl.exp2(scores * factor[:, None] - new_base[:, None])
    rescale = tl.exp2(base - new_base)
    return probs, rescale, new_base, row_sum * rescale + tl.sum(probs, 1)


@triton.jit
def needs_wider_range(
    acc: tl.tensor, row_sum: tl.tensor, work: Work, rows: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Whether float16's range may have spoiled a row of the tile. Huge scores can overflow it by rounding."""
    size = tl.sum(tl.abs(acc), 1)
    is_trusted = (size >= row_sum * (_MIN_TRUSTED_RESULT * S.value_size)) & (size < float("inf"))
    is_padding = work.first_row + rows >= work.rows
    # As a column: on sm_100, Triton 3.6 crashes on a vector's reduction that stems from the accumulator.
    return tl.max(tl.where(is_trusted | is_padding, 0, 1)[:, None]) > 0


@triton.jit
def log_sum_of(base: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return tl.where(row_sum == 0, NO_SCORE, base + tl.log2(row_sum))


@triton.jit
def with_sink(log_sum: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The share of the probability that the keys keep beside one more logit, and the new log-sum."""
    lead = sink - log_sum
    return 1.0 / (1.0 + tl.exp2(lead)), tl.maximum(log_sum, sink) + tl.log2(1.0 + tl.exp2(-tl.abs(lead)))


@triton.jit
def normalized(acc: tl.tensor, row_sum: tl.tensor, v_scale: tl.tensor) -> tl.tensor:
    """A row that saw no key gives 0. The scale comes last, since over a large sum it could underflow."""
    return acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None] * v_scale
