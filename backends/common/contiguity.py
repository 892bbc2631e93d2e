"""Bringing a tensor into the form that a kernel reads, without a copy where it already has it."""

import torch

from lowprec.tensor import QuantizedTensor

_VECTOR_BYTES = 16


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and aligned for vector loads."""
    if tensor.is_contiguous() and tensor.data_ptr() % _VECTOR_BYTES == 0:
        # A dimension of one may have any stride, and torch's GEMMs look at it.
        return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def adjacent(tensor: torch.Tensor) -> torch.Tensor:
    """With adjacent columns. The other strides can be anything."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def aligned_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix whose rows are each aligned for vector loads. It keeps any padding between them."""
    rows, columns = tensor.stride()
    size = tensor.element_size()
    fits = columns == 1 and rows > tensor.shape[1] and (rows * size | tensor.data_ptr()) % _VECTOR_BYTES == 0
    return tensor if fits else dense(tensor)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Two-dimensional with adjacent columns."""
    return adjacent(tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1]))


def row_scales(q: QuantizedTensor) -> torch.Tensor:
    """A dense vector with the scale of each row of an FP8 matrix that has one for each, or one for all."""
    return dense(q.scale.expand(len(q.data), 1)).view(-1)
