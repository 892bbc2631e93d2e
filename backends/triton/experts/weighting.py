"""The routing weights: on the way into the experts, or in the sum of a token's slots."""

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.launch import Launch, tile_columns, wait_for_previous_kernel
from lowprec.formats import ceil_div
from lowprec.interfaces import MoEProblem

_WIDEST_TILE = 1024
_VALUES_PER_THREAD = 8


@triton.jit(do_not_specialize=["experts"])
def _weigh_kernel(
    source: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    source_stride: tl.tensor,
    experts: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUMS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program takes COLUMNS values of one token through its slots, in order. `weights` may be None.

    With SUMS, `source` has a row for each slot and `out` one for each token. Without, it is the other way.
    """
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < HIDDEN
    total = tl.zeros((COLUMNS,), tl.float32)
    for index in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 16)):
        slot = token * TOP_K + index
        values = widen(
            tl.load(source + (slot if SUMS else token) * source_stride + columns, mask=inside, other=0.0)
        )
        if weights is not None:
            expert = tl.load(ids + slot)
            values = tl.where(
                (expert >= 0) & (expert < experts), values * widen(tl.load(weights + slot)), 0.0
            )
        if SUMS:
            total += values
        else:
            tl.store(out + slot * HIDDEN + columns, narrow(values, out.dtype.element_ty), mask=inside)
    if SUMS:
        tl.store(out + token * HIDDEN + columns, narrow(total, out.dtype.element_ty), mask=inside)


def bind_weighing(problem: MoEProblem, tokens: int, source: torch.Tensor, sums: bool) -> Launch:
    """A call takes `source`, the ids, the weights or None, and `out`."""
    hidden = source.shape[1]
    columns = tile_columns(hidden, _WIDEST_TILE)
    return Launch(
        _weigh_kernel,
        (tokens * ceil_div(hidden, columns),),
        problem.target,
        dict.fromkeys(("source", "ids", "weights", "out")),
        source_stride=source.stride(0),
        experts=problem.down.experts,
        HIDDEN=hidden,
        TOP_K=problem.top_k,
        COLUMNS=columns,
        SUMS=sums,
        num_warps=max(columns // _VALUES_PER_THREAD // problem.target.warp_size, 1),
        enable_fp_fusion=False,
    )
