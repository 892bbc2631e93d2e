"""AITER's attention, on a 16-bit copy of the keys and values that a call needs.

Its paged kernel could read FP8 pages, but it then takes one scale for all heads, and rounds the queries
and the probabilities to FP8, where small ones vanish. In any type it multiplies the stale slots of a
last page by zero, which NaN survives.

`flash_attn_varlen_func` takes a sink and a cap, but picks among kernels of which some drop them without a
word: the assembly ones the sink, and the Triton one the cap. So a sink is added here, from the log-sum.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from lowprec.backends.amd.aiter import package as aiter
from lowprec.backends.common import paged_gather
from lowprec.backends.common.contiguity import dense
from lowprec.envconfig.settings import Settings
from lowprec.formats import as_bits, ceil_div
from lowprec.interfaces import (
    AttentionPlan,
    AttentionProblem,
    Cache,
    PagedAttention,
    Sequences,
    VendorKernel,
    unmet,
)
from lowprec.interfaces.attention import LARGEST_COPY
from lowprec.platform import is_capturing, made_current
from lowprec.validation import usable_or_nan

_PAGE = 16
_PARTITION = 256
_PAGED_HEAD_SIZES = (64, 128)
_PAGED_LARGEST_GROUP = 16
_LARGEST_HEAD_SIZE = 256
_UNEQUAL_HEAD_SIZES = (192, 128)


class _Copy(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    starts: torch.Tensor
    lengths: torch.Tensor
    longest: int
    is_bad: torch.Tensor  # for each sequence: its length or one of its pages is out of range


def _working_dtype(problem: AttentionProblem) -> torch.dtype:
    """Rounding a scaled key or query to bfloat16 would put a sharp softmax off by several percent."""
    return torch.float16 if problem.cache_dtype.itemsize == 1 else problem.dtype


def _copy(
    problem: AttentionProblem, cache: Cache, sequences: Sequences, queries: torch.Tensor | int, multiple: int
) -> _Copy:
    """The codes that each sequence's queries can see, packed, with zeros up to a multiple of `multiple`."""
    tables = sequences.block_tables
    ends = sequences.kv_lens.long()
    capacity = tables.shape[1] * problem.page_size
    is_bad = (ends < 0) | (ends > capacity)
    ends = ends.masked_fill(is_bad, 0)
    lengths = ends if problem.window is None else ends.clamp(max=queries + problem.window - 1)
    starts = paged_gather.running_total((lengths + multiple - 1) // multiple * multiple)
    if is_capturing(problem.device):
        # A replay may bring any lengths.
        longest = capacity
        total = len(ends) * ceil_div(capacity, multiple) * multiple
    else:
        longest, total = torch.stack((lengths.max(), starts[-1])).tolist()
    sequence, index = paged_gather.owners(starts, max(total, multiple))
    at = paged_gather.places(cache.keys, tables, sequence, (ends - lengths)[sequence] + index)
    is_real = index < lengths[sequence]
    dtype = _working_dtype(problem)
    bits = (as_bits(pages)[at.page, at.slot] for pages in (cache.keys, cache.values))
    keys, values = (
        part.masked_fill_(~is_real[:, None, None], 0).view(problem.cache_dtype).to(dtype) for part in bits
    )
    is_bad = is_bad.int().index_add_(0, sequence, (at.is_bad & is_real).int()) > 0
    return _Copy(dense(keys), dense(values), starts, lengths, max(longest, 1), is_bad)


def _decode(
    function: Any,
    problem: AttentionProblem,
    query: torch.Tensor,
    cache: Cache,
    sequences: Sequences,
    softmax_scale: float,
) -> tuple[torch.Tensor, None]:
    copy = _copy(problem, cache, sequences, 1, _PAGE)
    out = query.new_empty(query.shape)
    keys, values = (part.unflatten(0, (-1, _PAGE)) for part in (copy.keys, copy.values))
    parts = len(query) * problem.heads * ceil_div(copy.longest, _PARTITION)
    # Each part has its 16-bit result, and a float32 maximum and sum.
    workspace = out.new_empty(parts * (2 * problem.head_size + 8), dtype=torch.uint8)
    one = cache.k_scale.new_ones(1)
    with made_current(query.device):
        function(
            out=out,
            workspace_buffer=workspace,
            query=query,
            key_cache=keys,
            value_cache=values,
            scale=softmax_scale,
            block_tables=paged_gather.consecutive_tables(
                copy.starts // _PAGE, copy.longest, _PAGE, len(keys)
            ),
            cu_query_lens=torch.arange(len(query) + 1, dtype=torch.int32, device=query.device),
            context_lens=copy.lengths.clamp(min=1).int(),
            max_context_len=copy.longest,
            alibi_slopes=None,
            kv_cache_dtype="auto",
            kv_cache_layout="NHD",
            logits_soft_cap=0.0,
            k_scale=one,
            v_scale=one,
        )
    out.masked_fill_((copy.lengths == 0)[:, None, None], 0)
    return out.masked_fill_(copy.is_bad[:, None, None], torch.nan), None


def _needs_lse(problem: AttentionProblem) -> bool:
    return problem.returns_lse or problem.has_sinks


def _spoiled(given: torch.Tensor, starts: torch.Tensor, is_bad: torch.Tensor, tokens: int) -> torch.Tensor:
    """The tokens that `given` puts in a sequence that is bad, or whose `starts` had to be corrected."""
    is_corrected = given != starts
    claimed = given.clamp(0, tokens)
    marks = ((is_bad | is_corrected[:-1] | is_corrected[1:]) & (claimed.diff() > 0)).long()
    edges = marks.new_zeros(tokens + 1).index_add_(0, claimed[:-1], marks).index_add_(0, claimed[1:], -marks)
    return edges.cumsum(0)[:-1] > 0


def _varlen(
    function: Any,
    problem: AttentionProblem,
    query: torch.Tensor,
    cache: Cache,
    sequences: Sequences,
    softmax_scale: float,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    tokens = len(query)
    given = sequences.cu_query_lens
    given = torch.arange(tokens + 1, device=query.device) if given is None else given.long()
    starts = given.clamp(0, tokens).cummax(0).values
    counts = starts.diff()
    copy = _copy(problem, cache, sequences, counts, 1)
    if problem.is_decode:
        max_queries = 1
    elif is_capturing(query.device):
        max_queries = tokens
    else:
        max_queries = max(int(counts.max()), 1)
    # A lone query's copy holds its window and no more.
    window_left = -1 if problem.window is None or problem.is_decode else problem.window - 1
    with made_current(query.device):
        result = function(
            q=query,
            k=copy.keys,
            v=copy.values,
            cu_seqlens_q=starts.int(),
            cu_seqlens_k=copy.starts.int(),
            max_seqlen_q=max_queries,
            max_seqlen_k=copy.longest,
            softmax_scale=softmax_scale,
            causal=problem.causal,
            window_size=(window_left, -1, 0),
            return_lse=_needs_lse(problem),
        )
    out, lse = result if _needs_lse(problem) else (result, None)
    sequence, index = paged_gather.owners(starts, tokens)
    is_query = (index >= 0) & (index < counts[sequence])
    sees_keys = (counts[sequence] - index if problem.causal else 1) <= copy.lengths[sequence]
    is_blind = ~(is_query & sees_keys)[:, None]
    is_spoiled = _spoiled(given, starts, copy.is_bad, tokens)[:, None]
    if lse is not None:
        lse = lse.T.contiguous().masked_fill_(is_blind, -torch.inf).masked_fill_(is_spoiled, torch.nan)
        if sinks is not None:
            sinks = torch.where(is_query[:, None], sinks.float(), -torch.inf)
            out = out * (lse - sinks).sigmoid()[..., None]
            lse = lse.logaddexp(sinks)
    return out.masked_fill_(is_blind[..., None], 0).masked_fill_(is_spoiled[..., None], torch.nan), lse


def _with_scales(
    run: Any,
    problem: AttentionProblem,
    query: torch.Tensor,
    cache: Cache,
    sequences: Sequences,
    softmax_scale: float,
    **sinks: torch.Tensor,
) -> Any:
    """The codes stay exact: the keys' scales go into the queries, and the values' into the result."""

    def scaled(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        by_kv_head = x.unflatten(1, (problem.kv_heads, -1)) * usable_or_nan(scale)[:, None, None]
        return dense(by_kv_head.flatten(1, 2).to(dtype))

    query = scaled(query, cache.k_scale, _working_dtype(problem))
    out, lse = run(query, cache, sequences, softmax_scale, **sinks)
    out = scaled(out, cache.v_scale, problem.dtype)
    return (out, lse) if problem.returns_lse else out


def _entry_point(problem: AttentionProblem) -> tuple[str, Any]:
    fits = (
        problem.head_size in _PAGED_HEAD_SIZES and problem.heads // problem.kv_heads <= _PAGED_LARGEST_GROUP
    )
    if problem.is_decode and fits and not problem.features:
        return "paged_attention_v1", _decode
    return "flash_attn_varlen_func", _varlen


class AiterAttention(VendorKernel, PagedAttention):
    features = ("sinks", "return_lse", "value_head_size")
    # The drawback is the copy's size, so no tuning file outweighs it.
    drawbacks_are_about_speed = False

    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        if reasons := aiter.wrong_chip(problem.target) + aiter.switched_off(settings, aiter.MHA):
            return reasons
        return unmet(
            (not problem.fp8_products, "VLLM_ROCM_FP8_MFMA_PAGE_ATTN asks for FP8 GEMMs"),
            (problem.dtype.itemsize == 2, "its attention takes only 16-bit queries"),
            (problem.window != 1 or problem.is_decode, "it takes a window of one key for no window"),
            (
                problem.head_size % 8 == 0 and problem.head_size <= _LARGEST_HEAD_SIZE,
                f"its head sizes are multiples of 8 up to {_LARGEST_HEAD_SIZE}",
            ),
            (
                problem.other_value_size is None
                or (problem.head_size, problem.value_head_size) == _UNEQUAL_HEAD_SIZES,
                "its keys and values differ in head size only as {} and {}".format(*_UNEQUAL_HEAD_SIZES),
            ),
        ) or aiter.unavailable(_entry_point(problem)[0])

    def drawbacks(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        return unmet(
            (not problem.is_large, f"its copy of the keys and values could pass {LARGEST_COPY >> 30} GiB")
        )

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        name, run = _entry_point(problem)
        return partial(_with_scales, partial(run, aiter.function(name), problem), problem)
