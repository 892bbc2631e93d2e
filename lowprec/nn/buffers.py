"""A base for modules whose buffers are scales."""

from collections.abc import Callable
from typing import Any

import torch


class ExactBuffers(torch.nn.Module):
    """A module whose own buffers follow it to a device, but never take another dtype."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        originals = dict(self.named_buffers(recurse=False))
        self._buffers.update(dict.fromkeys(originals))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(originals)
        # The buffers change together, so a failed move leaves them whole.
        self._buffers.update({name: _apply_to_bits(fn, buffer) for name, buffer in originals.items()})
        return self


def in_own_dtype(fn: Callable[[torch.Tensor], torch.Tensor], integers: torch.Tensor) -> torch.Tensor:
    """Casts pass over integer tensors, but for Module.type()."""
    result = fn(integers)
    return result if result.dtype == integers.dtype else integers.to(result.device)


def _apply_to_bits(fn: Callable[[torch.Tensor], torch.Tensor], buffer: torch.Tensor) -> torch.Tensor:
    bits = buffer.view(torch.int32)
    result = in_own_dtype(fn, bits)
    return buffer if result is bits else result.view(buffer.dtype)
