"""Launching a GEMM whose K may be split between programs. The parts are added in a fixed order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from lowprec.backends.common.operands import Activations, batch_stride
from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import Launch, wait_for_previous_kernel
from lowprec.backends.triton.support import mma_options
from lowprec.binding import meta
from lowprec.formats import ceil_div
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

_SUM_TILE = 512


class BatchStrides(NamedTuple):
    """From one batch to the next in each part of a batched GEMM, which is never split."""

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
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    size = m * n
    inside = index < size
    total = tl.load(parts + index, mask=inside)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * size + index, mask=inside)
    if bias is not None:
        total += widen(tl.load(bias + index % n))
    tl.store(out + index, narrow(total, out.dtype.element_ty), mask=inside)


def bind_tiles(
    kernel: Any,
    problem: MMProblem,
    tile: Tile,
    m: int,
    batches: tuple[int, BatchStrides] | None,
    pointers: dict[str, torch.dtype | None],
    **arguments: Any,
) -> Callable[..., None]:
    """`kernel` over all tiles. The result takes the tensors of `pointers`, then the bias and `out`.

    `batches` has the count and the strides of a batched GEMM.
    """
    n = problem.n
    count, strides = batches or (1, None)
    span = tile.slices * tile.block_k * tile.split_k
    steps = ceil_div(problem.k, span)
    multiply = Launch(
        kernel,
        (count * ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n), tile.split_k),
        problem.target,
        pointers | {"bias": None, "out": None},
        m=m,
        n=n,
        batches=strides,
        K=problem.k,
        STEPS=steps,
        RAGGED_K=steps * span != problem.k,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        SLICES=tile.slices,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **mma_options(problem.target),
        **arguments,
    )
    if tile.split_k == 1:
        return multiply
    allocate_parts = allocator(meta((tile.split_k, m, n), torch.float32), problem.device)
    add_parts = Launch(
        _sum_splits_kernel,
        (ceil_div(m * n, _SUM_TILE),),
        problem.target,
        dict.fromkeys(("parts", "bias", "out")),
        m=m,
        n=n,
        SPLITS=tile.split_k,
        TILE=_SUM_TILE,
    )

    def run(*tensors: torch.Tensor | None) -> None:
        *operands, bias, out = tensors
        parts = allocate_parts()
        multiply(*operands, None, parts)
        add_parts(parts, bias, out)

    return run


def batches_of(
    a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out: torch.Tensor
) -> tuple[int, BatchStrides] | None:
    if out.ndim != 3:
        return None
    return len(out), BatchStrides(
        a=batch_stride(a.values),
        a_scale=batch_stride(a.scale),
        w=batch_stride(w.data),
        w_scale=batch_stride(w.scale),
        w_global=batch_stride(w.global_scale),
        bias=batch_stride(bias),
        out=batch_stride(out),
        out_rows=out.stride(1),
    )
