"""How a grouped GEMM is cut into programs: as a batch of GEMMs, each of a usual group's rows.

These rules follow the dense kernels', and have not been timed.
"""

from typing import NamedTuple

from lowprec.backends.triton.gemm.tiles import Tile, block_scaled_tile, choose_tile
from lowprec.backends.triton.support import uses_block_scaled_mma
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.interfaces import GroupedProblem, MMProblem, Operand

# The schedule gives each expert a program, which reads all the ids or offsets.
MOST_EXPERTS = 2**14
# Half of each group's last tile is padding, so only the largest groups get the largest tiles.
_MOST_ROWS = 128
_LARGE_GROUP = 2048
# A block-scaled tile has 128 rows.
_FEWEST_ROWS_BLOCK_SCALED = 32
_GRADIENT_SIDE = 64


class Tiling(NamedTuple):
    tile: Tile
    is_block_scaled: bool = False
    # Hardly an expert gets two slots, so each slot is a tile, and nothing is sorted.
    by_slots: bool = False


def as_batched(problem: GroupedProblem) -> MMProblem:
    group = problem.group_bucket
    return MMProblem(
        device=problem.device,
        target=problem.target,
        a=problem.a,
        w=problem.w,
        n=problem.n,
        k=problem.k,
        bias_dtype=problem.bias_dtype,
        out_dtype=problem.out_dtype,
        batched=True,
        per_row_global_scale=False,
        row_bucket=group if group >= _LARGE_GROUP else min(group, _MOST_ROWS),
        batch_bucket=min(problem.experts, problem.row_bucket),
    )


def choose_tiling(problem: GroupedProblem, fed: Operand, is_gated: bool, emulates: bool) -> Tiling:
    """`fed` is what the kernel would read in place of `a`, without block-scaled tensor cores."""
    if isinstance(problem.tiling, Tiling):
        return problem.tiling
    if problem.transposed:
        rows = min(max(problem.group_bucket, FRAGMENT_ROWS), _GRADIENT_SIDE)
        depth = _GRADIENT_SIDE * 2 // problem.a.dtype.itemsize
        return Tiling(Tile(rows, depth, _GRADIENT_SIDE, 1, 1, 4, 2))
    batched = as_batched(problem)
    fills_a_tile = problem.group_bucket >= _FEWEST_ROWS_BLOCK_SCALED
    if fills_a_tile and not emulates and uses_block_scaled_mma(batched._replace(batched=False)):
        return Tiling(block_scaled_tile(batched), is_block_scaled=True)
    tile = choose_tile(batched._replace(a=fed))
    if is_gated:
        tile = tile._replace(block_n=max(tile.block_n, 2 * FRAGMENT_ROWS))
    return Tiling(tile, by_slots=problem.group_bucket == 1)
