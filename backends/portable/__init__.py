"""The `triton` backend: our own kernels, one source for both vendors.

Kernel modules import Triton, so they are imported when a plan is made and no sooner.
"""

from lowprec.backends.portable.support import cannot_launch, multiplies_fp4_natively, uses_fp4_unit
from lowprec.backends.portable.tiles import SHALLOWEST_TILE, STEP_DEPTHS
from lowprec.envconfig.settings import Settings
from lowprec.formats import Format
from lowprec.interfaces import (
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    FusedPlan,
    MMPlan,
    MMProblem,
    Problem,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    ScaledMM,
    SiluMulQuantizer,
    unmet,
)


def drawbacks(problem: Problem, settings: Settings) -> list[str]:
    target = problem.target
    wastes_unit = isinstance(problem, MMProblem) and problem.is_w4a4 and target.has_fp4_unit
    return unmet(
        (target.vendor, "Triton's interpreter is for tests"),
        (
            not wastes_unit or multiplies_fp4_natively(target),
            f"this Triton only emulates FP4 on {target.arch}",
        ),
    )


def needs_check(problem: Problem) -> bool:
    """Our use of Blackwell's FP4 instructions has not run on the chip, so it is checked like a vendor's."""
    converts = isinstance(problem, QuantizeProblem) and problem.format is Format.NVFP4
    multiplies = isinstance(problem, MMProblem) and problem.is_w4a4
    return problem.target.has_fp4_unit and (converts or multiplies)


def fuses(problem: MMProblem) -> bool:
    """Emulated NVFP4 needs no codes, and a batched FP8 product quantizes each group as it comes to it."""
    a, w, quantize = problem.a, problem.w, problem.quantize
    if quantize is None or cannot_launch(problem.target):
        return False
    if a.format is Format.NVFP4:
        return not uses_fp4_unit(problem)
    return (
        problem.batched
        and quantize.format is Format.FP8_GROUP
        and not quantize.static
        and w.format is not Format.NVFP4
        and a.group_size in STEP_DEPTHS
        and (w.group_size or 0) % (a.group_size or 1) == 0
    )


class TritonQuantizer(Quantizer):
    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        from lowprec.backends.portable import quantize_fp8, quantize_nvfp4

        return (quantize_nvfp4 if problem.format is Format.NVFP4 else quantize_fp8).plan(problem)


class TritonSiluMulQuantizer(SiluMulQuantizer, TritonQuantizer):
    pass


class TritonDequantizer(Dequantizer):
    def why_not(self, problem: DequantizeProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: DequantizeProblem) -> DequantizePlan:
        from lowprec.backends.portable import products

        return lambda q: products.dequantize(q, problem.out_dtype, problem.target)


class TritonMM(ScaledMM):
    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        group = problem.w.group_size if problem.format is not Format.NVFP4 else None
        return cannot_launch(problem.target) + unmet(
            # A step along K must lie inside one group.
            (
                not group or group % SHALLOWEST_TILE == 0,
                f"w's group size is not a multiple of {SHALLOWEST_TILE}",
            ),
        )

    def plan(self, problem: MMProblem) -> MMPlan | FusedPlan:
        from lowprec.backends.portable import products

        return products.plan(problem)


IMPLEMENTATIONS = (TritonQuantizer(), TritonSiluMulQuantizer(), TritonDequantizer(), TritonMM())
