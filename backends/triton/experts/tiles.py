"""How a grouped GEMM is cut into programs: as a batch of GEMMs, each of a usual group's rows."""

from typing import NamedTuple

from lowprec.backends.triton.gemm.feed_kinds import fed_operand
from lowprec.backends.triton.gemm.tiles import Tile, block_scaled_tile, choose_tile
from lowprec.backends.triton.support import uses_block_scaled_mma
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.interfaces import GroupedProblem, MMProblem, MoEProblem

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


def tiling_for(problem: GroupedProblem, is_gated: bool = False, emulates: bool = False) -> Tiling:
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
    tile = choose_tile(batched._replace(a=fed_operand(batched)))
    if is_gated:
        tile = tile._replace(block_n=max(tile.block_n, 2 * FRAGMENT_ROWS))
    return Tiling(tile, by_slots=problem.group_bucket == 1)


def tilings_for(problem: MoEProblem) -> tuple[Tiling, Tiling]:
    """The two GEMMs share a schedule, and so the rows of a tile."""
    both = (tiling_for(problem.gate_up, problem.activation.is_gated), tiling_for(problem.down))
    if both[0].is_block_scaled != both[1].is_block_scaled:
        is_gated = problem.activation.is_gated
        both = (tiling_for(problem.gate_up, is_gated, emulates=True), tiling_for(problem.down, emulates=True))
    rows = min(each.tile.block_m for each in both)
    first, second = (each._replace(tile=each.tile._replace(block_m=rows)) for each in both)
    return first, second
