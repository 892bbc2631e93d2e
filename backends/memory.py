"""Bringing a tensor into the form that a kernel reads, without a copy where it already has it."""

import torch

_VECTOR_BYTES = 16


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and aligned for vector loads."""
    if tensor.is_contiguous() and tensor.data_ptr() % _VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Two-dimensional with adjacent columns. The row stride can be anything."""
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
