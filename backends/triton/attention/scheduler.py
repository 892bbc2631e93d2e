"""Which queries and keys an attention program takes, worked out on the device from the lengths.

A row is one query head of one token. The rows of a sequence that share a KV head are cut into tiles, and
the keys that a tile sees into chunks. Each chunk has a slot, which is one program for each KV head.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl


@dataclass(frozen=True)
class Shape:
    """What an attention kernel is compiled for."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int  # the values' head size
    page_size: int
    causal: bool
    window: int | None
    fnuz: bool
    fp8_mma: bool  # both GEMMs run on FP8 tensor cores
    block_m: int  # the rows of a tile
    block_n: int  # the keys of one step
    block_d: int  # the head size, padded
    block_v: int  # the value size, padded
    valid_rows: int  # the rows of a tile that can be real
    min_chunk: int
    # A decode launch has one tile for each sequence that fits in one. The prefill launch takes the rest,
    # and a batch's only sequence, which saves the other launch.
    is_prefill: bool
    min_query_rows: int
    # Up to this many sequences share `splits` slots by their lengths. With None, each tile has `splits`.
    max_balanced_sequences: int | None


class Batch(NamedTuple):
    kv_lens: tl.tensor
    cu_query_lens: tl.tensor  # None for decode
    sequences: tl.tensor
    tokens: tl.tensor
    capacity: tl.tensor  # the keys that one row of the block tables has room for
    splits: tl.tensor


class Work(NamedTuple):
    sequence: tl.tensor
    first_token: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor  # of the whole sequence
    history: tl.tensor  # the keys before the sequence's first query
    first_key: tl.tensor
    end_key: tl.tensor
    span: tl.tensor  # the keys to go through; 0 only if the tile is not this launch's
    is_bad: tl.tensor  # the length or the queries are out of range


@triton.jit
def _first_token(batch: Batch, sequence: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(batch.cu_query_lens + sequence), 0), batch.tokens).to(tl.int32)


@triton.jit
def _first_tile(batch: Batch, sequence: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """One spare tile for each sequence lets it start without a sum over those before it."""
    return _first_token(batch, sequence) * S.group // S.block_m + sequence


@triton.jit
def work_of_tile(batch: Batch, tile: tl.tensor, S: tl.constexpr) -> Work:
    zero = 0 * tile
    sequence = tile
    first_row = zero
    if S.is_prefill:
        sequence = zero
        above = zero + batch.sequences
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = _first_tile(batch, middle, S) <= tile
            sequence = tl.where(reached, middle, sequence)
            above = tl.where(reached, above, middle)
        first_row = tl.maximum(tile - _first_tile(batch, sequence, S), 0) * S.block_m
    if batch.cu_query_lens is None:
        first_token = sequence
        tokens = zero + 1
        is_bad = zero != 0
    else:
        first_token = _first_token(batch, sequence)
        tokens = _first_token(batch, sequence + 1) - first_token
        starts = batch.cu_query_lens + sequence
        floor = tl.maximum(tl.load(starts - tl.minimum(sequence, 1)), 0)
        is_bad = (tl.load(starts) < floor) | (tl.load(starts + 1) > batch.tokens)
    rows = tokens * S.group
    fits = (rows >= S.min_query_rows) | (batch.sequences == 1) if S.is_prefill else rows <= S.block_m
    is_ours = (first_row < rows) & fits

    length = tl.load(batch.kv_lens + sequence)
    is_bad |= (length < 0) | (length > batch.capacity)
    end_key = tl.where(is_bad, 0, length).to(tl.int32)
    history = end_key - tokens
    first_key = zero
    if S.causal:
        end_key = tl.minimum(end_key, history + (first_row + S.block_m - 1) // S.group + 1)
    if S.window is not None:
        first_key = tl.maximum(history + first_row // S.group + 1 - S.window, 0)
    span = tl.where(is_ours, tl.maximum(end_key - (first_key & -16), 1), 0)
    return Work(sequence, first_token, first_row, rows, history, first_key, end_key, span, is_bad)


@triton.jit
def _balanced_chunks(batch: Batch, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence and its count of chunks. They add up to no more than `splits` + `sequences`."""
    index = tl.arange(0, S.max_balanced_sequences)
    spans = work_of_tile(batch, tl.minimum(index, batch.sequences - 1), S).span
    spans = tl.where(index < batch.sequences, spans, 0)
    # An integer sum and an exact quotient, so that every kernel gets the same counts.
    all_keys = tl.maximum(tl.sum(spans.to(tl.int64)), 1)
    chunks_per_key = tl.div_rn(batch.splits.to(tl.float32), all_keys.to(tl.float32))
    chunks_per_key = tl.minimum(chunks_per_key, 1 / S.min_chunk)
    chunks = tl.fma(spans.to(tl.float32), chunks_per_key, 0.01).to(tl.int32)
    return index, tl.where(spans > 0, tl.maximum(chunks, 1), 0)


@triton.jit
def slots_of_tile(batch: Batch, tile: tl.tensor, work: Work, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first slot of a tile, and how many it has."""
    if S.max_balanced_sequences is not None:
        index, counts = _balanced_chunks(batch, S)
        first = tl.sum(tl.where(index < tile, counts, 0))
        count = tl.sum(tl.where(index == tile, counts, 0))
    else:
        count = tl.minimum(tl.maximum(work.span // S.min_chunk, 1), batch.splits)
        first = tile * batch.splits
        count = tl.where(work.span > 0, count, 0)
    return first, count


@triton.jit
def work_of_slot(batch: Batch, slot: tl.tensor, S: tl.constexpr) -> tuple[Work, tl.tensor, tl.tensor]:
    """The slot's tile, which of its chunks it has, and how many there are. Spare slots are past the last."""
    if S.max_balanced_sequences is not None:
        _, counts = _balanced_chunks(batch, S)
        tile = tl.minimum(tl.sum((tl.cumsum(counts) <= slot).to(tl.int32)), batch.sequences - 1)
    else:
        tile = slot // batch.splits
    work = work_of_tile(batch, tile, S)
    first, count = slots_of_tile(batch, tile, work, S)
    return work, slot - first, count


@triton.jit
def keys_of_chunk(
    work: Work, chunk: tl.tensor, chunks: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its start, a multiple of 16, and its end."""
    size = (work.span + chunks * S.block_n - 1) // (chunks * S.block_n) * S.block_n
    start = (work.first_key & -16) + chunk * size
    return start, tl.minimum(start + size, work.end_key)


@triton.jit
def token_and_head(
    work: Work, row: tl.tensor, kv_head: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of a row of the tile."""
    row += work.first_row
    token = work.first_token + row // S.group
    head = kv_head * S.group + row % S.group
    return token.to(tl.int64), head.to(tl.int64)
