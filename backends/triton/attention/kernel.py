"""Attention over pages of FP8 codes, or of the queries' own 16-bit type."""

import math

import triton
import triton.language as tl

from lowprec.backends.triton.attention import steps
from lowprec.backends.triton.attention.pages import Pages, codes_of
from lowprec.backends.triton.attention.scheduler import Batch, Work, keys_of_chunk, work_of_slot
from lowprec.backends.triton.attention.softmax import (
    LOG2_E,
    NO_SCORE,
    capped,
    log_sum_of,
    needs_wider_range,
    normalized,
    softmax_step,
)
from lowprec.backends.triton.attention.steps import Outputs, Query
from lowprec.backends.triton.codecs.numerics import (
    E4M3_MAX,
    decode_e4m3,
    decode_e4m3_pairs,
    encode_e4m3,
    narrow,
    quantize_along,
)
from lowprec.backends.triton.gemm.mainloop import add_dot, add_fp8_dot
from lowprec.backends.triton.launch import let_next_kernel_start, wait_for_previous_kernel

COUNTS = ["table_stride", "sequences", "tokens", "capacity", "splits"]
_LOG2_E4M3_MAX = tl.constexpr(math.log2(E4M3_MAX.value))


@triton.jit
def _fp8_step(
    scores: tl.tensor,
    v: tl.tensor,
    factor: tl.tensor,
    base: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The step's own best key gets FP8's largest probability, so that few round to zero.

    The row's sum is that of the rounded probabilities.
    """
    step_max = tl.maximum(tl.max(scores, 1) * factor, NO_SCORE)
    probs = tl.exp2(scores * factor[:, None] - step_max[:, None]) * (E4M3_MAX / 2 if FNUZ else E4M3_MAX)
    codes = encode_e4m3(probs, FNUZ, SM)
    part = add_fp8_dot(codes.to(v.dtype, bitcast=True), v, tl.zeros_like(acc), FNUZ, FNUZ, SM)
    new_base = tl.maximum(base, step_max)
    rescale = tl.exp2(base - new_base)
    share = tl.exp2(step_max - new_base)
    row_sum = row_sum * rescale + tl.sum(decode_e4m3(codes, FNUZ, SM).to(tl.float32), 1) * share
    return new_base, row_sum, acc * rescale[:, None] + part * share[:, None]


@triton.jit
def _add_values(probs: tl.tensor, v: tl.tensor, acc: tl.tensor, rescale: tl.tensor) -> tl.tensor:
    if v.dtype != probs.dtype:
        v = narrow(v.to(tl.float32), probs.dtype)
    return add_dot(probs, v, acc * rescale[:, None])


@triton.jit
def _mainloop(
    q: tl.tensor,
    factor: tl.tensor,
    softcap: tl.tensor,
    k_cache: Pages,
    v_cache: Pages,
    table: tl.tensor,
    work: Work,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    PAIRED: tl.constexpr,
    PROBS: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's base, sum and accumulator over these keys, with probabilities of the type PROBS.

    A tensor core wants two keys of V side by side, and NVIDIA transposes only 16-bit items on the way
    from shared memory. So PAIRED loads two columns as one item, and multiplies even and odd ones apart.
    """
    BLOCK_M: tl.constexpr = S.block_m
    BLOCK_N: tl.constexpr = S.block_n
    BLOCK_D: tl.constexpr = S.block_d
    QUANTIZED: tl.constexpr = k_cache.codes.dtype.element_ty.primitive_bitwidth == 8
    rows = tl.arange(0, BLOCK_M)
    lanes = tl.arange(0, BLOCK_N)
    base = tl.full((BLOCK_M,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    V_ITEMS: tl.constexpr = S.block_v // 2 if PAIRED else S.block_v
    if PAIRED:
        q, q_odd = q.reshape(BLOCK_M, BLOCK_D // 2, 2).split()
        acc_odd = tl.zeros((BLOCK_M, V_ITEMS), tl.float32)
    acc = tl.zeros((BLOCK_M, V_ITEMS), tl.float32)
    k_items = tl.arange(0, q.shape[1])
    v_items = tl.arange(0, V_ITEMS)
    if softcap is not None:
        # A capped score has its factor already.
        factor_before_cap = factor[:, None]
        factor = tl.full((BLOCK_M,), 1.0, tl.float32)
    # Pipelining the rare second pass would take registers from the first.
    STAGES: tl.constexpr = None if q.dtype == PROBS else 1

    for first in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        keys = tl.multiple_of(first, 16) + lanes
        pages = steps.pages_of_keys(k_cache, table, keys, end, S)
        present = steps.is_present(work, keys, end, S)
        k_pointers, k_inside = codes_of(k_cache, pages, keys, kv_head, present, k_items, S)
        v_pointers, v_inside = codes_of(v_cache, pages, keys, kv_head, present, v_items, S, OF_VALUES=True)
        k = tl.load(k_pointers, mask=k_inside, other=0.0)
        v = tl.load(v_pointers, mask=v_inside, other=0.0)
        if S.fp8_mma:
            scores = add_fp8_dot(q, k.T, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), S.fnuz, S.fnuz, SM)
        elif PAIRED:
            k, k_odd = decode_e4m3_pairs(k.T, S.fnuz, SM)
            scores = tl.dot(q_odd, k_odd, tl.dot(q, k))
        elif QUANTIZED:
            scores = tl.dot(q, decode_e4m3(k, S.fnuz, SM).T)
        else:
            scores = add_dot(q, k.T, tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        if softcap is not None:
            scores = capped(scores * factor_before_cap, softcap * LOG2_E)
        scores = steps.masked(scores, work, rows, first, lanes, end, S)
        if S.fp8_mma:
            base, row_sum, acc = _fp8_step(scores, v, factor, base, row_sum, acc, S.fnuz, SM)
        else:
            probs, rescale, base, row_sum = softmax_step(scores, factor, base, row_sum)
            probs = narrow(probs, PROBS)
            if PAIRED:
                v, v_odd = decode_e4m3_pairs(v, S.fnuz, SM)
                acc_odd = _add_values(probs, v_odd, acc_odd, rescale)
            elif QUANTIZED:
                v = decode_e4m3(v, S.fnuz, SM)
            acc = _add_values(probs, v, acc, rescale)

    if PAIRED:
        acc = tl.join(acc, acc_odd).reshape(BLOCK_M, S.block_v)
    if S.fp8_mma:
        # Its probabilities were stretched to FP8's range.
        base -= _LOG2_E4M3_MAX - 1 if S.fnuz else _LOG2_E4M3_MAX
    return base, row_sum, acc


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
    """One program takes a tile of rows through one chunk of a KV head's keys, dequantized in registers."""
    BLOCK_M: tl.constexpr = S.block_m
    BLOCK_D: tl.constexpr = S.block_d
    wait_for_previous_kernel(SM)
    # The last tiles of a causal sequence have the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if S.is_prefill else tl.program_id(0)
    batch = Batch(kv_lens, cu_query_lens, sequences, tokens, capacity, splits)
    kv_head = program % S.kv_heads
    factor = steps.score_factor(query, k_cache, kv_head)
    work, chunk, chunks = work_of_slot(batch, program // S.kv_heads, S)
    if chunk >= chunks:
        return
    start, end = keys_of_chunk(work, chunk, chunks, S)
    table = tables + work.sequence.to(tl.int64) * table_stride
    rows = tl.arange(0, BLOCK_M)

    q = steps.load_query(query, work, kv_head, rows, tl.arange(0, BLOCK_D), S)
    if S.fp8_mma:
        q, q_scale = quantize_along(q, 1, S.fnuz, SM)
        q = q.to(k_cache.codes.dtype.element_ty, bitcast=True)
        q_scale = q_scale.reshape(BLOCK_M)
    elif k_cache.codes.dtype.element_ty.primitive_bitwidth == 8:
        q, q_scale = steps.as_float16(q)
    else:
        q_scale = tl.full((BLOCK_M,), 1.0, tl.float32)
    factor *= q_scale

    base, row_sum, acc = _mainloop(
        q, factor, query.softcap, k_cache, v_cache, table, work, kv_head, start, end, S, PAIRED, q.dtype, SM
    )
    if q.dtype == tl.float16:  # noqa: SIM102, as this one is decided at compile time
        if needs_wider_range(acc, row_sum, work, rows, S):
            base, row_sum, acc = _mainloop(
                q,
                factor,
                query.softcap,
                k_cache,
                v_cache,
                table,
                work,
                kv_head,
                start,
                end,
                S,
                PAIRED,
                tl.bfloat16,
                SM,
            )

    if outputs.parts is not None:
        let_next_kernel_start(SM)
    v_scale = steps.result_factor(v_cache, table, work, kv_head, start, end, tl.arange(0, 128), S)
    result = normalized(acc, row_sum, v_scale)
    if outputs.lse is not None:
        # What spoils a result spoils its log-sum.
        row_sum = tl.where(v_scale == v_scale, row_sum, float("nan"))
    columns = tl.arange(0, S.block_v)
    if chunks == 1:
        if outputs.sinks is not None or outputs.lse is not None:
            log_sum = log_sum_of(base, row_sum)[:, None]
            result = steps.finish_softmax(outputs, result, log_sum, work, kv_head, rows, S)
        steps.store_result(outputs, result, work, kv_head, rows, columns, S)
    elif outputs.parts is not None:
        steps.store_part(outputs, result, base, row_sum, work, program, rows, columns, S)
