"""What a transformers attention mask asks for, in the terms of `paged_attention`."""

from typing import NamedTuple

import torch

from lowprec.backends.common.paged_gather import running_total
from lowprec.errors import UnsupportedError


class Step(NamedTuple):
    """One forward pass. Padding is never stored, so a token's place is its rank among its row's real ones."""

    is_real: torch.Tensor  # [batch, positions], the new ones included
    rows: torch.Tensor  # of each real new token
    columns: torch.Tensor  # its index among the new positions
    ranks: torch.Tensor
    kv_lens: torch.Tensor
    cu_query_lens: torch.Tensor | None
    window: int | None
    longest: int


def _unsupported(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"The FP8 cache takes a causal mask with padding and a sliding window, but {cause}; use another "
        "cache."
    )


def _window(visible: torch.Tensor, is_real: torch.Tensor, ranks: torch.Tensor) -> int | None:
    """The window under which the kernel's mask is `visible`, for each real query."""
    new = visible.shape[1]
    asks = is_real[:, -new:, None]
    own = ranks[:, -new:, None]
    counts = visible.sum(-1, keepdim=True) * asks
    window = int(counts.max()) if ((counts <= own) & asks).any() else None
    expected = is_real[:, None] & (ranks[:, None] <= own)
    if window is not None:
        expected &= ranks[:, None] > own - window
    if ((expected != visible) & asks).any():
        raise _unsupported("this mask has another pattern, or its padding has changed since the last call")
    return window


def step_of(mask: torch.Tensor | None, was_real: torch.Tensor, new: int) -> Step:
    """`mask` is SDPA's: boolean [batch, 1, new, positions], or None if it is plainly causal."""
    batch, past = was_real.shape
    if mask is None:
        if not was_real.all():
            raise _unsupported("this call has no attention_mask, and an earlier one had padding")
        fresh = was_real.new_ones(batch, new)
    elif mask.dtype == torch.bool and mask.shape[1:] == (1, new, past + new):
        visible = mask[:, 0].expand(batch, -1, -1)
        fresh = visible.diagonal(past, 1, 2)
    else:
        raise _unsupported(f"this mask is {mask.dtype} of shape {tuple(mask.shape)}")
    is_real = torch.cat((was_real, fresh), 1)
    ranks = is_real.cumsum(1, dtype=torch.int32) - 1
    rows, columns = fresh.nonzero(as_tuple=True)
    kv_lens = ranks[:, -1] + 1
    is_decode = new == 1 and len(rows) == batch
    return Step(
        is_real=is_real,
        rows=rows,
        columns=columns,
        ranks=ranks[rows, columns + past],
        kv_lens=kv_lens,
        cu_query_lens=None if is_decode else running_total(fresh.sum(1)),
        window=None if mask is None else _window(visible, is_real, ranks),
        longest=int(kv_lens.max()),
    )
