"""Quantizing activations to NVFP4 for a chip with no FP4 tensor cores: straight to 16-bit values."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.numerics import is_usable_scale, narrow, widen
from lowprec.backends.triton.codecs.nvfp4_encode import block_amax, block_scale, round_to_e2m1
from lowprec.backends.triton.launch import Launch, wait_for_previous_kernel
from lowprec.backends.triton.quantize.amax import bind_tensor_scale
from lowprec.binding import meta
from lowprec.formats import NVFP4_BLOCK, ceil_div
from lowprec.interfaces import QuantizeProblem
from lowprec.torch_shims import allocator

_THREADS = 128


@triton.jit(do_not_specialize=["m"])
def _round_nvfp4_kernel(
    x: tl.tensor,
    out: tl.tensor,
    global_scale: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes code * scale for TILE blocks, a thread to each. A row has BLOCKS blocks."""
    wait_for_previous_kernel(SM)
    first = tl.program_id(0).to(tl.int64) * TILE
    ahead = (first % BLOCKS).to(tl.int32) + tl.arange(0, TILE)
    row = first // BLOCKS + ahead // BLOCKS
    columns = (ahead % BLOCKS * 16)[:, None] + tl.arange(0, 8)[None, :]
    source = x + row[:, None] * row_stride + columns
    destination = out + row[:, None] * (16 * BLOCKS) + columns
    inside = (row < m)[:, None]
    low, high = tl.load(source, mask=inside, other=0.0), tl.load(source + 8, mask=inside, other=0.0)

    amax = block_amax(low, high, SM)
    g = tl.load(global_scale)
    _, scale, multiplier = block_scale(amax, g, SM)
    amax_limit = tl.where(is_usable_scale(g), float("inf"), 0.0)
    scale = tl.where(amax < amax_limit, scale, float("nan"))[:, None]
    multiplier = multiplier[:, None]
    tl.store(destination, narrow(round_to_e2m1(widen(low) * multiplier) * scale, tl.bfloat16), mask=inside)
    tl.store(
        destination + 8, narrow(round_to_e2m1(widen(high) * multiplier) * scale, tl.bfloat16), mask=inside
    )


def bind_rounding(
    x: torch.Tensor, is_static: bool, problem: QuantizeProblem
) -> Callable[[torch.Tensor, Any], tuple[torch.Tensor, torch.Tensor]]:
    """`run(x, static scale)` gives the rounded values, times their global scale, and that scale."""
    rows = as_rows(x)
    blocks = problem.k // NVFP4_BLOCK
    find_scale = None if is_static else bind_tensor_scale(rows, problem, ())
    allocate = allocator(meta(x.shape, torch.bfloat16), problem.device)
    round_values = Launch(
        _round_nvfp4_kernel,
        (ceil_div(len(rows) * blocks, _THREADS),),
        problem.target,
        dict.fromkeys(("x", "out", "global_scale")),
        m=len(rows),
        row_stride=rows.stride(0),
        BLOCKS=blocks,
        TILE=_THREADS,
        num_warps=_THREADS // problem.target.warp_size,
        enable_fp_fusion=False,
    )

    def run(x: torch.Tensor, static_scale: Any) -> tuple[torch.Tensor, torch.Tensor]:
        global_scale = static_scale if find_scale is None else find_scale(x)
        out = allocate()
        round_values(x, out, global_scale)
        return out, global_scale

    return run
