"""What a backend implements, and the problems that it is asked about."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch

from lowprec.envconfig.settings import Settings
from lowprec.formats import Format
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_LARGEST_BUCKET = 4096


class Operand(NamedTuple):
    """One tensor of a problem, without its size or its values."""

    format: Format | None  # None: a float tensor
    dtype: torch.dtype  # as stored: uint8 for NVFP4, fn or fnuz for FP8
    layout: str | None = None
    group_size: int | None = None

    @classmethod
    def of(cls, value: torch.Tensor | QuantizedTensor) -> "Operand":
        if isinstance(value, QuantizedTensor):
            return cls(value.format, value.data.dtype, value.layout, value.group_size)
        return cls(None, value.dtype)


class QuantizeProblem(NamedTuple):
    device: torch.device
    target: Target
    dtype: torch.dtype
    result: Operand
    k: int
    static: bool  # the caller gives the scale
    gated: bool = False  # quantize silu(x[..., :k]) * x[..., k:]; a Quantizer is never asked that
    prefers_column_major: bool = False  # a hint: the product that follows reads group scales that way

    @property
    def operation(self) -> str:
        return SiluMulQuantizer.operation if self.gated else Quantizer.operation

    @property
    def format(self) -> Format | None:
        return self.result.format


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


class MMProblem(NamedTuple):
    device: torch.device
    target: Target
    a: Operand
    w: Operand
    n: int
    k: int
    bias_dtype: torch.dtype | None
    out_dtype: torch.dtype
    batched: bool
    per_row_global_scale: bool  # of either NVFP4 operand
    # The rest is for the built-in backends alone.
    row_bucket: int
    batch_bucket: int = 1
    weight_is_padded: bool = False  # FP8 rows that lie further apart than they are long
    quantize: QuantizeProblem | None = None  # the step that makes `a`, offered to a backend that fuses it

    @property
    def operation(self) -> str:
        return ScaledMM.operation

    @property
    def unfused(self) -> "MMProblem":
        return self._replace(quantize=None)

    @property
    def is_w4a4(self) -> bool:
        return self.a.format is Format.NVFP4 and self.w.format is Format.NVFP4

    @property
    def format(self) -> Format | None:
        return self.w.format


def row_bucket(rows: int) -> int:
    """The power of two that `rows` rounds up to. All large counts share the last."""
    return min(1 << (max(rows, 1) - 1).bit_length(), _LARGEST_BUCKET)


Problem = QuantizeProblem | DequantizeProblem | MMProblem
QuantizePlan = Callable[[torch.Tensor, torch.Tensor | None], QuantizedTensor]
DequantizePlan = Callable[[QuantizedTensor], torch.Tensor]
MMPlan = Callable[[torch.Tensor | QuantizedTensor, QuantizedTensor, torch.Tensor | None], torch.Tensor]
# run(x, x's given scale, w, bias, out) fills `out`. A batched `out` may have gaps between its rows.
FusedPlan = Callable[
    [torch.Tensor, torch.Tensor | None, QuantizedTensor, torch.Tensor | None, torch.Tensor], object
]

ProblemT = TypeVar("ProblemT")
PlanT = TypeVar("PlanT")


class Implementation(ABC, Generic[ProblemT, PlanT]):
    """One backend's way to do one operation."""

    operation: ClassVar[str]

    @abstractmethod
    def why_not(self, problem: ProblemT, settings: Settings) -> list[str]:
        """Every reason why this cannot run the problem. It must not touch a device."""

    @abstractmethod
    def plan(self, problem: ProblemT) -> PlanT:
        """The function that runs the problem. It is kept, and never given an empty tensor."""


class Quantizer(Implementation[QuantizeProblem, QuantizePlan]):
    """Plans `run(x, scale) -> QuantizedTensor`. `scale` is the caller's (global, for NVFP4) or None."""

    operation = "quantize"


class SiluMulQuantizer(Implementation[QuantizeProblem, QuantizePlan]):
    """Plans the same for an x of width 2K, gate first."""

    operation = "silu_mul_quantize"


class Dequantizer(Implementation[DequantizeProblem, DequantizePlan]):
    """Plans `run(q) -> Tensor`."""

    operation = "dequantize"


class ScaledMM(Implementation[MMProblem, MMPlan | FusedPlan]):
    """Plans `run(a, w, bias) -> Tensor`, for a [M, K] and w [N, K], or both with a batch in front."""

    operation = "scaled_mm"


OPERATIONS = tuple(kind.operation for kind in (Quantizer, SiluMulQuantizer, Dequantizer, ScaledMM))


def unmet(*conditions: tuple[object, str]) -> list[str]:
    """The reasons whose conditions are false."""
    return [reason for holds, reason in conditions if not holds]
