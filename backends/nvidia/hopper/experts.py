"""Which experts `hopper` takes."""

from lowprec.backends.nvidia.hopper.base import (
    CompiledHere,
    input_limits,
    missing_tools,
    needs_triton_to,
    wrong_chip,
)
from lowprec.backends.nvidia.hopper.grouped_tiles import (
    Tile,
    candidates,
    choose_tile,
    has_fp8_input,
    ranked_tiles,
)
from lowprec.backends.nvidia.hopper.tiles import BLOCK_K, TMA_ALIGNMENT
from lowprec.backends.triton.experts.tiles import MOST_EXPERTS
from lowprec.envconfig.settings import Settings
from lowprec.formats import FN, family
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.interfaces import GroupedMM, GroupedPlan, GroupedProblem, MoE, MoEPlan, MoEProblem, unmet
from lowprec.interfaces.tuning import Tunable

_FORMATS = family("nvfp4", "fp8", "mx")
_MOST_SLOTS_SLICED = 8
_LIKELY_TILES = 3


def _weight_limits(problem: GroupedProblem) -> list[str]:
    w = problem.w
    if w.family != "fp8":
        layout = unmet((w.layout == PREPARED, "the stack is not a 4-bit one, prepared for Hopper"))
        return layout + input_limits(problem.a, w)
    return unmet(
        (w.dtype == FN, f"its FP8 codes must be {FN}"),
        (w.layout == LINEAR, "the stack was prepared for AITER; prepare it again"),
        (
            w.group_size is None or (w.group_size == BLOCK_K and has_fp8_input(problem)),
            f"w's scales span whole rows or, beside an FP8 input, {BLOCK_K} columns",
        ),
        # Rows are copied in 16 bytes, and gate and up are each stored in eights.
        (problem.n % 16 == 0 and problem.k % TMA_ALIGNMENT == 0, "N and K must be multiples of 16"),
    )


def _limits(problem: GroupedProblem) -> list[str]:
    a = problem.a
    return _weight_limits(problem) + unmet(
        (a.dtype.itemsize <= 2, "a is float32"),
        (not has_fp8_input(problem) or a.dtype == FN, f"a's FP8 codes must be {FN}"),
        (a.family != "fp8" or a.group_size in (None, BLOCK_K), f"a's groups are not of {BLOCK_K}"),
        (problem.out_dtype.itemsize == 2, "its output is 16-bit"),
        (problem.experts <= MOST_EXPERTS, f"there are over {MOST_EXPERTS} experts"),
    )


def _why_not(gemms: tuple[GroupedProblem, ...], settings: Settings) -> list[str]:
    if reasons := wrong_chip(gemms[0].target):
        return reasons
    limits = dict.fromkeys(reason for gemm in gemms for reason in _limits(gemm))
    return [*missing_tools(gemms[0].target), *limits, *needs_triton_to("schedule its rows", settings)]


class HopperGroupedMM(CompiledHere, Tunable, GroupedMM):
    formats = _FORMATS

    def why_not(self, problem: GroupedProblem, settings: Settings) -> list[str]:
        return _why_not((problem,), settings)

    def with_same_kernel(self, small: GroupedProblem, problem: GroupedProblem) -> GroupedProblem:
        return small._replace(tiling=choose_tile(problem))

    def plan(self, problem: GroupedProblem) -> GroupedPlan:
        from lowprec.backends.nvidia.hopper.grouped import HopperGroupedKernel

        return HopperGroupedKernel(problem)

    def tiles(self, problem: GroupedProblem) -> list[Tile]:
        return candidates(problem)

    def likely_tiles(self, problem: GroupedProblem) -> list[Tile]:
        return ranked_tiles(problem)[:_LIKELY_TILES]

    def plan_with(self, problem: GroupedProblem, tile: Tile) -> GroupedPlan:
        return self.plan(problem._replace(tiling=tile))


def _tiled(problem: MoEProblem, first: Tile, second: Tile) -> MoEProblem:
    return problem._replace(
        gate_up=problem.gate_up._replace(tiling=first), down=problem.down._replace(tiling=second)
    )


class HopperMoE(CompiledHere, Tunable, MoE):
    formats = _FORMATS

    def why_not(self, problem: MoEProblem, settings: Settings) -> list[str]:
        return _why_not((problem.gate_up, problem.down), settings)

    def drawbacks(self, problem: MoEProblem, settings: Settings) -> list[str]:
        gemm = problem.gate_up
        has_rows_enough = gemm.group_bucket > 1 and gemm.row_bucket > _MOST_SLOTS_SLICED
        return unmet((has_rows_enough, "triton is faster at so few tokens"))

    def with_same_kernel(self, small: MoEProblem, problem: MoEProblem) -> MoEProblem:
        return _tiled(small, choose_tile(problem.gate_up), choose_tile(problem.down))

    def plan(self, problem: MoEProblem) -> MoEPlan:
        from lowprec.backends.nvidia.hopper.grouped import HopperGroupedKernel
        from lowprec.backends.triton.experts.layer import FusedMoE

        return FusedMoE(problem, HopperGroupedKernel(problem.gate_up), HopperGroupedKernel(problem.down))

    def tiles(self, problem: MoEProblem) -> list[Tile]:
        return [tile for tile in candidates(problem.gate_up) if tile in candidates(problem.down)]

    def likely_tiles(self, problem: MoEProblem) -> list[Tile]:
        usual = {
            tile for gemm in (problem.gate_up, problem.down) for tile in ranked_tiles(gemm)[:_LIKELY_TILES]
        }
        return [tile for tile in self.tiles(problem) if tile in usual]

    def plan_with(self, problem: MoEProblem, tile: Tile) -> MoEPlan:
        return self.plan(_tiled(problem, tile, tile))
