"""Attention over pages of FP8 codes, or of the queries' own 16-bit type."""

import triton
import triton.language as tl

from lowprec.backends.triton.attention import steps
from lowprec.backends.triton.attention.pages import Pages, codes_of
from lowprec.backends.triton.attention.scheduler import Batch, keys_of_chunk, work_of_slot
from lowprec.backends.triton.attention.steps import NO_SCORE, Outputs, Query
from lowprec.backends.triton.codecs.numerics import (
    E4M3_MAX,
    decode_e4m3,
    decode_e4m3_pairs,
    encode_e4m3,
    narrow,
    quantize_along,
)
from lowprec.backends.triton.gemm.mainloop import add_fp8_product, add_product
from lowprec.backends.triton.launch import wait_for_previous_kernel

COUNTS = ["table_stride", "sequences", "tokens", "capacity", "splits"]


@triton.jit
def _fp8_step(
    scores: tl.tensor,
    v: tl.tensor,
    factor: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The step's own best key gets FP8's largest weight, so that few round to zero.

    The total is that of the rounded weights.
    """
    best = tl.maximum(tl.max(scores, 1) * factor, NO_SCORE)
    weights = tl.exp2(scores * factor[:, None] - best[:, None]) * (E4M3_MAX / 2 if FNUZ else E4M3_MAX)
    codes, new_top = encode_e4m3(weights, FNUZ, SM), tl.maximum(top, best)
    part = add_fp8_product(codes.to(v.dtype, bitcast=True), v, tl.zeros_like(sums), FNUZ, FNUZ, SM)
    fade, share = tl.exp2(top - new_top), tl.exp2(best - new_top)
    total = total * fade + tl.sum(decode_e4m3(codes, FNUZ, SM).to(tl.float32), 1) * share
    return new_top, total, sums * fade[:, None] + part * share[:, None]


@triton.jit(do_not_specialize=COUNTS)
def attention_kernel(
    tables: tl.tensor,
    table_stride: tl.tensor,
    query: Query,
    k_cache: Pages,
    v_cache: Pages,
    outputs: Outputs,
    kv_lens: tl.tensor,
    cu_query_lens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    PAIRED: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program takes a tile of rows through one chunk of one KV head's keys, decoding them in registers.

    A matrix unit wants two keys of V side by side, and NVIDIA transposes only 16-bit items on the way
    from shared memory. So PAIRED loads two columns as one item, and multiplies even and odd ones apart.
    """
    ROWS: tl.constexpr = S.rows
    KEYS: tl.constexpr = S.keys
    WIDTH: tl.constexpr = S.width
    FLOATS: tl.constexpr = k_cache.codes.dtype.element_ty.primitive_bitwidth == 16
    wait_for_previous_kernel(SM)
    # The last tiles of a causal sequence have the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if S.leaves else tl.program_id(0)
    batch, kv_head = Batch(kv_lens, cu_query_lens, sequences, tokens, capacity, splits), program % S.kv_heads
    factor = steps.score_factor(query, k_cache, kv_head)
    work, chunk, chunks = work_of_slot(batch, program // S.kv_heads, S)
    if chunk >= chunks:
        return
    start, end = keys_of_chunk(work, chunk, chunks, S)
    table = tables + work.sequence.to(tl.int64) * table_stride
    rows, lanes, columns = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, WIDTH)

    q = steps.load_query(query, work, kv_head, rows, columns, S)
    scale = steps.result_factor(v_cache, table, work, kv_head, start, end, tl.arange(0, 128), S)
    if S.fp8_products:
        q, unit = quantize_along(q, 1, S.fnuz, SM)
        q, unit = q.to(k_cache.codes.dtype.element_ty, bitcast=True), unit.reshape(ROWS)
    elif FLOATS:
        unit = tl.full((ROWS,), 1.0, tl.float32)
    else:
        q, unit = steps.as_float16(q)
    factor *= unit
    top, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if PAIRED:
        q, q_odd = q.reshape(ROWS, WIDTH // 2, 2).split()
        sums_odd = tl.zeros(q.shape, tl.float32)
    sums, items = tl.zeros(q.shape, tl.float32), tl.arange(0, q.shape[1])

    for first in range(start, end, KEYS):
        keys = tl.multiple_of(first, 16) + lanes
        pages, present = (
            steps.pages_of_keys(k_cache, table, keys, end, S),
            steps.is_present(work, keys, end, S),
        )
        k, inside = codes_of(k_cache, pages, keys, kv_head, present, items, S)
        v, _ = codes_of(v_cache, pages, keys, kv_head, present, items, S)
        k, v = tl.load(k, mask=inside, other=0.0), tl.load(v, mask=inside, other=0.0)
        if S.fp8_products:
            scores = add_fp8_product(q, k.T, tl.zeros((ROWS, KEYS), tl.float32), S.fnuz, S.fnuz, SM)
        elif FLOATS:
            scores = add_product(q, k.T, tl.zeros((ROWS, KEYS), tl.float32))
        elif PAIRED:
            k, k_odd = decode_e4m3_pairs(k.T, S.fnuz, SM)
            scores = tl.dot(q_odd, k_odd, tl.dot(q, k))
        else:
            scores = tl.dot(q, decode_e4m3(k, S.fnuz, SM).T)
        scores = steps.masked(scores, work, rows, first, lanes, end, S)
        if S.fp8_products:
            top, total, sums = _fp8_step(scores, v, factor, top, total, sums, S.fnuz, SM)
        else:
            weights, fade, top, total = steps.softmax_step(scores, factor, top, total)
            weights = narrow(weights, q.dtype)
            if PAIRED:
                v, v_odd = decode_e4m3_pairs(v, S.fnuz, SM)
                sums_odd = tl.dot(weights, v_odd, sums_odd * fade[:, None])
            elif not FLOATS:
                v = decode_e4m3(v, S.fnuz, SM)
            sums = add_product(weights, v, sums * fade[:, None])

    if PAIRED:
        sums = tl.join(sums, sums_odd).reshape(ROWS, WIDTH)
    result = sums * (scale / tl.where(total == 0, 1.0, total))[:, None]
    if chunks == 1:
        steps.store_result(outputs, result, work, kv_head, rows, columns, S)
    elif outputs.parts is not None:
        steps.store_part(outputs, result, top, total, work, program, rows, columns, S)
