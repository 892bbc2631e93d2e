"""The paged cache in plain torch. It reads the indices on the host, so it can refuse bad ones."""

from functools import partial

import torch
import torch.nn.functional as F

from lowprec.backends.reference import fp8
from lowprec.envconfig.settings import Settings
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import FP8_MAX, Format, as_bits
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import (
    AttentionPlan,
    AttentionProblem,
    Cache,
    KVWriter,
    Operand,
    PagedAttention,
    Sequences,
    WriteKVPlan,
    WriteKVProblem,
)
from lowprec.platform import is_capturing
from lowprec.validation import usable_or_nan

_SCORES_AT_ONCE = 2**24
_KEYS_FOR_EACH_FP8_SCALE = 32


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise UnsupportedError(
            "The reference backend reads a cache's indices on the host, so it cannot be captured."
        )


def write_kv(key: torch.Tensor, value: torch.Tensor, cache: Cache, slots: torch.Tensor) -> None:
    _refuse_capture(key.device)
    pages, page_size = cache.keys.shape[:2]
    if (last := int(slots.max())) >= pages * page_size:
        raise ArgumentError(
            f"slots has the value {last}, but the cache has {pages} pages of {page_size} slots."
        )
    kept = slots >= 0
    page = slots[kept] // page_size
    slot = slots[kept] % page_size
    for x, destination, scale in ((key, cache.keys, cache.k_scale), (value, cache.values, cache.v_scale)):
        q = fp8.quantize(x[kept], scale[:, None], Operand(Format.FP8_TOKEN, destination.dtype, LINEAR))
        as_bits(destination)[page, slot] = as_bits(q.data)


def _query_starts(sequences: Sequences, tokens: int) -> list[int]:
    if sequences.cu_query_lens is None:
        return list(range(tokens + 1))
    starts = sequences.cu_query_lens.tolist()
    if starts[0] != 0 or starts != sorted(starts) or starts[-1] > tokens:
        raise ArgumentError(
            f"cu_query_lens must rise from 0 to at most the {tokens} tokens of query, not {starts}."
        )
    return starts


def _history(cache: Cache, table: torch.Tensor, positions: torch.Tensor, sequence: int) -> list[torch.Tensor]:
    """Keys and values of [KV heads, positions, head size]. float64 is beyond TF32 and autocast."""
    pages, page_size = cache.keys.shape[:2]
    page = table[positions // page_size]
    slot = positions % page_size
    if len(bad := page[(page < 0) | (page >= pages)]):
        raise ArgumentError(
            f"block_tables[{sequence}] names page {int(bad[0])}, but the cache has {pages} pages."
        )
    return [
        (as_bits(part)[page, slot].view(part.dtype).double() * usable_or_nan(scale)[:, None]).transpose(0, 1)
        for part, scale in ((cache.keys, cache.k_scale), (cache.values, cache.v_scale))
    ]


def _weights_in_fp8(scores: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The best key of each few gets FP8's largest value, and the weights are normalized after rounding."""
    keys = scores.shape[-1]
    size = _KEYS_FOR_EACH_FP8_SCALE
    blocks = F.pad(scores, (0, -keys % size), value=-torch.inf).unflatten(-1, (-1, size))
    best = blocks.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    rounded = ((blocks - best).exp() * FP8_MAX[dtype]).float().to(dtype).double()
    weights = (rounded * best.softmax(-2)).flatten(-2)[..., :keys]
    return weights / weights.sum(-1, keepdim=True)


def _attend(
    problem: AttentionProblem, query: torch.Tensor, history: list[torch.Tensor], ages: torch.Tensor
) -> torch.Tensor:
    """`ages` is each query's position less each key's."""
    keys, values = history
    hidden = ((ages < 0) & problem.causal) | (ages >= (problem.window or torch.inf))
    rows = query.transpose(0, 1).reshape(problem.kv_heads, -1, problem.head_size)
    scores = (rows @ keys.mT).view(problem.heads, *ages.shape).masked_fill_(hidden, -torch.inf)
    weights = _weights_in_fp8(scores, problem.cache_dtype) if problem.fp8_products else scores.softmax(-1)
    weights.masked_fill_(hidden.all(-1, keepdim=True), 0)
    return (weights.reshape(*rows.shape[:2], -1) @ values).view(problem.heads, len(query), -1).transpose(0, 1)


def paged_attention(
    problem: AttentionProblem, query: torch.Tensor, cache: Cache, sequences: Sequences, softmax_scale: float
) -> torch.Tensor:
    _refuse_capture(query.device)
    out = query.new_zeros(query.shape)
    tables = sequences.block_tables
    starts = _query_starts(sequences, len(query))
    if problem.fp8_products:
        query = fp8.dequantize(
            fp8.quantize(query, None, Operand(Format.FP8_TOKEN, problem.cache_dtype, LINEAR))
        )
    for sequence, length in enumerate(sequences.kv_lens.tolist()):
        if not 0 <= length <= tables.shape[1] * problem.page_size:
            raise ArgumentError(
                f"kv_lens[{sequence}] is {length}, but block_tables has room for {tables.shape[1]} pages of "
                f"{problem.page_size} keys."
            )
        start, end = starts[sequence : sequence + 2]
        if length == 0 or start == end:
            continue
        # Pages that the window has left may have been freed.
        oldest = max(length - (end - start) + 1 - problem.window, 0) if problem.window else 0
        positions = torch.arange(oldest, length, device=query.device)
        history = _history(cache, tables[sequence], positions, sequence)
        at_once = max(_SCORES_AT_ONCE // (problem.heads * len(positions)), 1)
        for tokens in torch.arange(start, end, device=query.device).split(at_once):
            ages = (tokens + length - end)[:, None] - positions
            out[tokens] = _attend(problem, query[tokens].double() * softmax_scale, history, ages).to(
                out.dtype
            )
    return out


class ReferenceKVWriter(KVWriter):
    def why_not(self, problem: WriteKVProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: WriteKVProblem) -> WriteKVPlan:
        return write_kv


class ReferenceAttention(PagedAttention):
    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        return partial(paged_attention, problem)
