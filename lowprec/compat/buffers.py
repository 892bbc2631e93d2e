"""Results that go into a caller's buffer."""

from collections.abc import Sequence

import torch

from lowprec import checks
from lowprec.errors import ArgumentError


def check_buffer(
    name: str, buffer: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    checks.check_tensor(name, buffer)
    checks.check_device(name, buffer.device, "the input", device)
    if (buffer.shape, buffer.dtype) != (tuple(shape), dtype):
        raise ArgumentError(
            f"{name} is {buffer.dtype} of shape {tuple(buffer.shape)}, but the result is "
            f"{dtype} of {tuple(shape)}."
        )
    checks.check_writable(name, buffer)


def delivered(name: str, buffer: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
    if buffer is None:
        return result
    check_buffer(name, buffer, result.shape, result.dtype, result.device)
    return buffer.copy_(result)
