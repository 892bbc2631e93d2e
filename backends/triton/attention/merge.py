"""Merging the chunks of a long context, in a fixed order."""

import triton
import triton.language as tl

from lowprec.backends.triton.attention.kernel import COUNTS
from lowprec.backends.triton.attention.scheduler import Batch, slots_of_tile, work_of_tile
from lowprec.backends.triton.attention.softmax import NO_SCORE
from lowprec.backends.triton.attention.steps import Outputs, finish_softmax, store_result
from lowprec.backends.triton.launch import wait_for_previous_kernel


@triton.jit(do_not_specialize=COUNTS)
def merge_kernel(
    kv_lens: tl.tensor,
    cu_query_lens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    outputs: Outputs,
    S: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program merges BLOCK_M by BLOCK_D values of a tile, BLOCK_CHUNKS parts at a time, each by its sum.

    Its rows run on from one KV head to the next.
    """
    COLUMN_TILES: tl.constexpr = (S.value_size + BLOCK_D - 1) // BLOCK_D
    LINES: tl.constexpr = S.kv_heads * S.valid_rows
    batch = Batch(kv_lens, cu_query_lens, sequences, tokens, capacity, splits)
    tile = tl.program_id(0)
    work = work_of_tile(batch, tile, S)
    first, chunks = slots_of_tile(batch, tile, work, S)
    # The lengths were ready, since the kernel before this one waited for them.
    wait_for_previous_kernel(SM)
    if chunks <= 1:
        return
    lines = tl.program_id(1) // COLUMN_TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) % COLUMN_TILES * BLOCK_D + tl.arange(0, BLOCK_D)
    rows = tl.where(lines < LINES, lines % S.valid_rows, work.rows)
    real = (work.first_row + rows < work.rows)[None, :, None]

    row_max = tl.full((BLOCK_M, 1), NO_SCORE, tl.float32)
    row_sum = tl.zeros((BLOCK_M, 1), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for done in range(0, chunks, BLOCK_CHUNKS):
        chunk = (done + tl.arange(0, BLOCK_CHUNKS))[:, None, None]
        places = (first + chunk).to(tl.int64) * LINES + lines[None, :, None]
        written = real & (chunk < chunks)
        log_sums = tl.load(outputs.log_sums + places, mask=written, other=NO_SCORE)
        parts = outputs.parts + places * S.value_size + columns[None, None, :]
        values = tl.load(parts, mask=written & (columns < S.value_size)[None, None, :], other=0.0)
        new_max = tl.maximum(row_max, tl.max(log_sums, 0))
        weights = tl.exp2(log_sums - new_max[None, :, :])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale + tl.sum(values * weights, 0)
    result = acc / row_sum
    if outputs.sinks is not None or outputs.lse is not None:
        log_sum = row_max + tl.log2(row_sum)
        result = finish_softmax(outputs, result, log_sum, work, lines // S.valid_rows, rows, S)
    store_result(outputs, result, work, lines // S.valid_rows, rows, columns, S)
