"""How a product is cut into programs. Chosen by rule from the problem, never by timing."""

import math
from typing import NamedTuple

from lowprec.formats import Format
from lowprec.interfaces import MMProblem

SHALLOWEST_TILE = 32


class Tile(NamedTuple):
    tokens: int  # rows of a
    channels: int  # rows of w
    depth: int  # columns of one slice in one step
    slices: int  # parts of K that the warps of one program sum side by side
    splits: int  # parts of K that go to different programs
    warps: int
    stages: int
    fp8_unit: bool = False


def choose_tile(problem: MMProblem) -> Tile:
    depth = 128
    if problem.format is not Format.NVFP4:
        depth = math.gcd(depth, problem.a.group_size or 0, problem.w.group_size or 0)
    if problem.row_bucket <= 16:
        return Tile(problem.row_bucket, 32, depth, 4, 1, 4, 3)
    unit = problem.a.dtype == problem.w.dtype == problem.target.fp8_unit
    return Tile(64, 64, depth, 1, 2, 4, 2, unit)
