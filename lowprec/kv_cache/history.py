"""The positions that a cache holds, which all its layers share.

A call's tokens count only once it has ended well, so a call that raises adds none.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.kv_cache.masks import (
    Step,
    has_kernels_pattern,
    refusal,
    step_of,
    unpadded_decode_step,
    visible_keys,
)
from lowprec.kv_cache.store import keep_address
from lowprec.platform import is_capturing

_OTHER_PATTERN = refusal("this mask has another pattern, or its padding has changed since the last call")
_LOST_MASK = refusal("this call has no attention_mask, and an earlier one had padding")


class _Read(NamedTuple):
    mask: Any
    window: int | None
    step: Step


class History:
    """With a `max_length`, the length is a tensor and all changes are in place, as a CUDA graph needs."""

    def __init__(self, max_length: int | None) -> None:
        self.max_length = max_length
        self.length: Any = 0
        self.is_real: torch.Tensor | None = None  # [batch, length or max_length]
        self.may_have_padding = max_length is not None
        self.begin_call()

    def begin_call(self) -> None:
        # The layers of one call share a few masks.
        self._reads: list[_Read] = []
        self._conditions: list[tuple[torch.Tensor, str]] = []

    def end_call(self) -> None:
        """The only wait for the device, and only if there was something to check."""
        reads, conditions = self._reads, self._conditions
        self.begin_call()
        for holds, message in conditions:
            if not holds:
                raise UnsupportedError(message)
        if not reads or self.is_real is None:
            return
        step = reads[0].step
        self.length += step.slots.shape[0] // step.is_real.shape[0]
        self.is_real = step.is_real if self.max_length is None else self.is_real.copy_(step.is_real)

    def _require(self, holds: torch.Tensor, message: str) -> None:
        if torch.compiler.is_compiling() or is_capturing(holds.device):
            torch._assert_async(holds, message)
        else:
            self._conditions.append((holds, message))

    def _held(self, batch: int, device: torch.device) -> torch.Tensor:
        if self.is_real is None:
            self.is_real = torch.zeros(batch, self.max_length or 0, dtype=torch.bool, device=device)
            if self.max_length is not None:
                self.length = torch.zeros((), dtype=torch.int64, device=device)
                keep_address(self.is_real, self.length)
        if self.is_real.shape[0] != batch:
            raise ArgumentError(
                f"The cache holds {len(self.is_real)} sequences, not {batch}; make a new one."
            )
        return self.is_real.to(device)

    def _new_step(self, mask: Any, window: int | None, key: torch.Tensor) -> Step:
        batch, _, new, _ = key.shape
        held = self._held(batch, key.device)
        if mask is None and new == 1 and not self.may_have_padding:
            return unpadded_decode_step(batch, held.shape[1] + 1, key.device)
        fits = None
        if self.max_length is None:
            columns = torch.arange(held.shape[1], held.shape[1] + new, device=key.device)
            was_real = F.pad(held, (0, new))
        else:
            columns = torch.arange(new, device=key.device) + self.length.to(key.device)
            fits = columns[-1] < self.max_length
            self._require(fits, "The FP8 cache is full; make one with a larger max_cache_len.")
            columns = columns.clamp(max=self.max_length - 1)
            was_real = held
        step = self._checked_step(mask, window, was_real, columns)
        # A token past the end must not take the last one's slot.
        return step if fits is None else step._replace(slots=torch.where(fits, step.slots, -1))

    def _checked_step(
        self, mask: Any, window: int | None, was_real: torch.Tensor, columns: torch.Tensor
    ) -> Step:
        if mask is None:
            if self.may_have_padding:
                self._require((was_real.sum(1) == columns[0]).all(), _LOST_MASK)
            return step_of(None, was_real, columns)
        self.may_have_padding = True
        visible = visible_keys(mask, was_real.shape[0], columns.shape[0], was_real.shape[1])
        step = step_of(visible, was_real, columns)
        self._require(has_kernels_pattern(mask, visible, step.is_real, columns, window), _OTHER_PATTERN)
        return step

    def step(self, mask: Any, window: int | None, key: torch.Tensor) -> Step:
        if self._reads and self._reads[0].step.slots.shape[0] != key.shape[0] * key.shape[2]:
            raise UnsupportedError(
                "The FP8 cache needs the same new tokens in each layer; use another cache."
            )
        for read in self._reads:
            if read.mask is mask and read.window == window and read.step.slots.device == key.device:
                return read.step
        step = self._new_step(mask, window, key)
        self._reads.append(_Read(mask, window, step))
        return step

    def crop(self, count: int) -> None:
        """transformers passes a negative count to drop, or in older versions a positive one to keep."""
        if self.is_real is None or count == 0:
            return
        if self.max_length is None:
            self.is_real = self.is_real[:, :count]
            self.length = self.is_real.shape[1]
        else:
            kept = self.length.clamp(max=count) if count > 0 else (self.length + count).clamp(min=0)
            self.length.copy_(kept)
            self.is_real &= torch.arange(self.max_length, device=kept.device) < kept

    def select(self, rows: torch.Tensor) -> None:
        if self.is_real is not None:
            chosen = self.is_real[rows.to(self.is_real.device)]
            is_in_place = self.max_length is not None and chosen.shape == self.is_real.shape
            self.is_real = self.is_real.copy_(chosen) if is_in_place else chosen
