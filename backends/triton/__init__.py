"""The `triton` backend: our own kernels, one source for both vendors.

Kernel modules import Triton, so they are imported when a plan is made and no sooner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lowprec.backends.triton.attention.backend import TritonAttention, TritonKVWriter
from lowprec.backends.triton.base import TritonKernel
from lowprec.backends.triton.experts.backend import TritonGroupedMM, TritonMoE
from lowprec.backends.triton.gemm.tiles import BLOCK_KS, SMALLEST_BLOCK_K
from lowprec.backends.triton.gemm.tuning import TunableGemm
from lowprec.backends.triton.support import (
    cannot_launch,
    multiplies_fp4_natively,
    uses_block_scaled_mma,
)
from lowprec.envconfig.settings import Settings
from lowprec.formats import Format
from lowprec.formats.layouts import FRAGMENT_COLUMNS, FRAGMENT_ROWS, PREPARED, SWIZZLED
from lowprec.formats.nvfp4 import E2M1
from lowprec.interfaces import (
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    FusedPlan,
    GeluMulQuantizer,
    MMPlan,
    MMProblem,
    NormPlan,
    NormProblem,
    NormQuantizer,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    ScaledMM,
    SiluMulQuantizer,
    unmet,
)
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor, rearranged

_WIDEST_NORM = 2**15


class TritonQuantizer(TritonKernel, Quantizer):
    searches = True

    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def needs_known_answer(self, problem: QuantizeProblem) -> bool:
        """Blackwell's FP4 conversion has never run for us."""
        return problem.target.has_fp4_mma and problem.result.spec.element == E2M1

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        from lowprec.backends.triton.quantize.planning import quantizer_for

        return quantizer_for(problem)


class TritonSiluMulQuantizer(SiluMulQuantizer, TritonQuantizer):
    pass


class TritonGeluMulQuantizer(GeluMulQuantizer, TritonQuantizer):
    def needs_known_answer(self, problem: QuantizeProblem) -> bool:
        """It has run on few chips and compilers."""
        return problem.device.type != "cpu"


class TritonNormQuantizer(TritonKernel, NormQuantizer):
    def why_not(self, problem: NormProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target) + unmet(
            # A program holds a row in its registers.
            (problem.quantize.k <= _WIDEST_NORM, f"a row has over {_WIDEST_NORM} values")
        )

    def needs_known_answer(self, problem: NormProblem) -> bool:
        """It has run on few chips and compilers."""
        return problem.device.type != "cpu"

    def plan(self, problem: NormProblem) -> NormPlan:
        from lowprec.backends.triton.quantize.norm import FusedNorm

        return FusedNorm(problem)


class TritonDequantizer(TritonKernel, Dequantizer):
    def why_not(self, problem: DequantizeProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: DequantizeProblem) -> DequantizePlan:
        from lowprec.backends.triton.gemm import planning

        return partial(planning.dequantize, dtype=problem.out_dtype, target=problem.target)


def _is_prepared_batch_or_gate(problem: MMProblem) -> bool:
    return problem.w.layout == PREPARED and (problem.batched or problem.gate is not None)


class TritonMM(TritonKernel, TunableGemm, ScaledMM):
    applies_gate = True

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        group = problem.w.group_size if problem.w.spec.takes_group_size else None
        return cannot_launch(problem.target) + unmet(
            # A step along K must lie inside one group.
            (
                not group or group % SMALLEST_BLOCK_K == 0,
                f"w's group size is not a multiple of {SMALLEST_BLOCK_K}",
            ),
        )

    def drawbacks(self, problem: Any, settings: Settings) -> list[str]:
        target = problem.target
        emulates = problem.is_w4a4 and target.has_fp4_mma and not multiplies_fp4_natively(target)
        return super().drawbacks(problem, settings) + unmet(
            (not emulates, f"this Triton only emulates FP4 on {target.arch}")
        )

    def needs_known_answer(self, problem: MMProblem) -> bool:
        """Block-scaled tensor cores have never run for us, and a prepared batch or gate on few compilers."""
        if _is_prepared_batch_or_gate(problem):
            return True
        return (problem.target.has_fp4_mma and problem.is_w4a4) or uses_block_scaled_mma(problem)

    def with_same_kernel(self, small: MMProblem, problem: MMProblem) -> MMProblem:
        """A few rows take the sliced kernel."""
        if _is_prepared_batch_or_gate(problem):
            return small._replace(row_bucket=min(problem.row_bucket, small.row_bucket))
        return small

    def fuses_quantize(self, problem: MMProblem) -> bool:
        """An emulated GEMM needs no codes, and a batched FP8 GEMM quantizes each group as it comes to it."""
        quantize = problem.quantize
        if quantize is None or cannot_launch(problem.target):
            return False
        if problem.a.family == "nvfp4":
            return not uses_block_scaled_mma(problem)
        if not problem.batched:
            return quantize.format is Format.FP8_TOKEN and problem.w.family != "fp8"
        group = problem.a.group_size
        return (
            quantize.format is Format.FP8_GROUP
            and not quantize.static
            and problem.w.family == "fp8"
            and group in BLOCK_KS
            and (problem.w.group_size or 0) % (group or 1) == 0
        )

    def prepared_weight(
        self, w: QuantizedTensor, target: Target, would_win: Callable[[str], bool]
    ) -> QuantizedTensor | None:
        """Blackwell's tensor cores read tiled scales. Older NVIDIA chips decode FP4 in registers."""
        spec = w.format.spec
        if SWIZZLED not in spec.layouts or len(w.shape) not in (2, 3) or target.vendor != "nvidia":
            return None
        if target.has_fp4_mma:
            # A tile of scales would span two experts of a stack.
            return rearranged(w, SWIZZLED) if len(w.shape) == 2 else None
        # The experts' kernel reads a stack's gate and up in tiles of their own.
        rows = FRAGMENT_ROWS if len(w.shape) == 2 else 2 * FRAGMENT_ROWS
        in_whole_tiles = w.shape[-2] % rows == 0 and w.shape[-1] % FRAGMENT_COLUMNS == 0
        return rearranged(w, PREPARED) if in_whole_tiles and spec.element == E2M1 else None

    def plan(self, problem: MMProblem) -> MMPlan | FusedPlan:
        from lowprec.backends.triton.gemm import planning

        return planning.plan(problem)


IMPLEMENTATIONS = (
    TritonQuantizer(),
    TritonSiluMulQuantizer(),
    TritonGeluMulQuantizer(),
    TritonNormQuantizer(),
    TritonDequantizer(),
    TritonMM(),
    TritonGroupedMM(),
    TritonMoE(),
    TritonKVWriter(),
    TritonAttention(),
)
