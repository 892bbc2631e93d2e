"""NVFP4 by NVFP4 on Blackwell's FP4 unit."""

from typing import Any

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import dense
from lowprec.backends.common.operands import readable, row_stride
from lowprec.backends.triton.codecs.nvfp4_decode import load_block_scales
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.split_k import launch_product
from lowprec.backends.triton.gemm.tiles import fp4_unit_tile
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.interfaces import MMPlan, MMProblem
from lowprec.tensor import QuantizedTensor


@triton.jit
def _load(
    data: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    codes = mainloop.load_rows(data + rows * (K // 2), rows < count, step, DEPTH // 2, K // 2, RAGGED)
    real = tl.minimum(rows, count - 1)
    scales = load_block_scales(scale, real, step * (DEPTH // 16), DEPTH // 16, K // 16, RAGGED, LAYOUT)
    return codes, scales.to(tl.float8e4nv, bitcast=True)


@triton.jit(do_not_specialize=["m"])
def _mm_fp4_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    a_global: tl.tensor,
    a_global_stride: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_global: tl.tensor,
    w_global_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batches: None,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    RAGGED: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    SM: tl.constexpr,
    A_LAYOUT: tl.constexpr,
    W_LAYOUT: tl.constexpr,
) -> None:
    """One program computes TOKENS by CHANNELS results over STEPS steps of K, from packed operands."""
    wait_for_previous_kernel(SM)
    token_tile, channel_tile = mainloop.tile_of_program(m, n, TOKENS, CHANNELS)
    tokens = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channels = channel_tile.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    sums = mainloop.zero_sums(SLICES, CHANNELS, TOKENS)
    for done in range(STEPS):
        step = tl.program_id(1) * STEPS + done
        weights, w_blocks = _load(w, w_scale, channels, n, step, K, DEPTH, RAGGED, W_LAYOUT)
        inputs, a_blocks = _load(a, a_scale, tokens, m, step, K, DEPTH, RAGGED, A_LAYOUT)
        sums = tl.dot_scaled(weights, w_blocks, "e2m1", inputs.T, a_blocks, "e2m1", sums)
    a_outer = mainloop.outer_scale(a_global, tokens, m, a_global_stride, True)
    w_outer = mainloop.outer_scale(w_global, channels, n, w_global_stride, True)
    mainloop.store_result(sums, a_outer, w_outer, bias, out, n, tokens, channels, m, n)


def _arguments(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    return dense(q.data), dense(q.scale).view(torch.uint8), q.global_scale, row_stride(q.global_scale)


def plan(problem: MMProblem) -> MMPlan:
    tile = fp4_unit_tile(problem)

    def run(a: Any, w: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
        a, w = (readable(q, (LINEAR, SWIZZLED)) for q in (a, w))
        operands = (*_arguments(a), *_arguments(w))
        return launch_product(
            _mm_fp4_kernel, problem, tile, bias, None, (), *operands, A_LAYOUT=a.layout, W_LAYOUT=w.layout
        )

    return run
