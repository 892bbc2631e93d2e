"""The interfaces of quantizing and dequantizing."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from lowprec.formats import Format
from lowprec.interfaces.base import Implementation, Operand, unmet
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

QuantizePlan = Callable[[torch.Tensor, torch.Tensor | None], QuantizedTensor]
NormPlan = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None, float],
    tuple[QuantizedTensor, torch.Tensor | None],
]
DequantizePlan = Callable[[QuantizedTensor], torch.Tensor]


class QuantizeProblem(NamedTuple):
    device: torch.device
    target: Target
    dtype: torch.dtype
    result: Operand
    k: int
    static: bool  # the caller gives the scale
    gated: bool = False  # quantize activation(x[..., :k]) * x[..., k:]; a Quantizer is never asked that
    prefers_column_major: bool = False  # a hint: the GEMM that follows reads group scales that way
    searches: bool = False  # by method="search"; asked only of a Quantizer whose `searches` is true
    scale_rule: str | None = None  # an MX format's; None: `format.spec.scale_rule`
    activation: str = "silu"  # of the gate; or "gelu" or "gelu_tanh"

    @property
    def operation(self) -> str:
        if not self.gated:
            return Quantizer.operation
        return SiluMulQuantizer.operation if self.activation == "silu" else GeluMulQuantizer.operation

    @property
    def format(self) -> Format | None:
        return self.result.format


class NormProblem(NamedTuple):
    quantize: QuantizeProblem  # of the normalized rows
    weight_dtype: torch.dtype
    has_residual: bool

    @property
    def device(self) -> torch.device:
        return self.quantize.device

    @property
    def target(self) -> Target:
        return self.quantize.target

    @property
    def operation(self) -> str:
        return NormQuantizer.operation

    @property
    def format(self) -> Format | None:
        return self.quantize.format


class DequantizeProblem(NamedTuple):
    device: torch.device
    target: Target
    source: Operand
    out_dtype: torch.dtype

    @property
    def operation(self) -> str:
        return Dequantizer.operation

    @property
    def format(self) -> Format | None:
        return self.source.format


class Quantizer(Implementation[QuantizeProblem, QuantizePlan]):
    """Plans `run(x, scale) -> QuantizedTensor`. `scale` is the caller's (global, for NVFP4) or None."""

    operation = "quantize"
    searches: ClassVar[bool] = False

    def undeclared(self, problem: QuantizeProblem) -> list[str]:
        return super().undeclared(problem) or unmet(
            (self.searches or not problem.searches, "it does not implement method='search'")
        )


class SiluMulQuantizer(Implementation[QuantizeProblem, QuantizePlan]):
    """Plans the same for an x of width 2K, gate first."""

    operation = "silu_mul_quantize"


class GeluMulQuantizer(Implementation[QuantizeProblem, QuantizePlan]):
    operation = "gelu_mul_quantize"


class NormQuantizer(Implementation[NormProblem, NormPlan]):
    """Plans `run(x, weight, residual, scale, eps)`, which also returns x + residual if there is one."""

    operation = "rms_norm_quantize"


class Dequantizer(Implementation[DequantizeProblem, DequantizePlan]):
    """Plans `run(q) -> Tensor`."""

    operation = "dequantize"
