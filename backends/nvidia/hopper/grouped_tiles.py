"""How the grouped GEMM is cut into tiles: by a model of its time, whose constants were fitted on an H200."""

import math
import statistics
from typing import NamedTuple

from lowprec.formats import Format, ceil_div
from lowprec.interfaces import GroupedProblem, in_last_bucket

CHANNELS_A_WARPGROUP = 64
_BLOCK_MS = (16, 32, 48, 64, 96, 128, 192)
# By the count of consumers, for whom the registers must last. FP8 has a second set of sums.
_MOST_ROWS = {2: 128, 3: 192, 4: 128}
_MOST_FP8_ROWS = {2: 192, 3: 96, 4: 48}
_MOST_SCALED_ROWS = 64

# The model's constants are in microseconds, for one step of the mainloop.
_PER_STEP = 0.13
_PER_WARPGROUP = 0.14
_PER_FP8_WARPGROUP = 0.09
# mma.sync, which takes 4-bit weights by up to eight tokens, needs more warps to hide its latency.
_MMA_TOKENS = 8
_PER_MMA_STEP = 0.3
_PER_TOKEN = 0.0019
# Sizes of groups that stand for all, in standard deviations. Real routing is less even, so they lean upwards.
_DEVIATIONS = (-1, 0, 1, 2, 3)


class Tile(NamedTuple):
    block_m: int  # the most tokens
    warpgroups: int  # consumers

    @property
    def block_n(self) -> int:
        return CHANNELS_A_WARPGROUP * self.warpgroups

    @property
    def width_step(self) -> int:
        """The kernel has a mainloop for each multiple of this many tokens."""
        return 8 if self.block_m <= 48 else 16 if self.block_m <= 96 else 32


def has_fp8_input(problem: GroupedProblem) -> bool:
    """Whether the FP8 tensor cores multiply. Any other quantized input is widened first."""
    return problem.a.family == "fp8" and (problem.w.family == "fp8" or problem.w.format is Format.MXFP4)


def scales_sums(problem: GroupedProblem, tile: Tile) -> bool:
    """Whether MXFP4's scales are applied after the FP8 WGMMAs, which pays for few tokens."""
    return has_fp8_input(problem) and problem.w.family == "mx" and tile.block_m <= _MOST_SCALED_ROWS


def candidates(problem: GroupedProblem) -> list[Tile]:
    most_rows = _MOST_FP8_ROWS if has_fp8_input(problem) else _MOST_ROWS
    return [Tile(rows, count) for count, most in most_rows.items() for rows in _BLOCK_MS if rows <= most]


def _microseconds_a_step(problem: GroupedProblem, tile: Tile) -> float:
    """Of the whole GEMM, under even routing. A group's size is then about Poisson."""
    mean = problem.row_bucket / problem.experts
    if in_last_bucket(problem.row_bucket):
        mean = max(mean, problem.group_bucket / 2)
    groups = problem.experts * -math.expm1(-mean)
    rows = mean * problem.experts / groups
    down = statistics.fmean(ceil_div(max(int(rows + z * mean**0.5), 1), tile.block_m) for z in _DEVIATIONS)
    width = min(rows / down + tile.width_step / 2, tile.block_m)
    waves = groups * down * ceil_div(problem.n, tile.block_n) / problem.target.num_sms
    per_warpgroup = _PER_FP8_WARPGROUP if has_fp8_input(problem) else _PER_WARPGROUP
    by_mma = not has_fp8_input(problem) and problem.w.family != "fp8" and rows <= _MMA_TOKENS
    per_step = _PER_MMA_STEP if by_mma else _PER_STEP
    return math.ceil(waves) * (per_step + tile.warpgroups * (per_warpgroup + _PER_TOKEN * width))


def ranked_tiles(problem: GroupedProblem) -> list[Tile]:
    """Fastest first. Of two equal ones, the shorter has more stages."""
    return sorted(candidates(problem), key=lambda tile: (_microseconds_a_step(problem, tile), tile.block_m))


def choose_tile(problem: GroupedProblem) -> Tile:
    return problem.tiling if isinstance(problem.tiling, Tile) else ranked_tiles(problem)[0]
