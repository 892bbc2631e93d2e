"""What a GEMM kernel reads in place of `a`. Tiles are chosen by it, also where Triton is missing."""

from enum import Enum, auto

import torch

from lowprec.backends.triton.gemm.tiles import SMALLEST_BLOCK_K
from lowprec.interfaces import MMProblem, Operand


class Feed(Enum):
    FLOATS = auto()
    CODES = auto()  # FP8, as it is
    # These three widen a quantized input in a launch of their own. None rounds.
    UNPACKED = auto()
    WIDENED_CODES = auto()
    DEQUANTIZED = auto()
    # These four take over the quantize.
    ROUNDED_TO_FP8 = auto()
    ROUNDED_TO_NVFP4 = auto()
    QUANTIZED_BEFORE = auto()
    QUANTIZED_INSIDE = auto()


WIDENED_TO = {
    Feed.UNPACKED: torch.bfloat16,
    Feed.WIDENED_CODES: torch.bfloat16,
    Feed.DEQUANTIZED: torch.float32,
    Feed.ROUNDED_TO_FP8: torch.bfloat16,
    Feed.ROUNDED_TO_NVFP4: torch.bfloat16,
}


def feed_for(problem: MMProblem, reads_codes: bool = False) -> Feed:
    """A kernel that `reads_codes` takes FP8 beside any weight, and the others only beside FP8."""
    a = problem.a
    if a.format is None:
        return Feed.FLOATS
    if a.family == "mx":
        return Feed.UNPACKED
    if a.family == "nvfp4":
        return Feed.UNPACKED if problem.quantize is None else Feed.ROUNDED_TO_NVFP4
    reads_codes = reads_codes or problem.w.family == "fp8"
    if problem.quantize is not None:
        if problem.batched:
            return Feed.QUANTIZED_INSIDE
        return Feed.QUANTIZED_BEFORE if reads_codes else Feed.ROUNDED_TO_FP8
    if reads_codes and (a.group_size or 0) % SMALLEST_BLOCK_K == 0:
        return Feed.CODES
    return Feed.WIDENED_CODES if a.group_size is None else Feed.DEQUANTIZED


def fed_operand(problem: MMProblem) -> Operand:
    feed = feed_for(problem)
    return Operand(None, WIDENED_TO[feed]) if feed in WIDENED_TO else problem.a
