"""The `triton` backend: our own kernels, one source for both vendors.

Kernel modules import Triton, so they are imported when a plan is made and no sooner.
"""

from functools import partial

from lowprec.backends.triton.attention.tiles import LARGEST_HEAD_SIZE
from lowprec.backends.triton.gemm.tiles import SHALLOWEST_TILE, STEP_DEPTHS
from lowprec.backends.triton.support import (
    cannot_launch,
    gluon_is_proven,
    multiplies_fp4_natively,
    prefills_in_gluon,
    uses_fp4_unit,
)
from lowprec.envconfig.settings import Settings
from lowprec.formats import Format
from lowprec.interfaces import (
    AttentionPlan,
    AttentionProblem,
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    FusedPlan,
    KVWriter,
    MMPlan,
    MMProblem,
    PagedAttention,
    Problem,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    ScaledMM,
    SiluMulQuantizer,
    WriteKVPlan,
    WriteKVProblem,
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
    """What has not run for us is checked like a vendor's: Blackwell's FP4 instructions, and a newer Gluon."""
    if isinstance(problem, AttentionProblem):
        return prefills_in_gluon(problem) and not gluon_is_proven()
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
    searches = True

    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        from lowprec.backends.triton.quantize import fp8, nvfp4

        return (nvfp4 if problem.format is Format.NVFP4 else fp8).plan(problem)


class TritonSiluMulQuantizer(SiluMulQuantizer, TritonQuantizer):
    pass


class TritonDequantizer(Dequantizer):
    def why_not(self, problem: DequantizeProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: DequantizeProblem) -> DequantizePlan:
        from lowprec.backends.triton.gemm import planning

        return lambda q: planning.dequantize(q, problem.out_dtype, problem.target)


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
        from lowprec.backends.triton.gemm import planning

        return planning.plan(problem)


class TritonKVWriter(KVWriter):
    def why_not(self, problem: WriteKVProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: WriteKVProblem) -> WriteKVPlan:
        from lowprec.backends.triton.attention.write_kv import write_kv

        return partial(write_kv, problem)


class TritonAttention(PagedAttention):
    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target) + unmet(
            (problem.head_size <= LARGEST_HEAD_SIZE, f"the head size is over {LARGEST_HEAD_SIZE}"),
            (problem.cache_dtype.itemsize <= 2, "the keys and values are float32"),
        )

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        from lowprec.backends.triton.attention.planning import Attention

        return Attention(problem)


IMPLEMENTATIONS = (
    TritonQuantizer(),
    TritonSiluMulQuantizer(),
    TritonDequantizer(),
    TritonMM(),
    TritonKVWriter(),
    TritonAttention(),
)
