"""The `reference` backend: plain torch, on any device. It defines the arithmetic."""

from functools import partial

from lowprec.backends.reference import attention, experts
from lowprec.backends.reference.dense import FORMATS, dequantize, norm_plan, quantize_plan, scaled_mm
from lowprec.envconfig.settings import Settings
from lowprec.interfaces import (
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    GeluMulQuantizer,
    GroupedMM,
    GroupedPlan,
    GroupedProblem,
    MMPlan,
    MMProblem,
    MoE,
    MoEPlan,
    MoEProblem,
    NormPlan,
    NormProblem,
    NormQuantizer,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    ScaledMM,
    SiluMulQuantizer,
)

__all__ = ["IMPLEMENTATIONS", "dequantize", "norm_plan", "quantize_plan", "scaled_mm"]


class ReferenceQuantizer(Quantizer):
    formats = FORMATS
    searches = True

    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        return quantize_plan(problem)


class ReferenceSiluMulQuantizer(SiluMulQuantizer, ReferenceQuantizer):
    pass


class ReferenceGeluMulQuantizer(GeluMulQuantizer, ReferenceQuantizer):
    pass


class ReferenceNormQuantizer(NormQuantizer):
    formats = FORMATS

    def why_not(self, problem: NormProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: NormProblem) -> NormPlan:
        return norm_plan(problem)


class ReferenceDequantizer(Dequantizer):
    formats = FORMATS

    def why_not(self, problem: DequantizeProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: DequantizeProblem) -> DequantizePlan:
        return partial(dequantize, dtype=problem.out_dtype)


class ReferenceMM(ScaledMM):
    formats = FORMATS

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: MMProblem) -> MMPlan:
        return partial(scaled_mm, dtype=problem.out_dtype)


class ReferenceGroupedMM(GroupedMM):
    formats = FORMATS
    transposes = True

    def why_not(self, problem: GroupedProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: GroupedProblem) -> GroupedPlan:
        return partial(experts.grouped_mm, problem)


class ReferenceMoE(MoE):
    formats = FORMATS

    def why_not(self, problem: MoEProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: MoEProblem) -> MoEPlan:
        return experts.ComposedMoE(problem)


IMPLEMENTATIONS = (
    ReferenceQuantizer(),
    ReferenceSiluMulQuantizer(),
    ReferenceGeluMulQuantizer(),
    ReferenceNormQuantizer(),
    ReferenceDequantizer(),
    ReferenceMM(),
    ReferenceGroupedMM(),
    ReferenceMoE(),
    attention.ReferenceKVWriter(),
    attention.ReferenceAttention(),
)
