"""The `triton` backend: our own kernels, one source for both vendors.

Kernel modules import Triton, so they are imported when a plan is made and no sooner.
"""

import importlib
import os

from lowprec.backends.portable.tiles import SHALLOWEST_TILE
from lowprec.envconfig.settings import Settings
from lowprec.formats import Format
from lowprec.interfaces import (
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    MMPlan,
    MMProblem,
    Problem,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    ScaledMM,
    unmet,
)

_OLDEST_SM = 80
_OLDEST_TRITON = (3, 6)


def _cannot_launch(problem: Problem) -> list[str]:
    target = problem.target
    if target.vendor is None and not (target.arch == "cpu" and _interpreting()):
        return [f"Triton needs an NVIDIA or AMD GPU, not {target.arch}"]
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        return [f"Triton cannot be imported ({error})"]
    return unmet(
        (
            tuple(int(part) for part in version.split(".")[:2]) >= _OLDEST_TRITON,
            f"Triton {version} is too old",
        ),
        (target.vendor != "nvidia" or target.sm >= _OLDEST_SM, f"{target.arch} is older than Ampere"),
    )


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def drawbacks(problem: Problem) -> list[str]:
    return unmet((problem.target.vendor, "Triton's interpreter is for tests"))


class TritonQuantizer(Quantizer):
    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        return _cannot_launch(problem)

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        from lowprec.backends.portable import quantize_fp8, quantize_nvfp4

        return (quantize_nvfp4 if problem.format is Format.NVFP4 else quantize_fp8).plan(problem)


class TritonDequantizer(Dequantizer):
    def why_not(self, problem: DequantizeProblem, settings: Settings) -> list[str]:
        return _cannot_launch(problem)

    def plan(self, problem: DequantizeProblem) -> DequantizePlan:
        from lowprec.backends.portable import products

        return lambda q: products.dequantize(q, problem.out_dtype, problem.target)


class TritonMM(ScaledMM):
    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        group = problem.w.group_size if problem.format is not Format.NVFP4 else None
        return _cannot_launch(problem) + unmet(
            (not problem.batched, "it has no batched product"),
            # A step along K must lie inside one group.
            (
                not group or group % SHALLOWEST_TILE == 0,
                f"w's group size is not a multiple of {SHALLOWEST_TILE}",
            ),
        )

    def plan(self, problem: MMProblem) -> MMPlan:
        from lowprec.backends.portable import products

        return products.plan(problem)
