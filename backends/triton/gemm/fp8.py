"""FP8 or float activations by FP8 weights."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.common.operands import Activations, row_stride
from lowprec.backends.triton.codecs.numerics import quantize_along
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.split_k import BatchStrides, launch_product
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats import FNUZ, FP8_BLOCK, FP8_DTYPES, Format
from lowprec.formats.layouts import AITER_TILES
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor


@triton.jit
def _group_scales(
    rows: tl.tensor, stride: tl.tensor, starts: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The scale of each row at each of `starts` along K: [starts, rows], or [rows] for one start."""
    groups = tl.minimum(starts // GROUP, (K - 1) // GROUP).to(tl.int64)
    if len(starts.shape) == 0:
        scales = tl.load(rows + groups * stride)
    else:
        scales = tl.load(rows[None, :] + groups[:, None] * stride)
    return scales


@triton.jit(do_not_specialize=["m", "a_scale_k_stride"])
def _mm_fp8_kernel(
    a: tl.tensor,
    a_stride: tl.tensor,
    a_scale: tl.tensor,
    a_scale_stride: tl.tensor,
    a_scale_k_stride: tl.tensor,
    w: tl.tensor,
    w_stride: tl.tensor,
    w_scale: tl.tensor,
    w_scale_stride: tl.tensor,
    w_scale_k_stride: tl.tensor,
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
    STAGES: tl.constexpr,
    A_DIVIDES: tl.constexpr,
    A_GROUP: tl.constexpr,
    A_FNUZ: tl.constexpr,
    W_GROUP: tl.constexpr,
    W_BAND: tl.constexpr,
    W_FNUZ: tl.constexpr,
    W_TILED: tl.constexpr,
) -> None:
    """One program computes TOKENS by CHANNELS results over STEPS steps of K.

    A scale spans GROUP columns, which DEPTH divides, or the whole row if GROUP is None; w's also spans
    W_BAND rows. Group scales are applied to each step's sum, and the others at the end. With A_GROUP but
    no `a_scale`, `a` is floats, and each step quantizes its own group.
    """
    out_stride = n
    if batches is not None:
        batch = mainloop.batch_of_program(m, n, TOKENS, CHANNELS)
        a, w, w_scale = a + batch * batches.a, w + batch * batches.w, w_scale + batch * batches.w_scale
        out, out_stride = out + batch * batches.out, batches.out_rows
        if a_scale is not None:
            a_scale += batch * batches.a_scale
        if bias is not None:
            bias += batch * batches.bias
    token_tile, channel_tile = mainloop.tile_of_program(m, n, TOKENS, CHANNELS, batches is not None)
    tokens = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channels = channel_tile.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    wait_for_previous_kernel(SM)
    a_outer = mainloop.outer_scale(None if A_GROUP else a_scale, tokens, m, a_scale_stride, A_DIVIDES)
    w_outer = mainloop.outer_scale(None if W_GROUP else w_scale, channels, n, w_scale_stride, False)

    if W_TILED:
        w += mainloop.tiled_rows(channels, K)
    else:
        w += channels * w_stride
    sums = mainloop.zero_sums(SLICES, CHANNELS, TOKENS)
    for done in tl.range(STEPS, num_stages=STAGES):
        step = tl.program_id(1) * STEPS + done
        weights = mainloop.load_rows(w, channels < n, step, SLICES * DEPTH, K, RAGGED, W_TILED)
        inputs = mainloop.load_rows(a + tokens * a_stride, tokens < m, step, SLICES * DEPTH, K, RAGGED)
        inputs = mainloop.as_right_operand(inputs, SLICES)
        if A_GROUP is not None and a_scale is None:
            inputs, own_scales = quantize_along(inputs, -2, A_FNUZ, SM)
            inputs = inputs.to(weights.dtype, bitcast=True)
        starts = step * (SLICES * DEPTH)
        if SLICES > 1:
            weights = weights.reshape(CHANNELS, SLICES, DEPTH).permute(1, 0, 2)
            starts += tl.arange(0, SLICES) * DEPTH
        if A_GROUP is None and W_GROUP is None:
            sums = mainloop.add_fp8_product(weights, inputs, sums, A_FNUZ, W_FNUZ, SM)
            if not weights.dtype.is_fp8():
                mainloop.finish_step(SLICES, SM)
        else:
            part = mainloop.add_fp8_product(weights, inputs, tl.zeros_like(sums), A_FNUZ, W_FNUZ, SM)
            scales = 1.0
            if W_GROUP is not None:
                if W_BAND >= CHANNELS:
                    bands = channel_tile.to(tl.int64) * CHANNELS // W_BAND + tl.arange(0, 1)
                else:
                    bands = tl.minimum(channels, n - 1) // W_BAND
                w_rows = w_scale + bands * w_scale_stride
                scales *= tl.expand_dims(_group_scales(w_rows, w_scale_k_stride, starts, K, W_GROUP), -1)
            if A_GROUP is not None and a_scale is None:
                scales *= own_scales
            elif A_GROUP is not None:
                a_rows = a_scale + tl.minimum(tokens, m - 1) * a_scale_stride
                scales *= tl.expand_dims(_group_scales(a_rows, a_scale_k_stride, starts, K, A_GROUP), -2)
            sums += part * scales
    mainloop.store_result(sums, a_outer, w_outer, bias, out, out_stride, tokens, channels, m, n)


def multiply(
    problem: MMProblem,
    tile: Tile,
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    inputs, weights = adjacent(a.values), adjacent(w.data)
    if not tile.fp8_unit:
        inputs = inputs.view(torch.uint8) if inputs.dtype in FP8_DTYPES else inputs
        weights = weights.view(torch.uint8)
    a_k_stride = a.scale.stride(-1) if a.scale is not None and a.group_size else 0
    parts = (a.scale, weights, w.scale, None)
    return launch_product(
        _mm_fp8_kernel,
        problem,
        tile,
        bias,
        out,
        parts,
        *(inputs, inputs.stride(-2), a.scale, row_stride(a.scale), a_k_stride),
        *(weights, weights.stride(-2), w.scale, row_stride(w.scale), w.scale.stride(-1)),
        STAGES=tile.stages,
        A_DIVIDES=a.divides,
        A_GROUP=a.group_size,
        A_FNUZ=(a.quantize_to or a.values.dtype) == FNUZ,
        W_GROUP=w.group_size,
        W_BAND=FP8_BLOCK if w.format is Format.FP8_BLOCK else 1,
        W_FNUZ=w.data.dtype == FNUZ,
        W_TILED=w.layout == AITER_TILES,
    )
