"""The paged cache in plain torch. It reads the indices on the host, so it can refuse bad ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from lowprec.backends.reference import fp8
from lowprec.envconfig.settings import Settings
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import E4M3_MAX, FP8_MAX, Format, as_bits
from lowprec.formats.layouts import LINEAR
from lowprec.formats.numerics import finite_magnitudes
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
from lowprec.interfaces.attention import FEATURES, GROWN_AMAX
from lowprec.platform import is_capturing
from lowprec.validation import usable_or_nan

_VALUES_AT_ONCE = 2**24
_KEYS_FOR_EACH_FP8_SCALE = 32


class _Part(NamedTuple):
    """Attention over some of the keys. A sink is a part whose result is 0."""

    out: torch.Tensor
    lse: torch.Tensor


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise UnsupportedError(
            "The reference backend reads a cache's indices on the host, so it cannot be captured."
        )


def _grow_scales(x: torch.Tensor, pages: torch.Tensor, scale: torch.Tensor) -> None:
    limit = FP8_MAX[pages.dtype]
    amax = finite_magnitudes(x).amax((0, 2)).float()
    binade = (amax.view(torch.int32) & 0x7F800000).view(torch.float32)
    grown = binade * (E4M3_MAX / limit / GROWN_AMAX)
    for head in (amax > scale * limit).nonzero().flatten().tolist():
        shrink = scale[head] / grown[head]
        for codes in pages[:, :, head].split(max(_VALUES_AT_ONCE // pages[0].numel(), 1)):
            as_bits(codes).copy_(_codes_of(fp8.decode_e4m3(codes) * shrink, scale.new_ones(1), pages.dtype))
        scale[head] = grown[head]


def _codes_of(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return as_bits(fp8.quantize(x, scale[:, None], Operand(Format.FP8_TOKEN, dtype, LINEAR)).data)


def write_kv(
    problem: WriteKVProblem, key: torch.Tensor, value: torch.Tensor, cache: Cache, slots: torch.Tensor
) -> None:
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
        if problem.grows_scales and len(page):
            _grow_scales(x[kept], destination, scale)
        as_bits(destination)[page, slot] = _codes_of(x[kept], scale, destination.dtype)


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
    problem: AttentionProblem,
    query: torch.Tensor,
    history: list[torch.Tensor],
    ages: torch.Tensor,
    softcap: float | None,
) -> _Part:
    """`ages` is each query's position less each key's."""
    keys, values = history
    hidden = ((ages < 0) & problem.causal) | (ages >= (problem.window or torch.inf))
    rows = query.transpose(0, 1).reshape(problem.kv_heads, -1, problem.head_size)
    scores = (rows @ keys.mT).view(problem.heads, *ages.shape)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores.masked_fill_(hidden, -torch.inf)
    weights = _weights_in_fp8(scores, problem.cache_dtype) if problem.fp8_products else scores.softmax(-1)
    weights.masked_fill_(hidden.all(-1, keepdim=True), 0)
    out = (weights.reshape(*rows.shape[:2], -1) @ values).view(problem.heads, len(query), -1)
    return _Part(out.transpose(0, 1), scores.logsumexp(-1).T)


def _merged(one: _Part, other: _Part) -> _Part:
    def weighted(part: _Part, rest: _Part) -> torch.Tensor:
        share = (part.lse - rest.lse).sigmoid().masked_fill(part.lse == -torch.inf, 0)
        return part.out * share[..., None]

    return _Part(weighted(one, other) + weighted(other, one), one.lse.logaddexp(other.lse))


def _seen_positions(
    problem: AttentionProblem, sequences: Sequences, sequence: int, length: int, new: int
) -> Iterator[torch.Tensor]:
    """The positions of the keys that a sequence's `new` queries can see, a bounded number at a time."""
    entries = sequences.block_tables.shape[1]
    if not 0 <= length <= entries * problem.page_size:
        raise ArgumentError(
            f"kv_lens[{sequence}] is {length}, but block_tables has room for {entries} pages of "
            f"{problem.page_size} keys."
        )
    # Pages that the window has left may have been freed.
    oldest = max(length - new + 1 - problem.window, 0) if problem.window else 0
    at_once = max(_VALUES_AT_ONCE // (problem.kv_heads * (problem.head_size + problem.value_head_size)), 1)
    for first in range(oldest, length if new else 0, at_once):
        yield torch.arange(first, min(first + at_once, length), device=problem.device)


def paged_attention(
    problem: AttentionProblem,
    query: torch.Tensor,
    cache: Cache,
    sequences: Sequences,
    softmax_scale: float,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
) -> Any:
    _refuse_capture(query.device)
    out = query.new_zeros(*query.shape[:2], problem.value_head_size, dtype=torch.float64)
    lse = out.new_full(query.shape[:2], -torch.inf)
    starts = _query_starts(sequences, len(query))
    if sinks is not None:
        lse[: starts[-1]] = sinks
    if problem.fp8_products:
        query = fp8.dequantize(
            fp8.quantize(query, None, Operand(Format.FP8_TOKEN, problem.cache_dtype, LINEAR))
        )
    for sequence, length in enumerate(sequences.kv_lens.tolist()):
        start, end = starts[sequence : sequence + 2]
        for positions in _seen_positions(problem, sequences, sequence, length, end - start):
            history = _history(cache, sequences.block_tables[sequence], positions, sequence)
            at_once = max(_VALUES_AT_ONCE // (problem.heads * len(positions)), 1)
            for tokens in torch.arange(start, end, device=query.device).split(at_once):
                ages = (tokens + length - end)[:, None] - positions
                part = _attend(problem, query[tokens].double() * softmax_scale, history, ages, softcap)
                out[tokens], lse[tokens] = _merged(_Part(out[tokens], lse[tokens]), part)
    out = out.to(problem.dtype)
    return (out, lse.float()) if problem.returns_lse else out


class ReferenceKVWriter(KVWriter):
    def why_not(self, problem: WriteKVProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: WriteKVProblem) -> WriteKVPlan:
        return partial(write_kv, problem)


class ReferenceAttention(PagedAttention):
    features = FEATURES

    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        return []

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        return partial(paged_attention, problem)
