"""Quantizing activations to NVFP4 for a chip with no FP4 unit: straight to what its 16-bit unit reads."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.common.operands import Activations
from lowprec.backends.triton.codecs.numerics import is_usable_scale, narrow, widen
from lowprec.backends.triton.codecs.nvfp4_encode import block_amax, block_scale, round_to_e2m1
from lowprec.backends.triton.launch import launch, wait_for_previous_kernel
from lowprec.backends.triton.quantize.amax import tensor_scale
from lowprec.formats import NVFP4_BLOCK, ceil_div
from lowprec.interfaces import QuantizeProblem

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
    row, columns = (
        first // BLOCKS + ahead // BLOCKS,
        (ahead % BLOCKS * 16)[:, None] + tl.arange(0, 8)[None, :],
    )
    source, destination = (
        x + row[:, None] * row_stride + columns,
        out + row[:, None] * (16 * BLOCKS) + columns,
    )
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


def round_activations(x: torch.Tensor, given: torch.Tensor | None, problem: QuantizeProblem) -> Activations:
    rows, blocks = as_rows(x), problem.k // NVFP4_BLOCK
    global_scale = tensor_scale(rows, problem) if given is None else given
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    launch(
        _round_nvfp4_kernel,
        (ceil_div(len(rows) * blocks, _THREADS),),
        problem.target,
        *(rows, out, global_scale, len(rows), rows.stride(0), blocks, _THREADS),
        num_warps=_THREADS // problem.target.warp_size,
        enable_fp_fusion=False,
    )
    return Activations(out, global_scale, divides=True)
