"""The steps that the attention kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowprec.backends.triton.attention.pages import Pages, scale_of
from lowprec.backends.triton.attention.scheduler import Work, token_and_head
from lowprec.backends.triton.attention.softmax import LOG2_E, NO_SCORE, log_sum_of, with_sink
from lowprec.backends.triton.codecs.numerics import finite_magnitude, narrow, widen


class Query(NamedTuple):
    data: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    softmax_scale: tl.tensor
    softcap: tl.tensor  # or None


class Outputs(NamedTuple):
    """A tile with one chunk goes to `out`, and any other to the parts, to be merged."""

    out: tl.tensor
    parts: tl.tensor  # [slots, KV heads, valid rows, value size], or None
    log_sums: tl.tensor  # the same, less the last
    sinks: tl.tensor  # [heads], or None
    lse: tl.tensor  # [tokens, heads], or None


@triton.jit
def load_query(
    query: Query, work: Work, kv_head: tl.tensor, rows: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    token, head = token_and_head(work, rows, kv_head, S)
    starts = query.data + token * query.token_stride + head * query.head_stride
    inside = (work.first_row + rows < work.rows)[:, None] & (columns < S.head_size)[None, :]
    return tl.load(starts[:, None] + columns[None, :], mask=inside, other=0.0)


@triton.jit
def as_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row over a power of two that takes it to the top of float16's range, and that power."""
    amax = tl.max(finite_magnitude(q), 1)
    binade = (amax.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    unit = tl.maximum(binade, 2.0**-60) * 2.0**-14
    inverse = (0x7F000000 - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return (widen(q) * inverse[:, None]).to(tl.float16), unit


@triton.jit
def score_factor(query: Query, k_cache: Pages, kv_head: tl.tensor) -> tl.tensor:
    """What takes a dot product with the codes of a key to an exponent of two."""
    return scale_of(k_cache, kv_head) * query.softmax_scale * LOG2_E


@triton.jit
def pages_of_keys(
    cache: Pages, table: tl.tensor, keys: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Always inside the cache; `result_factor` reports those that were not."""
    last = tl.maximum(end - 1, 0).to(tl.uint32) // S.page_size
    pages = tl.load(table + tl.minimum(keys.to(tl.uint32) // S.page_size, last))
    return tl.minimum(pages.to(tl.uint32), tl.cast(cache.page_count - 1, tl.uint32))


@triton.jit
def is_present(work: Work, keys: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The other slots may hold anything, NaN too, and are never read."""
    present = keys < end
    if S.window is not None:
        present &= keys >= work.first_key
    return present


@triton.jit
def masked(
    scores: tl.tensor,
    work: Work,
    rows: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The scores of keys `first + lanes`, with -inf where a row may not look. Most steps have none."""
    top_position = work.history + work.first_row // S.group
    has_edge = first + lanes.shape[0] > (tl.minimum(end, top_position + 1) if S.causal else end)
    if S.window is not None:
        has_edge |= first <= work.history + (work.first_row + S.block_m - 1) // S.group - S.window
    if has_edge:
        positions = (work.history + (work.first_row + rows) // S.group - first)[:, None]
        visible_keys = tl.minimum(positions + 1, end - first) if S.causal else end - first
        visible = lanes[None, :] < visible_keys
        if S.window is not None:
            visible &= lanes[None, :] > positions - S.window
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def result_factor(
    v_cache: Pages,
    table: tl.tensor,
    work: Work,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    lanes: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The values' scale, or NaN if the length or a page of these keys is out of range."""
    start = tl.maximum(start, work.first_key)
    bad = 0 * lanes
    entry = start // S.page_size
    last = tl.where(start < end, (end - 1) // S.page_size, -1)
    while entry <= last:
        pages = tl.load(table + tl.minimum(entry + lanes, last))
        bad |= ((pages < 0) | (pages >= v_cache.page_count)).to(tl.int32)
        entry += lanes.shape[0]
    return tl.where(work.is_bad | (tl.max(bad) > 0), float("nan"), scale_of(v_cache, kv_head))


@triton.jit
def finish_softmax(
    outputs: Outputs,
    result: tl.tensor,
    log_sum: tl.tensor,
    work: Work,
    kv_head: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The result over all of a row's keys, with its sink. This also stores the log-sum, which is a column."""
    token, head = token_and_head(work, rows, kv_head, S)
    real = (work.first_row + rows < work.rows)[:, None]
    if outputs.sinks is not None:
        sink = widen(tl.load(outputs.sinks + head[:, None], mask=real, other=0.0))
        share, log_sum = with_sink(log_sum, sink * LOG2_E)
        result *= share
    if outputs.lse is not None:
        lse = tl.where(log_sum <= NO_SCORE, float("-inf"), log_sum * (1 / LOG2_E))
        tl.store(outputs.lse + (token * (S.kv_heads * S.group) + head)[:, None], lse, mask=real)
    return result


@triton.jit
def store_result(
    outputs: Outputs,
    result: tl.tensor,
    work: Work,
    kv_head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> None:
    token, head = token_and_head(work, rows, kv_head, S)
    starts = outputs.out + (token * (S.kv_heads * S.group) + head) * S.value_size
    inside = (work.first_row + rows < work.rows)[:, None] & (columns < S.value_size)[None, :]
    tl.store(starts[:, None] + columns[None, :], narrow(result, outputs.out.dtype.element_ty), mask=inside)


@triton.jit
def store_part(
    outputs: Outputs,
    result: tl.tensor,
    base: tl.tensor,
    row_sum: tl.tensor,
    work: Work,
    program: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> None:
    places = program.to(tl.int64) * S.valid_rows + rows
    real = work.first_row + rows < work.rows
    inside = real[:, None] & (columns < S.value_size)[None, :]
    tl.store(outputs.parts + places[:, None] * S.value_size + columns[None, :], result, mask=inside)
    tl.store(outputs.log_sums + places, log_sum_of(base, row_sum), mask=real)
