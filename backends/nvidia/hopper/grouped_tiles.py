"""How the grouped GEMM is cut into tiles."""

from typing import NamedTuple

from lowprec.formats import Format
from lowprec.interfaces import GroupedProblem

CHANNELS_A_WARPGROUP = 64
_BLOCK_MS = (16, 32, 64, 96, 128, 160, 192, 256)
# By the count of consumers, for whom the registers must last. FP8 has a second set of sums.
_MOST_ROWS = {2: 256, 3: 192, 4: 128}
_MOST_FP8_ROWS = {2: 160, 3: 96, 4: 32}


class Tile(NamedTuple):
    block_m: int  # the most tokens
    warpgroups: int  # consumers

    @property
    def block_n(self) -> int:
        return CHANNELS_A_WARPGROUP * self.warpgroups

    @property
    def width_step(self) -> int:
        """The kernel has a mainloop for each multiple of this many tokens."""
        return 16 if self.block_m <= 96 else 32


def has_fp8_input(problem: GroupedProblem) -> bool:
    """Whether the FP8 tensor cores multiply. Any other quantized input is widened first."""
    return problem.a.family == "fp8" and (problem.w.family == "fp8" or problem.w.format is Format.MXFP4)


def candidates(problem: GroupedProblem) -> list[Tile]:
    most_rows = _MOST_FP8_ROWS if has_fp8_input(problem) else _MOST_ROWS
    return [Tile(rows, count) for count, most in most_rows.items() for rows in _BLOCK_MS if rows <= most]


def choose_tile(problem: GroupedProblem) -> Tile:
    if isinstance(problem.tiling, Tile):
        return problem.tiling
    fitting = [tile for tile in candidates(problem) if tile.warpgroups == 3]
    return next((tile for tile in fitting if tile.block_m >= problem.group_bucket), fitting[-1])
