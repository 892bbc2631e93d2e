"""Launching a product whose K may be split between programs. The parts are added in a fixed order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from lowprec.backends.common.operands import batch_stride
from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import launch, wait_for_previous_kernel
from lowprec.formats import ceil_div
from lowprec.interfaces import MMProblem

_SUM_TILE = 512


class BatchStrides(NamedTuple):
    """From one batch to the next in each part of a batched product, which is never split."""

    a: int
    a_scale: int
    w: int
    w_scale: int
    w_global: int
    bias: int
    out: int
    out_rows: int  # from one row to the next


@triton.jit(do_not_specialize=["m"])
def _sum_splits_kernel(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program adds TILE elements of the [SPLITS, M, N] parts, then the bias, and rounds."""
    wait_for_previous_kernel(SM)
    index, size = tl.program_id(0) * TILE + tl.arange(0, TILE), m * n
    inside = index < size
    total = tl.load(parts + index, mask=inside)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * size + index, mask=inside)
    if bias is not None:
        total += widen(tl.load(bias + index % n))
    tl.store(out + index, narrow(total, out.dtype.element_ty), mask=inside)


def launch_product(
    kernel: Any,
    problem: MMProblem,
    tile: Tile,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    batched_parts: tuple[torch.Tensor | None, ...],
    a: torch.Tensor,
    *operands: Any,
    **constants: Any,
) -> torch.Tensor:
    """Run `kernel(a, *operands, bias, out, m, n, batches, ...)` over all tiles, and return the result.

    `batched_parts` are the operands that BatchStrides names between `a` and `bias`.
    """
    m, n, whole = a.shape[-2], problem.n, tile.splits == 1
    bias = None if bias is None else bias.contiguous()
    out = a.new_empty((*a.shape[:-1], n), dtype=problem.out_dtype) if out is None else out
    programs, batches = ceil_div(m, tile.tokens) * ceil_div(n, tile.channels), None
    if problem.batched:
        programs *= len(a)
        batches = BatchStrides._make((*map(batch_stride, (a, *batched_parts, bias, out)), out.stride(1)))
    parts = out if whole else a.new_empty((tile.splits, m, n), dtype=torch.float32)
    span = tile.slices * tile.depth
    steps = ceil_div(problem.k, span * tile.splits)
    launch(
        kernel,
        (programs, tile.splits),
        problem.target,
        *(a, *operands, bias if whole else None, parts, m, n, batches),
        K=problem.k,
        STEPS=steps,
        RAGGED=steps * span * tile.splits != problem.k,
        TOKENS=tile.tokens,
        CHANNELS=tile.channels,
        DEPTH=tile.depth,
        SLICES=tile.slices,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **constants,
    )
    if not whole:
        grid = (ceil_div(m * n, _SUM_TILE),)
        launch(_sum_splits_kernel, grid, problem.target, parts, bias, out, m, n, tile.splits, _SUM_TILE)
    return out
