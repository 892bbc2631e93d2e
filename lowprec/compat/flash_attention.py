"""AITER's flash_attn_varlen_func, on the paged attention kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from lowprec import validation
from lowprec.backends.common import paged_gather
from lowprec.compat.buffers import delivered
from lowprec.errors import ArgumentError
from lowprec.interfaces import Cache, Sequences
from lowprec.ops import attention, attention_problems

_PAGE = 64


def _refuse_unless_neutral(**options: tuple[object, object]) -> None:
    for name, (value, neutral) in options.items():
        if value is not neutral and (isinstance(value, torch.Tensor) or value != neutral):
            shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise ArgumentError(f"{name} is not implemented, so it must be {neutral!r}, not {shown}.")


def _mask(causal: bool, window_size: Sequence[int] | None) -> tuple[bool, int | None]:
    if window_size is None:
        return causal, None
    is_window = isinstance(window_size, tuple | list) and len(window_size) in (2, 3)
    if not is_window or any(window_size[2:]) or (window_size[1] > 0 and not causal):
        raise ArgumentError(
            f"window_size={window_size!r} is not implemented: use (left, -1) or (left, 0), with no sink."
        )
    left, right = window_size[:2]
    return causal or right == 0, None if left < 0 else left + 1


def _in_pages(k: torch.Tensor, v: torch.Tensor, starts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Keys and values with each sequence on pages of its own, and the block tables."""
    tokens = k.shape[0]
    pages = tokens // _PAGE + starts.shape[0]
    first_pages = paged_gather.running_total((starts.diff().clamp(min=0) + _PAGE - 1) // _PAGE)
    sequence, index = paged_gather.owners(first_pages, pages)
    source = (starts[sequence] + index * _PAGE)[:, None] + torch.arange(_PAGE, device=k.device)
    paged = (
        x[source.clamp(0, tokens - 1)] if tokens else x.new_zeros(pages, _PAGE, *x.shape[1:]) for x in (k, v)
    )
    return *paged, paged_gather.consecutive_tables(first_pages, tokens, _PAGE, pages)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1, 0),
    bias: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    cu_seqlens_q_padded: torch.Tensor | None = None,
    cu_seqlens_k_padded: torch.Tensor | None = None,
    sink_ptr: torch.Tensor | None = None,
) -> Any:
    """Attention over packed sequences, or over pages with `block_table`. It is always deterministic.

    The three `seqlen` bounds are hints, and are not used. `return_lse` gives `(out, lse)`, with `lse` as
    [heads, tokens].
    """
    if isinstance(min_seqlen_q, torch.Tensor) or (isinstance(min_seqlen_q, float) and min_seqlen_q):
        raise ArgumentError(
            "min_seqlen_q must be an integer. The arguments are in AITER's order, where other libraries have "
            "seqused_q or dropout_p in that place; pass the rest by keyword."
        )
    _refuse_unless_neutral(
        dropout_p=(dropout_p, 0.0),
        bias=(bias, None),
        alibi_slopes=(alibi_slopes, None),
        return_attn_probs=(return_attn_probs, False),
        how_v3_bf16_cvt=(how_v3_bf16_cvt, 1),
        cu_seqlens_q_padded=(cu_seqlens_q_padded, None),
        cu_seqlens_k_padded=(cu_seqlens_k_padded, None),
    )
    validation.check_rank("q", q, "tokens, heads, head size")
    validation.check_float_tensor("q", q)
    for name, x in (("k", k), ("v", v)):
        validation.check_rank(
            name, x, "tokens, KV heads, head size" if block_table is None else attention_problems.CACHE_AXES
        )
        validation.check_device(name, x.device, "q", q.device)
        if (x.shape[:-1], x.dtype) != (k.shape[:-1], q.dtype):
            advice = " For an FP8 cache, call lowprec.paged_attention." * (x.itemsize == 1)
            raise ArgumentError(
                f"{name} is {x.dtype} of shape {tuple(x.shape)}, and must be {q.dtype} of "
                f"{(*k.shape[:-1], x.shape[-1])}.{advice}"
            )
    for name, starts in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        validation.check_indices(name, starts, "sequences + 1", "q", q.device)
    if cu_seqlens_q.shape != cu_seqlens_k.shape or cu_seqlens_q.shape[0] == 0:
        raise ArgumentError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} entries and cu_seqlens_k {len(cu_seqlens_k)}; each needs "
            "one more than there are sequences."
        )
    lengths = cu_seqlens_k.diff()
    if block_table is None:
        # A length of -1 is refused, or gives NaN.
        lengths = lengths.masked_fill((cu_seqlens_k[:-1] < 0) | (cu_seqlens_k[1:] > k.shape[0]), -1)
        k, v, block_table = _in_pages(k, v, cu_seqlens_k)
    attention_problems.check_caches(k, v, "q", q.device)
    sequences = attention_problems.checked_sequences(q, k, Sequences(block_table, lengths, cu_seqlens_q))
    one = q.new_ones(k.shape[2], dtype=torch.float32)
    if sink_ptr is not None:
        attention_problems.check_sinks("sink_ptr", sink_ptr, q)
    has_cap = isinstance(logits_soft_cap, torch.Tensor) or logits_soft_cap not in (None, 0)
    softcap = attention_problems.checked_number("logits_soft_cap", logits_soft_cap) if has_cap else None
    options = attention_problems.checked_options(
        q, softmax_scale, *_mask(causal, window_size), sink_ptr, softcap, return_lse
    )
    result = attention.attend(q, Cache(k, v, one, one), sequences, options)
    if options.return_lse:
        return delivered("out", out, result[0]), result[1].T.contiguous()
    return delivered("out", out, result)
