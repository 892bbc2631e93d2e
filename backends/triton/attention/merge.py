"""Merging the chunks of a long context, in a fixed order."""

import triton
import triton.language as tl

from lowprec.backends.triton.attention.kernel import COUNTS
from lowprec.backends.triton.attention.scheduler import Batch, slots_of_tile, work_of_tile
from lowprec.backends.triton.attention.steps import NO_SCORE, Outputs, store_result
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
    CHUNKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program merges HEIGHT by COLUMNS values of a tile, CHUNKS parts at a time, each by its sum.

    Its rows run on from one KV head to the next.
    """
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (S.head_size + COLUMNS - 1) // COLUMNS
    LINES: tl.constexpr = S.kv_heads * S.kept
    batch, tile = Batch(kv_lens, cu_query_lens, sequences, tokens, capacity, splits), tl.program_id(0)
    work = work_of_tile(batch, tile, S)
    first, chunks = slots_of_tile(batch, tile, work, S)
    if chunks <= 1:
        return
    lines = tl.program_id(1) // ACROSS * HEIGHT + tl.arange(0, HEIGHT)
    columns = tl.program_id(1) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.where(lines < LINES, lines % S.kept, work.rows)
    real = (work.first_row + rows < work.rows)[None, :, None]

    top, total = tl.full((HEIGHT, 1), NO_SCORE, tl.float32), tl.zeros((HEIGHT, 1), tl.float32)
    sums = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for done in range(0, chunks, CHUNKS):
        chunk = (done + tl.arange(0, CHUNKS))[:, None, None]
        places, written = (first + chunk).to(tl.int64) * LINES + lines[None, :, None], real & (chunk < chunks)
        logs = tl.load(outputs.log_sums + places, mask=written, other=NO_SCORE)
        parts = outputs.parts + places * S.head_size + columns[None, None, :]
        values = tl.load(parts, mask=written & (columns < S.head_size)[None, None, :], other=0.0)
        new_top = tl.maximum(top, tl.max(logs, 0))
        weights, fade, top = tl.exp2(logs - new_top[None, :, :]), tl.exp2(top - new_top), new_top
        total, sums = total * fade + tl.sum(weights, 0), sums * fade + tl.sum(values * weights, 0)
    store_result(outputs, sums / total, work, lines // S.kept, rows, columns, S)
