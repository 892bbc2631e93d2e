"""The interface of the scaled GEMM."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from lowprec.formats import Format, next_power_of_2
from lowprec.interfaces.base import Implementation, Operand
from lowprec.interfaces.quantize import QuantizeProblem
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_LARGEST_BUCKET = 4096

MMPlan = Callable[[torch.Tensor | QuantizedTensor, QuantizedTensor, torch.Tensor | None], torch.Tensor]
# run(x, x's given scale, w, bias, out) fills `out`. A batched `out` may have gaps between its rows.
FusedPlan = Callable[
    [torch.Tensor, torch.Tensor | None, QuantizedTensor, torch.Tensor | None, torch.Tensor], object
]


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
    gate: str | None = None  # the activation of `gated_linear`, offered to a backend that applies it
    tiled_like: tuple[int, int, int] | None = None  # a known answer's: the rows, N and K to choose a tile for

    @property
    def operation(self) -> str:
        return ScaledMM.operation

    @property
    def unfused(self) -> "MMProblem":
        return self._replace(quantize=None, gate=None)

    @property
    def out_columns(self) -> int:
        return self.n // 2 if self.gate else self.n

    @property
    def is_tensorwise(self) -> bool:
        """FP8 by FP8, with one scale for each."""
        return self.a.format is Format.FP8_TENSOR and self.w.format is Format.FP8_TENSOR

    @property
    def is_w4a4(self) -> bool:
        return self.a.format is self.w.format is Format.NVFP4

    @property
    def format(self) -> Format | None:
        return self.w.format

    @property
    def formats(self) -> tuple[Format | None, ...]:
        return self.a.format, self.w.format


class ScaledMM(Implementation[MMProblem, MMPlan | FusedPlan]):
    """Plans `run(a, w, bias) -> Tensor`, for a [M, K] and w [N, K], or both with a batch in front."""

    operation = "scaled_mm"
    # The backend whose quantizer its FusedPlan runs, if it has none of its own.
    quantizes_with: ClassVar[str | None] = None
    applies_gate: ClassVar[bool] = False

    def fuses_quantize(self, problem: MMProblem) -> bool:
        """Whether it takes over `problem.quantize`, and so plans a FusedPlan."""
        return False

    def prepared_weight(
        self, w: QuantizedTensor, target: Target, would_win: Callable[[str], bool]
    ) -> QuantizedTensor | None:
        """`w` as this backend wants it stored on `target`, or None to leave that to a later backend.

        `would_win(layout)` says whether this backend would get a GEMM of `w` in that layout, unpadded.
        """
        return None


def row_bucket(rows: int) -> int:
    """The power of two that `rows` rounds up to. All large counts share the last."""
    return min(next_power_of_2(max(rows, 1)), _LARGEST_BUCKET)


def in_last_bucket(rows: int) -> bool:
    """That bucket has no largest row count."""
    return row_bucket(rows) == _LARGEST_BUCKET
