"""Results that go into a caller's buffer."""

from collections.abc import Sequence

import torch

from lowprec import validation
from lowprec.errors import ArgumentError

Pair = tuple[torch.Tensor, torch.Tensor]  # codes and their scales


def _check_destination(name: str, buffer: torch.Tensor, device: torch.device) -> None:
    validation.check_tensor(name, buffer)
    validation.check_device(name, buffer.device, "the input", device)
    validation.check_writable(name, buffer)


def check_buffer(
    name: str, buffer: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    _check_destination(name, buffer, device)
    if (buffer.shape, buffer.dtype) != (tuple(shape), dtype):
        raise ArgumentError(
            f"{name} is {buffer.dtype} of shape {tuple(buffer.shape)}, but the result is "
            f"{dtype} of {tuple(shape)}."
        )


def delivered(name: str, buffer: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
    if buffer is None:
        return result
    check_buffer(name, buffer, result.shape, result.dtype, result.device)
    return buffer.copy_(result)


def check_byte_buffer(
    name: str, buffer: torch.Tensor, content: torch.Tensor, dtypes: tuple[torch.dtype, ...], layout: str
) -> None:
    """For a buffer of any shape that takes the bytes of `content` in their order."""
    _check_destination(name, buffer, content.device)
    if buffer.dtype not in dtypes:
        raise ArgumentError(f"{name} must be one of {dtypes}, not {buffer.dtype}.")
    size = buffer.numel() * buffer.element_size()
    if size != content.numel():
        raise ArgumentError(
            f"{name} has {size} bytes, but the result has {content.numel()}: "
            f"allocate {tuple(content.shape)} bytes for layout {layout!r}."
        )


def fill_bytes(buffer: torch.Tensor, content: torch.Tensor) -> None:
    buffer.copy_(content.reshape(-1).view(buffer.dtype).view(buffer.shape))
