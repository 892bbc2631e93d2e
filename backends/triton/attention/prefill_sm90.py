"""Prefill attention on Hopper, in Gluon. Its portable twin is `kernel.py`.

WGMMA reads 16-bit keys and values from shared memory, and Triton waits for each one whose operand it had to
write there. Here the next operand is dequantized while a WGMMA runs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from lowprec.backends.triton.attention import steps
from lowprec.backends.triton.attention.kernel import COUNTS
from lowprec.backends.triton.attention.pages import Pages, codes_of
from lowprec.backends.triton.attention.scheduler import Batch, Work, keys_of_chunk, work_of_slot
from lowprec.backends.triton.attention.softmax import NO_SCORE, needs_wider_range, normalized, softmax_step
from lowprec.backends.triton.attention.steps import Outputs, Query
from lowprec.backends.triton.codecs.numerics import decode_e4m3
from lowprec.backends.triton.launch import wait_for_previous_kernel

_barrier = getattr(gl, "thread_barrier", None) or gl.barrier
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _fetch(
    codes: gl.shared_memory_descriptor,
    cache: Pages,
    pages: gl.tensor,
    work: Work,
    kv_head: gl.tensor,
    keys: gl.tensor,
    end: gl.tensor,
    S: gl.constexpr,
) -> None:
    columns = gl.arange(0, S.block_d, gl.SliceLayout(0, keys.type.layout.parent))
    pointers, inside = codes_of(cache, pages, keys, kv_head, steps.is_present(work, keys, end, S), columns, S)
    _async_load(codes, pointers, mask=inside)
    async_copy.commit_group()


@gluon.jit
def _await_older_fetch() -> None:
    """Its barrier also says that every warp is done with the last WGMMA's operand."""
    async_copy.wait_group(1)
    _barrier()


@gluon.jit
def _dequantize(
    codes: gl.shared_memory_descriptor,
    operand: gl.shared_memory_descriptor,
    LAYOUT: gl.constexpr,
    FNUZ: gl.constexpr,
    SM: gl.constexpr,
) -> None:
    operand.store(decode_e4m3(codes.load(LAYOUT), FNUZ, SM).to(operand.dtype))
    fence_async_shared()
    _barrier()


@gluon.jit
def _operand(ROWS: gl.constexpr, WIDTH: gl.constexpr, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [ROWS, WIDTH], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _codes(ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.SwizzledSharedLayout(64, 1, 2 if WIDTH > 64 else 1, [1, 0])
    return gl.allocate_shared_memory(gl.uint8, [ROWS, WIDTH], layout)


@gluon.jit
def _attend(
    program: gl.tensor,
    tables: gl.tensor,
    table_stride: gl.tensor,
    query: Query,
    k_cache: Pages,
    v_cache: Pages,
    outputs: Outputs,
    batch: Batch,
    S: gl.constexpr,
    PROBS: gl.constexpr,
    SM: gl.constexpr,
) -> gl.tensor:
    """Store the program's result, with probabilities of the type PROBS. True if they need a wider range."""
    BLOCK_M: gl.constexpr = S.block_m
    BLOCK_D: gl.constexpr = S.block_d
    WARPS: gl.constexpr = gl.num_warps()
    # Shorter steps keep the rare second pass from taking registers and compile time.
    BLOCK_N: gl.constexpr = S.block_n if PROBS.is_fp16() else 8 * WARPS
    # Eight lanes cover two rows of 64 codes, which the swizzle spreads over all the banks.
    CODES: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [WARPS, 1], [1, 0])
    FLOATS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [WARPS, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_N, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_D, 16])
    kv_head = program % S.kv_heads
    factor = steps.score_factor(query, k_cache, kv_head)
    work, chunk, chunks = work_of_slot(batch, program // S.kv_heads, S)
    if chunk >= chunks:
        return False
    start, end = keys_of_chunk(work, chunk, chunks, S)
    table = tables + work.sequence.to(gl.int64) * table_stride
    lanes = gl.arange(0, BLOCK_N, gl.SliceLayout(1, CODES))
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, FLOATS))
    columns = gl.arange(0, BLOCK_D, gl.SliceLayout(0, FLOATS))

    q = steps.load_query(query, work, kv_head, rows, columns, S)
    k_codes = _codes(BLOCK_N, BLOCK_D)
    v_codes = _codes(BLOCK_N, BLOCK_D)
    keys = start + lanes
    pages = steps.pages_of_keys(k_cache, table, keys, end, S)
    _fetch(k_codes, k_cache, pages, work, kv_head, keys, end, S)
    _fetch(v_codes, v_cache, pages, work, kv_head, keys, end, S)
    pages = steps.pages_of_keys(k_cache, table, keys + BLOCK_N, end, S)
    entries = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    v_scale = steps.result_factor(v_cache, table, work, kv_head, start, end, entries, S)
    q_shared = _operand(BLOCK_M, BLOCK_D, gl.float16)
    k_shared = _operand(BLOCK_N, BLOCK_D, gl.float16)
    v_shared = _operand(BLOCK_N, BLOCK_D, PROBS)
    q, q_scale = steps.as_float16(q)
    q_shared.store(q)
    _await_older_fetch()
    _dequantize(k_codes, k_shared, CODES, S.fnuz, SM)
    _fetch(k_codes, k_cache, pages, work, kv_head, keys + BLOCK_N, end, S)
    factor *= gl.convert_layout(q_scale, gl.SliceLayout(1, SCORES))
    base = gl.full([BLOCK_M], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros_like(base)
    acc = gl.zeros([BLOCK_M, BLOCK_D], gl.float32, ACC)
    score_rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, SCORES))
    score_lanes = gl.arange(0, BLOCK_N, gl.SliceLayout(0, SCORES))

    for first in range(start, end, BLOCK_N):
        _await_older_fetch()
        unset = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SCORES)
        running = warpgroup_mma(q_shared, k_shared.permute((1, 0)), unset, use_acc=False, is_async=True)
        keys = gl.multiple_of(first, 16) + BLOCK_N + lanes
        _dequantize(v_codes, v_shared, CODES, S.fnuz, SM)
        _fetch(v_codes, v_cache, pages, work, kv_head, keys, end, S)
        pages = steps.pages_of_keys(k_cache, table, keys + BLOCK_N, end, S)
        scores = warpgroup_mma_wait(0, deps=[running])
        scores = steps.masked(scores, work, score_rows, first, score_lanes, end, S)
        probs, rescale, base, row_sum = softmax_step(scores, factor, base, row_sum)
        acc *= gl.convert_layout(rescale, gl.SliceLayout(1, ACC))[:, None]
        probs = gl.convert_layout(probs.to(PROBS), gl.DotOperandLayout(0, ACC, 2))

        _await_older_fetch()
        running = warpgroup_mma(probs, v_shared, acc, is_async=True)
        _dequantize(k_codes, k_shared, CODES, S.fnuz, SM)
        _fetch(k_codes, k_cache, pages, work, kv_head, keys + BLOCK_N, end, S)
        acc, _ = warpgroup_mma_wait(0, deps=[running, probs])

    # What follows may reuse the buffers.
    async_copy.wait_group(0)
    _barrier()
    base = gl.convert_layout(base, gl.SliceLayout(1, ACC))
    row_sum = gl.convert_layout(row_sum, gl.SliceLayout(1, ACC))
    acc_rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, ACC))
    result = normalized(acc, row_sum, v_scale)
    repeats = needs_wider_range(acc, row_sum, work, acc_rows, S)
    if chunks == 1:
        rounded = gl.convert_layout(result.to(outputs.out.dtype.element_ty), FLOATS)
        steps.store_result(outputs, rounded, work, kv_head, rows, columns, S)
    elif outputs.parts is not None:
        acc_columns = gl.arange(0, BLOCK_D, gl.SliceLayout(0, ACC))
        steps.store_part(outputs, result, base, row_sum, work, program, acc_rows, acc_columns, S)
    return repeats


@gluon.jit(do_not_specialize=COUNTS)
def prefill_kernel(
    tables: gl.tensor,
    table_stride: gl.tensor,
    query: Query,
    k_cache: Pages,
    v_cache: Pages,
    outputs: Outputs,
    kv_lens: gl.tensor,
    cu_query_lens: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    splits: gl.tensor,
    S: gl.constexpr,
    PAIRED: gl.constexpr,
    SM: gl.constexpr,
) -> None:
    """One program takes a tile of rows through one chunk of keys, whose codes it fetches a step ahead."""
    wait_for_previous_kernel(SM)
    program = gl.num_programs(0) - 1 - gl.program_id(0)
    batch = Batch(kv_lens, cu_query_lens, sequences, tokens, capacity, splits)
    if _attend(program, tables, table_stride, query, k_cache, v_cache, outputs, batch, S, gl.float16, SM):
        # Knowing it for the same program, the compiler would hold the first pass's values in registers.
        program = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [program], gl.int32, False, 1)
        _attend(program, tables, table_stride, query, k_cache, v_cache, outputs, batch, S, gl.bfloat16, SM)
