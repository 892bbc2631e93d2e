"""The tiles of our GEMMs that `lowprec tune` may try."""

import itertools
from collections.abc import Iterator

from lowprec.backends.triton.gemm import tiles
from lowprec.backends.triton.gemm.chip_tiles import EVERY_CHIPS_TILES
from lowprec.backends.triton.gemm.feed_kinds import fed_operand
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.support import uses_block_scaled_mma
from lowprec.formats import ceil_div
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem, in_last_bucket
from lowprec.interfaces.tuning import Tunable

_SIDES = (16, 32, 64, 128, 256)
_SPLITS = (1, 2, 4, 8, 16)
_MOST_ROWS_SLICED = 16
_MOST_SUMS_A_THREAD = 128
_MOST_PROGRAMS_PER_SM = 4
# The coarse FP8 sums of Ada and Hopper are moved to float32 at each step, so a deeper one would lose more.
_DEEPEST_COARSE_STEP = 128


def as_fed(problem: MMProblem) -> MMProblem:
    return problem._replace(a=fed_operand(problem))


def _depths(problem: MMProblem, usual: tuple[int, ...]) -> list[int]:
    deepest = tiles.deepest_step(problem)
    if problem.target.fp8_sums_are_coarse and tiles.uses_fp8_mma(problem):
        deepest = min(deepest, _DEEPEST_COARSE_STEP)
    return sorted({min(depth, deepest) for depth in usual})


def _whole(problem: MMProblem, least_side: int, depths: tuple[int, ...], fp8_mma: bool) -> Iterator[Tile]:
    is_amd = problem.target.vendor == "amd"
    sides = [side for side in _SIDES if side >= least_side]
    tokens = [side for side in sides if side <= max(problem.row_bucket, least_side)]
    # Hopper's and Blackwell's tensor cores take four warps together.
    warps = (2, 4, 8) if is_amd else (4, 8)
    stages = (1, 2, 3) if is_amd else (2, 3, 4, 5, 6)
    for sizes in itertools.product(tokens, sides, _depths(problem, depths), (1,), _SPLITS, warps, stages):
        yield Tile(*sizes, fp8_mma)


def _sliced(problem: MMProblem) -> Iterator[Tile]:
    if problem.target.vendor == "amd" or problem.row_bucket > _MOST_ROWS_SLICED:
        return
    choices = itertools.product((16, 32, 64), _depths(problem, (64, 128, 256)), (2, 4, 8), (2, 3, 4, 5))
    for channels, depth, slices, stages in choices:
        yield Tile(problem.row_bucket, channels, depth, slices, 1, slices, stages)


def _is_sensible(problem: MMProblem, tile: Tile) -> bool:
    target = problem.target
    span = tile.slices * tile.block_k
    if tile.split_k > 1:
        programs = ceil_div(problem.row_bucket, tile.block_m) * ceil_div(problem.n, tile.block_n)
        # That limit also keeps the index of the parts within 32 bits.
        is_crowded = programs * tile.split_k > _MOST_PROGRAMS_PER_SM * target.num_sms
        if is_crowded or in_last_bucket(problem.row_bucket) or span * tile.split_k > problem.k:
            return False
    a_bytes = problem.a.spec.packed_bytes_per_value if problem.a.format else problem.a.dtype.itemsize
    step_bytes = span * (tile.block_m * a_bytes + tile.block_n * problem.w.spec.packed_bytes_per_value)
    sums = tile.slices * tile.block_m * tile.block_n
    return (
        max(tile.stages - 1, 1) * step_bytes <= target.shared_memory
        and sums <= _MOST_SUMS_A_THREAD * tile.warps * target.warp_size
    )


def sensible_tiles(problem: MMProblem, is_block_scaled: bool) -> list[Tile]:
    """`problem.a` is what the kernel reads."""
    if is_block_scaled:
        every = _whole(problem, tiles.fewest_block_scaled_rows(problem.target), (128, 256, 512), False)
    else:
        whole = _whole(problem, _SIDES[0], (64, 128, 256), tiles.uses_fp8_mma(problem))
        every = itertools.chain(whole, _sliced(problem))
    return [tile for tile in every if _is_sensible(problem, tile)]


class TunableGemm(Tunable):
    def tiles(self, problem: MMProblem) -> list[Tile]:
        if problem.batched:
            return []
        is_block_scaled = uses_block_scaled_mma(problem)
        return sensible_tiles(problem if is_block_scaled else as_fed(problem), is_block_scaled)

    def likely_tiles(self, problem: MMProblem) -> list[Tile]:
        """This chip's own, and what each other chip's rules would choose."""
        if uses_block_scaled_mma(problem):
            chosen = [tiles.block_scaled_tile(problem)]
        else:
            fed = as_fed(problem)
            others = (tiles.tile_by_rules(fed, table) for table in (None, *EVERY_CHIPS_TILES))
            chosen = [tiles.choose_tile(fed), *others]
        allowed = set(self.tiles(problem))
        return [tile for tile in dict.fromkeys(chosen) if tile in allowed]

    def plan_with(self, problem: MMProblem, tile: Tile) -> MMPlan | FusedPlan:
        from lowprec.backends.triton.gemm import planning

        return planning.plan_with(problem, tile)
