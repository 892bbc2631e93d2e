"""The grouped GEMM. It gathers its rows as it loads them, and can end in an expert's activation."""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.activations import gate_factor, squared_relu, swiglu
from lowprec.backends.triton.codecs.fp4_decode import TILE_FACTOR, tile_rows, unpaired
from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.experts.mainloops import Strides, block_scaled_sums, decoded_sums, fp8_sums
from lowprec.backends.triton.experts.schedule import SPOILT, rows_of_tile
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.launch import wait_for_previous_kernel


@triton.jit
def _outer_scale(scale: tl.tensor, offsets: tl.tensor, INVERT: tl.constexpr) -> tl.tensor:
    values = tl.load(scale + offsets)
    if INVERT:
        values = tl.div_rn(1.0, values)
    return values


@triton.jit
def _activated(
    x: tl.tensor,
    NAME: tl.constexpr,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    SM: tl.constexpr,
) -> tl.tensor:
    """`x` is [channels, rows]."""
    if NAME == "relu2":
        result = squared_relu(x)
    else:
        gate, up = unpaired(x)
        if NAME == "swiglu":
            result = swiglu(gate, up, alpha, limit, up_offset)
        else:
            result = gate_factor(gate, NAME, SM) * up
    return result


@triton.jit
def _store(
    out: tl.tensor, values: tl.tensor, rows: tl.tensor, real: tl.tensor, columns: tl.tensor, n: tl.tensor
) -> None:
    inside = real[None, :] & (columns < n)[:, None]
    tl.store(out + rows[None, :] * n + columns[:, None], narrow(values, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tiles", "experts"])
def grouped_mm_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    a_blocks: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_global: tl.tensor,
    bias: tl.tensor,
    lines: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    a_stride: tl.tensor,
    a_scale_strides: Strides,
    w_strides: Strides,
    w_scale_strides: Strides,
    w_global_strides: Strides,
    tiles: tl.tensor,
    experts: tl.tensor,
    n: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    K: tl.constexpr,
    SLOTS_A_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    A_DIVIDES: tl.constexpr,
    A_GROUP: tl.constexpr,
    A_FNUZ: tl.constexpr,
    A_ELEMENT: tl.constexpr,
    W_FAMILY: tl.constexpr,
    W_ELEMENT: tl.constexpr,
    W_LAYOUT: tl.constexpr,
    W_GROUP: tl.constexpr,
    W_BAND: tl.constexpr,
    W_FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program multiplies one tile of the schedule by BLOCK_N rows of its expert's weight.

    Row r of `out`, which has `n` columns, comes from row r // SLOTS_A_ROW of `a`. Under a gated ACTIVATION
    the weight has 2n rows, and the tile takes half of its own from the gate and half from up.
    `a_scale` is for a's rows or FP8 groups, and `a_blocks` has the scales that tensor cores apply.
    """
    PAIRED: tl.constexpr = ACTIVATION is not None and ACTIVATION != "relu2"
    WIDTH: tl.constexpr = BLOCK_N // 2 if PAIRED else BLOCK_N
    tile, channel_tile = mainloop.tile_of_program(tiles, n, 1, WIDTH)
    wait_for_previous_kernel(SM)
    expert, count, rows = rows_of_tile(lines, order, ids, tile, experts, BLOCK_M)
    if count == 0:
        return
    real = tl.arange(0, BLOCK_M) < count
    columns = channel_tile * WIDTH + tl.arange(0, WIDTH)
    if (expert == experts) | (expert == SPOILT):
        filler = tl.zeros((WIDTH, BLOCK_M), tl.float32) + tl.where(expert == SPOILT, float("nan"), 0.0)
        _store(out, filler, rows, real, columns, n)
        return

    expert = expert.to(tl.int64)
    sources = rows // SLOTS_A_ROW
    channels = tile_rows(channel_tile, n, BLOCK_N, PAIRED)
    w += expert * w_strides.expert
    w_scale += expert * w_scale_strides.expert
    sums = mainloop.zero_sums(SLICES, BLOCK_N, BLOCK_M)
    if a_blocks is not None:
        sums = block_scaled_sums(
            a, a_blocks, sources, w, w_scale, channels, sums, K, BLOCK_K, A_ELEMENT, W_ELEMENT, W_GROUP
        )
    elif W_FAMILY == "fp8":
        if A_GROUP is None:
            a_scales = sources
        else:
            a_scales = a_scale + sources * a_scale_strides.row
        sums = fp8_sums(
            a + sources * a_stride,
            real,
            a_scales,
            a_scale_strides.column,
            w + channels * w_strides.row,
            w_scale + channels // W_BAND * w_scale_strides.row,
            w_scale_strides.column,
            sums,
            K,
            BLOCK_K,
            SLICES,
            STAGES,
            A_GROUP,
            A_FNUZ,
            W_GROUP,
            W_FNUZ,
            SM,
        )
    else:
        BITS: tl.constexpr = 4 if W_ELEMENT == "e2m1" else 8
        MX: tl.constexpr = W_FAMILY == "mx"
        a_rows = a + sources * a_stride
        sums = decoded_sums(
            a_rows,
            real,
            w,
            w_scale,
            channel_tile,
            n,
            sums,
            K,
            BLOCK_K,
            SLICES,
            PAIRED,
            W_LAYOUT,
            BITS,
            MX,
            SM,
        )

    if SLICES > 1:
        sums = tl.sum(sums, 0)
    if a_scale is not None and A_GROUP is None:
        sums *= _outer_scale(a_scale, sources * a_scale_strides.row, A_DIVIDES)[None, :]
    if w_global is not None:
        factors = _outer_scale(
            w_global, expert * w_global_strides.expert + channels * w_global_strides.row, True
        )
        sums *= (factors * (TILE_FACTOR if a_blocks is None else 1.0))[:, None]
    elif W_GROUP is None:
        sums *= _outer_scale(w_scale, channels * w_scale_strides.row, False)[:, None]
    if bias is not None:
        sums += widen(tl.load(bias + expert * (2 if PAIRED else 1) * n + channels))[:, None]
    if ACTIVATION is not None:
        sums = _activated(widen(narrow(sums, out.dtype.element_ty)), ACTIVATION, alpha, limit, up_offset, SM)
    _store(out, sums, rows, real, columns, n)
