"""Operands in the form that the GEMM kernels read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from lowprec.backends.common.contiguity import dense
from lowprec.formats.layouts import LINEAR, PREPARED, SWIZZLED
from lowprec.tensor import QuantizedTensor, rearranged

_USUAL_LAYOUTS = (LINEAR, SWIZZLED, PREPARED)


class Activations(NamedTuple):
    values: torch.Tensor  # floats, or FP8 codes
    scale: torch.Tensor | None = None  # one for all, for each row, or for each group of a row
    divides: bool = False  # the scale is an NVFP4 global scale
    group_size: int | None = None
    quantize_to: torch.dtype | None = None  # floats that the kernel rounds to this FP8 type, by groups

    @property
    def group_stride(self) -> int:
        """From one scale of a row to the next."""
        return self.scale.stride(-1) if self.scale is not None and self.group_size else 0


# multiply(values, scale, w, w_scale, w_global, bias, out), by address as a BoundGemm is.
Multiply = Callable[..., None]


class GemmKernel(ABC):
    """A kernel that multiplies Activations by a quantized weight."""

    reads_codes = False  # FP8 activations as they are, whatever the weight's format
    starts_early = False  # it gains from starting while its input is still being quantized

    @abstractmethod
    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        """`values`, or a copy if the kernel cannot read them in place."""

    @abstractmethod
    def readable_weight(self, w: QuantizedTensor) -> QuantizedTensor: ...

    @abstractmethod
    def bind(
        self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> Multiply: ...


def row_stride(scale: torch.Tensor | None) -> int:
    """0 where all rows have the same scale."""
    return scale.stride(-2) if scale is not None and scale.ndim >= 2 else 0


def batch_stride(part: torch.Tensor | None) -> int:
    """0 where all batches share the part."""
    return part.stride(0) if part is not None and part.ndim == 3 else 0


def readable(q: QuantizedTensor, layouts: tuple[str, ...] = _USUAL_LAYOUTS) -> QuantizedTensor:
    """`q` in one of the layouts that a kernel reads. Any other costs a copy at each call."""
    return q if q.layout in layouts else rearranged(q, LINEAR)


def dense_parts(q: QuantizedTensor, layouts: tuple[str, ...] = _USUAL_LAYOUTS) -> QuantizedTensor:
    """The same, for a kernel that takes no strides."""
    q = readable(q, layouts)
    return replace(q, data=dense(q.data), scale=dense(q.scale))
