"""Float activations by packed NVFP4 weights."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent, dense
from lowprec.backends.common.operands import Activations, readable, row_stride
from lowprec.backends.triton.codecs.nvfp4_decode import TILE_FACTOR, in_fours, load_nvfp4
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.split_k import BatchStrides, launch_product
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor, rearranged


@triton.jit(do_not_specialize=["m"])
def _mm_nvfp4_kernel(
    a: tl.tensor,
    a_stride: tl.tensor,
    a_scale: tl.tensor,
    a_scale_stride: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_global: tl.tensor,
    w_global_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batches: BatchStrides,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    RAGGED: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    SM: tl.constexpr,
    A_DIVIDES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """One program computes TOKENS by CHANNELS results over STEPS steps of K, decoding w in registers."""
    DTYPE: tl.constexpr = tl.float16 if a.dtype.element_ty == tl.float16 else tl.bfloat16
    # Hopper and data-centre Blackwell have a better instruction than mma.sync, but not for batched dots.
    IN_FOURS: tl.constexpr = LAYOUT == "prepared" and (SLICES > 1 or SM < 90 or SM >= 120)
    out_stride = n
    if batches is not None:
        batch = mainloop.batch_of_program(m, n, TOKENS, CHANNELS)
        a, w, w_scale = a + batch * batches.a, w + batch * batches.w, w_scale + batch * batches.w_scale
        out, out_stride = out + batch * batches.out, batches.out_rows
        w_global += batch * batches.w_global
        if a_scale is not None:
            a_scale += batch * batches.a_scale
        if bias is not None:
            bias += batch * batches.bias
    token_tile, channel_tile = mainloop.tile_of_program(m, n, TOKENS, CHANNELS, batches is not None)
    tokens = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channels = channel_tile.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    wait_for_previous_kernel(SM)
    a_outer = mainloop.outer_scale(a_scale, tokens, m, a_scale_stride, A_DIVIDES)
    w_outer = mainloop.outer_scale(w_global, channels, n, w_global_stride, True) * TILE_FACTOR

    sums = mainloop.zero_sums(SLICES, CHANNELS, TOKENS)
    for done in range(STEPS):
        step = tl.program_id(1) * STEPS + done
        weights = load_nvfp4(
            w,
            w_scale,
            channel_tile,
            step,
            n,
            K,
            CHANNELS,
            DEPTH,
            SLICES,
            RAGGED,
            LAYOUT,
            IN_FOURS,
            DTYPE,
            SM,
        )
        inputs = mainloop.load_rows(a + tokens * a_stride, tokens < m, step, SLICES * DEPTH, K, RAGGED)
        if SLICES > 1:
            weights = weights.reshape(SLICES, CHANNELS, DEPTH)
        elif SM >= 100 and not IN_FOURS:
            # Triton 3.6 to 3.8 crash if they can fold the tile's reshapes into the tcgen05 operand.
            weights += 0.0
        if IN_FOURS:
            inputs = in_fours(inputs)
        sums = mainloop.add_product(weights, mainloop.as_right_operand(inputs, SLICES), sums)
        mainloop.finish_step(SLICES, SM)
    mainloop.store_result(sums, a_outer, w_outer, bias, out, out_stride, tokens, channels, m, n)


def multiply(
    problem: MMProblem,
    tile: Tile,
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    values, w = adjacent(a.values), rearranged(w, LINEAR) if problem.batched else readable(w)
    data, scale = dense(w.data), dense(w.scale).view(torch.uint8)
    parts = (a.scale, data, scale, w.global_scale)
    return launch_product(
        _mm_nvfp4_kernel,
        problem,
        tile,
        bias,
        out,
        parts,
        *(values, values.stride(-2), a.scale, row_stride(a.scale)),
        *(data, scale, w.global_scale, row_stride(w.global_scale)),
        A_DIVIDES=a.divides,
        LAYOUT=w.layout,
    )
