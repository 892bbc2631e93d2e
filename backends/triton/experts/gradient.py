"""The grouped GEMM by the weights themselves, not their transposes, which gives an input's gradient."""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.block_decode import load_blocks
from lowprec.backends.triton.codecs.fp4_decode import TILE_FACTOR, tile_rows
from lowprec.backends.triton.codecs.numerics import INTERPRETED, decode_e4m3, narrow, widen
from lowprec.backends.triton.experts.mainloops import Strides
from lowprec.backends.triton.experts.schedule import SPOILT, rows_of_tile
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.launch import wait_for_previous_kernel


@triton.jit
def _block_values(
    codes: tl.tensor,
    scales: tl.tensor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FAMILY: tl.constexpr,
    ELEMENT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    BITS: tl.constexpr = 4 if ELEMENT == "e2m1" else 8
    # MXFP8's smallest values lie below bfloat16's range.
    DTYPE: tl.constexpr = tl.bfloat16 if BITS == 4 else tl.float32
    RAGGED_K: tl.constexpr = K % BLOCK_K != 0
    MX: tl.constexpr = FAMILY == "mx"
    return widen(
        load_blocks(
            codes,
            scales,
            row_tile,
            column_tile,
            N,
            K,
            BLOCK_N,
            BLOCK_K,
            1,
            RAGGED_K,
            LAYOUT,
            False,
            BITS,
            MX,
            DTYPE,
            SM,
        )
    )


@triton.jit(do_not_specialize=["tiles", "experts"])
def gradient_kernel(
    gradient: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_global: tl.tensor,
    lines: tl.tensor,
    out: tl.tensor,
    gradient_stride: tl.tensor,
    w_strides: Strides,
    w_scale_strides: Strides,
    w_global_strides: Strides,
    tiles: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    W_FAMILY: tl.constexpr,
    W_ELEMENT: tl.constexpr,
    W_LAYOUT: tl.constexpr,
    W_GROUP: tl.constexpr,
    W_BAND: tl.constexpr,
    W_FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program computes BLOCK_K columns for one tile of the schedule.

    The weight's scales vary along the sum, so each tile of it is dequantized to the gradient's type.
    """
    tile, column_tile = mainloop.tile_of_program(tiles, K, 1, BLOCK_K)
    wait_for_previous_kernel(SM)
    expert, count, rows = rows_of_tile(lines, None, None, tile, experts, BLOCK_M)
    real = tl.arange(0, BLOCK_M) < count
    columns = column_tile * BLOCK_K + tl.arange(0, BLOCK_K)
    sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float32) + tl.where(expert == SPOILT, float("nan"), 0.0)
    if (count > 0) & (expert != experts) & (expert != SPOILT):
        own = expert.to(tl.int64)
        codes = w + own * w_strides.expert
        scales = w_scale + own * w_scale_strides.expert
        for step in range((N + BLOCK_N - 1) // BLOCK_N):
            row_tile = tl.full((), 1, tl.int32) * step
            channels = tile_rows(row_tile, N, BLOCK_N, False)[:, None]
            if W_FAMILY == "fp8":
                inside = tl.minimum(columns, K - 1)[None, :]
                packed = tl.load(
                    codes + channels * w_strides.row + columns[None, :], mask=columns[None, :] < K, other=0
                )
                factors = scales + channels // W_BAND * w_scale_strides.row
                if W_GROUP is not None:
                    factors += inside // W_GROUP * w_scale_strides.column
                weights = decode_e4m3(packed, W_FNUZ, SM).to(tl.float32) * tl.load(factors)
            else:
                weights = _block_values(
                    codes,
                    scales,
                    row_tile,
                    column_tile,
                    N,
                    K,
                    BLOCK_N,
                    BLOCK_K,
                    W_FAMILY,
                    W_ELEMENT,
                    W_LAYOUT,
                    SM,
                )
            if w_global is not None:
                divisors = tl.load(w_global + own * w_global_strides.expert + channels * w_global_strides.row)
                weights = weights * TILE_FACTOR * tl.div_rn(1.0, divisors)
            weights = narrow(weights, gradient.dtype.element_ty)
            inputs = mainloop.load_rows(
                gradient + rows * gradient_stride, real, step, BLOCK_N, N, N % BLOCK_N != 0
            )
            if INTERPRETED:  # it multiplies the bits of bfloat16
                inputs, weights = widen(inputs), widen(weights)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    destinations = out + rows[:, None] * K + columns[None, :]
    tl.store(destinations, narrow(sums, out.dtype.element_ty), mask=real[:, None] & (columns < K)[None, :])
