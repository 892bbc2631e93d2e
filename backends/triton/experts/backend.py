"""The `triton` backend's experts. Their kernels are imported when a plan is made."""

from lowprec.backends.triton.base import TritonKernel
from lowprec.backends.triton.experts.tiles import MOST_EXPERTS, Tiling, tiling_for, tilings_for
from lowprec.backends.triton.experts.tuning import TunableExperts
from lowprec.backends.triton.gemm.tiles import SMALLEST_BLOCK_K, Tile
from lowprec.backends.triton.support import cannot_launch
from lowprec.envconfig.settings import Settings
from lowprec.interfaces import GroupedMM, GroupedPlan, GroupedProblem, MoE, MoEPlan, MoEProblem, unmet


def _limits(problem: GroupedProblem) -> list[str]:
    group = problem.w.group_size if problem.w.spec.takes_group_size else None
    return unmet(
        # A step along K must lie inside one group.
        (
            not group or group % SMALLEST_BLOCK_K == 0,
            f"w's group size is not a multiple of {SMALLEST_BLOCK_K}",
        ),
        (problem.experts <= MOST_EXPERTS, f"there are over {MOST_EXPERTS} experts"),
    )


class _ExpertsKernel(TritonKernel, TunableExperts):
    def needs_known_answer(self, problem: GroupedProblem | MoEProblem) -> bool:
        """These kernels have run on few chips and compilers."""
        return problem.device.type != "cpu"


class TritonGroupedMM(_ExpertsKernel, GroupedMM):
    transposes = True

    def why_not(self, problem: GroupedProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target) + _limits(problem)

    def with_same_kernel(self, small: GroupedProblem, problem: GroupedProblem) -> GroupedProblem:
        return small._replace(tiling=tiling_for(problem))

    def plan(self, problem: GroupedProblem) -> GroupedPlan:
        from lowprec.backends.triton.experts.binding import PortableKernel

        kernel = PortableKernel(problem, tiling_for(problem))
        return kernel.gradient if problem.transposed else kernel

    def tilings(self, problem: GroupedProblem) -> list[tuple[GroupedProblem, Tiling]]:
        return [(problem, tiling_for(problem))]

    def plan_with(self, problem: GroupedProblem, tile: Tile) -> GroupedPlan:
        return self.plan(*self.tiled(problem, tile))


class TritonMoE(_ExpertsKernel, MoE):
    def why_not(self, problem: MoEProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target) + list(
            dict.fromkeys(_limits(problem.gate_up) + _limits(problem.down))
        )

    def with_same_kernel(self, small: MoEProblem, problem: MoEProblem) -> MoEProblem:
        first, second = tilings_for(problem)
        return small._replace(
            gate_up=small.gate_up._replace(tiling=first), down=small.down._replace(tiling=second)
        )

    def plan(self, problem: MoEProblem) -> MoEPlan:
        from lowprec.backends.triton.experts.binding import PortableKernel
        from lowprec.backends.triton.experts.layer import FusedMoE

        return FusedMoE(problem, *(PortableKernel(*each) for each in self.tilings(problem)))

    def tilings(self, problem: MoEProblem) -> list[tuple[GroupedProblem, Tiling]]:
        return list(zip((problem.gate_up, problem.down), tilings_for(problem), strict=True))

    def plan_with(self, problem: MoEProblem, tile: Tile) -> MoEPlan:
        gate_up, down = self.tiled(problem, tile)
        return self.plan(problem._replace(gate_up=gate_up, down=down))
