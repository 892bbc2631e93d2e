"""Wide attention tiles on Hopper, in Gluon. Its portable twin is `kernel.py`.

The matrix unit reads 16-bit keys and values from shared memory, and Triton waits for each product whose
operand it had to write there. Here the next operand is decoded while a product runs.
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
from lowprec.backends.triton.attention.steps import NO_SCORE, Outputs, Query
from lowprec.backends.triton.codecs.numerics import decode_e4m3
from lowprec.backends.triton.launch import wait_for_previous_kernel

_barrier = getattr(gl, "thread_barrier", None) or gl.barrier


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
    columns = gl.arange(0, S.width, gl.SliceLayout(0, keys.type.layout.parent))
    pointers, inside = codes_of(cache, pages, keys, kv_head, steps.is_present(work, keys, end, S), columns, S)
    async_copy.async_copy_global_to_shared(codes, pointers, mask=inside)
    async_copy.commit_group()


@gluon.jit
def _await_older_fetch() -> None:
    """Its barrier also says that every warp is done with the last product's operand."""
    async_copy.wait_group(1)
    _barrier()


@gluon.jit
def _decode(
    codes: gl.shared_memory_descriptor,
    operand: gl.shared_memory_descriptor,
    LAYOUT: gl.constexpr,
    FNUZ: gl.constexpr,
    SM: gl.constexpr,
) -> None:
    operand.store(decode_e4m3(codes.load(LAYOUT), FNUZ, SM))
    fence_async_shared()
    _barrier()


@gluon.jit
def _operand(ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float16, [ROWS, WIDTH], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _codes(ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.SwizzledSharedLayout(64, 1, 2 if WIDTH > 64 else 1, [1, 0])
    return gl.allocate_shared_memory(gl.uint8, [ROWS, WIDTH], layout)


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
    ROWS: gl.constexpr = S.rows
    KEYS: gl.constexpr = S.keys
    WIDTH: gl.constexpr = S.width
    WARPS: gl.constexpr = gl.num_warps()
    # Eight lanes cover two rows of 64 codes, which the swizzle spreads over all the banks.
    CODES: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [WARPS, 1], [1, 0])
    FLOATS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [WARPS, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, WIDTH, 16])
    wait_for_previous_kernel(SM)
    program = gl.num_programs(0) - 1 - gl.program_id(0)
    batch, kv_head = Batch(kv_lens, cu_query_lens, sequences, tokens, capacity, splits), program % S.kv_heads
    factor = steps.score_factor(query, k_cache, kv_head)
    work, chunk, chunks = work_of_slot(batch, program // S.kv_heads, S)
    if chunk >= chunks:
        return
    start, end = keys_of_chunk(work, chunk, chunks, S)
    table = tables + work.sequence.to(gl.int64) * table_stride
    lanes = gl.arange(0, KEYS, gl.SliceLayout(1, CODES))
    rows, columns = (
        gl.arange(0, ROWS, gl.SliceLayout(1, FLOATS)),
        gl.arange(0, WIDTH, gl.SliceLayout(0, FLOATS)),
    )

    q = steps.load_query(query, work, kv_head, rows, columns, S)
    k_codes, v_codes = _codes(KEYS, WIDTH), _codes(KEYS, WIDTH)
    keys = start + lanes
    pages = steps.pages_of_keys(k_cache, table, keys, end, S)
    _fetch(k_codes, k_cache, pages, work, kv_head, keys, end, S)
    _fetch(v_codes, v_cache, pages, work, kv_head, keys, end, S)
    pages = steps.pages_of_keys(k_cache, table, keys + KEYS, end, S)
    entries = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    scale = steps.result_factor(v_cache, table, work, kv_head, start, end, entries, S)
    q_shared, k_shared, v_shared = _operand(ROWS, WIDTH), _operand(KEYS, WIDTH), _operand(KEYS, WIDTH)
    q, unit = steps.as_float16(q)
    q_shared.store(q)
    _await_older_fetch()
    _decode(k_codes, k_shared, CODES, S.fnuz, SM)
    _fetch(k_codes, k_cache, pages, work, kv_head, keys + KEYS, end, S)
    factor *= gl.convert_layout(unit, gl.SliceLayout(1, SCORES))
    top = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
    total, sums = gl.zeros_like(top), gl.zeros([ROWS, WIDTH], gl.float32, SUMS)
    score_rows = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    score_lanes = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))

    for first in range(start, end, KEYS):
        _await_older_fetch()
        unset = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        running = warpgroup_mma(q_shared, k_shared.permute((1, 0)), unset, use_acc=False, is_async=True)
        keys = gl.multiple_of(first, 16) + KEYS + lanes
        _decode(v_codes, v_shared, CODES, S.fnuz, SM)
        _fetch(v_codes, v_cache, pages, work, kv_head, keys, end, S)
        pages = steps.pages_of_keys(k_cache, table, keys + KEYS, end, S)
        scores = steps.masked(
            warpgroup_mma_wait(0, deps=[running]), work, score_rows, first, score_lanes, end, S
        )
        weights, fade, top, total = steps.softmax_step(scores, factor, top, total)
        sums *= gl.convert_layout(fade, gl.SliceLayout(1, SUMS))[:, None]
        weights = gl.convert_layout(weights.to(gl.float16), gl.DotOperandLayout(0, SUMS, 2))

        _await_older_fetch()
        running = warpgroup_mma(weights, v_shared, sums, is_async=True)
        _decode(k_codes, k_shared, CODES, S.fnuz, SM)
        _fetch(k_codes, k_cache, pages, work, kv_head, keys + KEYS, end, S)
        sums, _ = warpgroup_mma_wait(0, deps=[running, weights])

    async_copy.wait_group(0)
    top, total = (
        gl.convert_layout(top, gl.SliceLayout(1, SUMS)),
        gl.convert_layout(total, gl.SliceLayout(1, SUMS)),
    )
    result = sums * (scale / gl.where(total == 0, 1.0, total))[:, None]
    if chunks == 1:
        rounded = gl.convert_layout(result.to(outputs.out.dtype.element_ty), FLOATS)
        steps.store_result(outputs, rounded, work, kv_head, rows, columns, S)
    elif outputs.parts is not None:
        sum_rows, sum_columns = (
            gl.arange(0, ROWS, top.type.layout),
            gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS)),
        )
        steps.store_part(outputs, result, top, total, work, program, sum_rows, sum_columns, S)
