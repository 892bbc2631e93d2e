"""Copying tokens out of a paged cache, in plain torch and without waiting for the device."""

from typing import NamedTuple

import torch

from lowprec.formats import ceil_div


class Places(NamedTuple):
    """Where some tokens are. `page` and `slot` always lie inside the cache."""

    page: torch.Tensor
    slot: torch.Tensor
    is_bad: torch.Tensor  # the token's real place does not


def running_total(counts: torch.Tensor) -> torch.Tensor:
    """With a 0 in front."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def owners(starts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of `count` packed items, its sequence and its index there. The last takes any left over."""
    items = torch.arange(count, device=starts.device)
    sequence = torch.searchsorted(starts[1:-1].long().contiguous(), items, right=True)
    return sequence, items - starts[sequence]


def consecutive_tables(first_pages: torch.Tensor, longest: int, page_size: int, pages: int) -> torch.Tensor:
    """Block tables for sequences whose pages follow one another."""
    entries = torch.arange(max(ceil_div(longest, page_size), 1), device=first_pages.device)
    return (first_pages[:-1, None] + entries).clamp(0, pages - 1).int()


def places(
    cache: torch.Tensor, tables: torch.Tensor, sequence: torch.Tensor, position: torch.Tensor
) -> Places:
    pages, page_size = cache.shape[:2]
    rows, width = tables.shape
    entry = position // page_size
    page = tables[sequence.clamp(0, rows - 1), entry.clamp(0, width - 1)]
    is_bad = (
        (sequence < 0) | (sequence >= rows) | (entry < 0) | (entry >= width) | (page < 0) | (page >= pages)
    )
    return Places(page.clamp(0, pages - 1), position % page_size, is_bad)


def scaled(codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[..., heads, head size] times each head's scale, rounded once."""
    return codes.to(dtype, copy=codes.itemsize > 1).mul_(scale[:, None])
