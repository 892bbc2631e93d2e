"""What a transformers attention mask asks for, in the terms of `paged_attention`.

Nothing here waits for the device. Whether the kernel's mask is the one that was asked for is a tensor too.
"""

from typing import Any, NamedTuple

import torch

from lowprec.errors import UnsupportedError
from lowprec.formats import ceil_div
from lowprec.interfaces import Sequences
from lowprec.kv_cache.store import PAGE


class Step(NamedTuple):
    """One forward pass. Padding is never stored, so a token's place is its rank among its row's real ones."""

    is_real: torch.Tensor  # [batch, positions], the new ones included
    slots: torch.Tensor  # of each new token; -1 for padding
    sequences: Sequences
    # The kernel takes a row's last queries for its last keys, so padding must come first.
    order: torch.Tensor | None
    inverse_order: torch.Tensor | None


def refusal(cause: str) -> str:
    return (
        f"The FP8 cache takes a causal mask with padding and the config's sliding window, but {cause}; use "
        "another cache."
    )


def visible_keys(mask: Any, batch: int, new: int, positions: int) -> torch.Tensor:
    """Boolean [batch, new, positions]. SDPA's mask is boolean too, and eager attention's is added."""
    if not isinstance(mask, torch.Tensor):
        raise UnsupportedError(refusal(f"this mask is a {type(mask).__name__}"))
    is_readable = mask.dtype == torch.bool or mask.is_floating_point()
    if not is_readable or mask.shape[1:] != (1, new, positions) or mask.shape[0] not in (1, batch):
        raise UnsupportedError(refusal(f"this mask is {mask.dtype} of shape {tuple(mask.shape)}"))
    return (mask if mask.dtype == torch.bool else mask == 0)[:, 0].expand(batch, -1, -1)


def _page_tables(batch: int, positions: int, device: torch.device) -> torch.Tensor:
    pages = ceil_div(positions, PAGE)
    return torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)


def unpadded_decode_step(batch: int, positions: int, device: torch.device) -> Step:
    """As `step_of` for one new token, where the host knows that all are real. It takes fewer launches."""
    tables = _page_tables(batch, positions, device)
    row_slots = tables.shape[1] * PAGE
    slots = torch.arange(positions - 1, batch * row_slots, row_slots, device=device)
    is_real = torch.ones(batch, positions, dtype=torch.bool, device=device)
    return Step(is_real, slots, Sequences(tables, slots.new_full((batch,), positions), None), None, None)


def step_of(visible: torch.Tensor | None, was_real: torch.Tensor, columns: torch.Tensor) -> Step:
    """`columns` are the new positions, where `was_real` is False. With no mask, all of them are real."""
    batch, positions = was_real.shape
    new = columns.shape[0]
    device = was_real.device
    if visible is None:
        is_real = was_real.index_fill(1, columns, True)
    else:
        fresh = visible[:, torch.arange(new, device=device), columns]
        is_real = was_real.index_copy(1, columns, fresh)
    counts = is_real.cumsum(1)
    tables = _page_tables(batch, positions, device)
    row_slots = tables.shape[1] * PAGE
    before_rows = torch.arange(-1, batch * row_slots - 1, row_slots, device=device)[:, None]
    slots = counts.index_select(1, columns) + before_rows
    starts = None if new == 1 else torch.arange(batch + 1, device=device) * new
    order = inverse_order = None
    if visible is not None:
        slots = torch.where(fresh, slots, -1)
        if starts is not None:
            order = (fresh.int().argsort(dim=1, stable=True) + starts[:-1, None]).flatten()
            inverse_order = order.argsort()
    # The last column of `counts` would change its strides with the length, and miss the call cache.
    sequences = Sequences(tables, is_real.sum(1), starts)
    return Step(is_real, slots.flatten(), sequences, order, inverse_order)


def has_kernels_pattern(
    mask: torch.Tensor,
    visible: torch.Tensor,
    is_real: torch.Tensor,
    columns: torch.Tensor,
    window: int | None,
) -> torch.Tensor:
    """Whether each real query is to see just the keys that the kernel shows it."""
    ranks = is_real.cumsum(1, dtype=torch.int32)[:, None]
    own = ranks.index_select(2, columns).mT
    expected = is_real[:, None] & (ranks <= own)
    if window is not None:
        expected &= ranks > own - window
    is_wrong = (expected != visible).any(2) & is_real.index_select(1, columns)
    if mask.is_floating_point():
        # What is not 0 must hide its key. Anything between would be a bias.
        is_wrong |= ~(visible | (mask[:, 0] <= torch.finfo(torch.float16).min)).all(2)
    return ~is_wrong.any()
