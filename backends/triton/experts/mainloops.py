"""One tile's sums over K, for each kind of weight. The pointers are those of the tile's own expert."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.block_decode import load_blocks
from lowprec.backends.triton.codecs.fp4_decode import in_fours, reads_in_fours
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.block_scaled import load_packed
from lowprec.backends.triton.gemm.fp8 import group_scales


class Strides(NamedTuple):
    """Of one operand's part. 0 along an axis whose items share it."""

    expert: int
    row: int
    column: int


@triton.jit
def decoded_sums(
    a_rows: tl.tensor,
    real: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    channel_tile: tl.tensor,
    n: tl.tensor,
    sums: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    PAIRED: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    MX: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Floats by NVFP4 or MX, as in `block_decoded.py`, which explains the choices."""
    BLOCK_N: tl.constexpr = sums.shape[-2]
    SPAN: tl.constexpr = SLICES * BLOCK_K
    RAGGED_K: tl.constexpr = K % SPAN != 0
    DTYPE: tl.constexpr = tl.float16 if a_rows.dtype.element_ty == tl.float16 and not MX else tl.bfloat16
    IN_FOURS: tl.constexpr = reads_in_fours(LAYOUT, SLICES, SM)
    for step in range((K + SPAN - 1) // SPAN):
        weights = load_blocks(
            w,
            w_scale,
            channel_tile,
            step,
            n,
            K,
            BLOCK_N,
            BLOCK_K,
            SLICES,
            RAGGED_K,
            LAYOUT,
            IN_FOURS,
            BITS,
            MX,
            DTYPE,
            SM,
            PAIRED,
        )
        inputs = mainloop.load_rows(a_rows, real, step, SPAN, K, RAGGED_K)
        if SLICES > 1:
            weights = weights.reshape(SLICES, BLOCK_N, BLOCK_K)
        elif SM >= 100 and not IN_FOURS:
            weights += 0.0
        if IN_FOURS:
            inputs = in_fours(inputs)
        sums = mainloop.add_dot(weights, mainloop.as_right_operand(inputs, SLICES), sums)
        mainloop.finish_step(SLICES, SM)
    return sums


@triton.jit
def fp8_sums(
    a_rows: tl.tensor,
    real: tl.tensor,
    a_scales: tl.tensor,
    a_scale_stride: tl.tensor,
    w_rows: tl.tensor,
    w_scales: tl.tensor,
    w_scale_stride: tl.tensor,
    sums: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    A_GROUP: tl.constexpr,
    A_FNUZ: tl.constexpr,
    W_GROUP: tl.constexpr,
    W_FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """FP8 or floats by FP8. `a_scales` and `w_scales` point to the rows of any group scales."""
    BLOCK_N: tl.constexpr = sums.shape[-2]
    SPAN: tl.constexpr = SLICES * BLOCK_K
    RAGGED_K: tl.constexpr = K % SPAN != 0
    for step in tl.range((K + SPAN - 1) // SPAN, num_stages=STAGES):
        weights = mainloop.load_rows(w_rows, tl.full((BLOCK_N,), True, tl.int1), step, SPAN, K, RAGGED_K)
        inputs = mainloop.as_right_operand(mainloop.load_rows(a_rows, real, step, SPAN, K, RAGGED_K), SLICES)
        starts = tl.full((), SPAN, tl.int32) * step
        if SLICES > 1:
            weights = weights.reshape(BLOCK_N, SLICES, BLOCK_K).permute(1, 0, 2)
            starts += tl.arange(0, SLICES) * BLOCK_K
        if A_GROUP is None and W_GROUP is None:
            sums = mainloop.add_fp8_dot(weights, inputs, sums, A_FNUZ, W_FNUZ, SM)
            if not weights.dtype.is_fp8():
                mainloop.finish_step(SLICES, SM)
        else:
            part = mainloop.add_fp8_dot(weights, inputs, tl.zeros_like(sums), A_FNUZ, W_FNUZ, SM)
            scales = 1.0
            if W_GROUP is not None:
                scales *= tl.expand_dims(group_scales(w_scales, w_scale_stride, starts, K, W_GROUP), -1)
            if A_GROUP is not None:
                scales *= tl.expand_dims(group_scales(a_scales, a_scale_stride, starts, K, A_GROUP), -2)
            sums += part * scales
    return sums


@triton.jit
def block_scaled_sums(
    a: tl.tensor,
    a_blocks: tl.tensor,
    sources: tl.tensor,
    w: tl.tensor,
    w_blocks: tl.tensor,
    channels: tl.tensor,
    sums: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    A_ELEMENT: tl.constexpr,
    W_ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """On Blackwell's and gfx950's block-scaled tensor cores. All of `sources` and `channels` are in range."""
    RAGGED_K: tl.constexpr = K % BLOCK_K != 0
    ANY: tl.constexpr = 2**31 - 1
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        weights, w_scales = load_packed(
            w, w_blocks, channels, ANY, step, K, BLOCK_K, RAGGED_K, "linear", W_ELEMENT, BLOCK
        )
        inputs, a_scales = load_packed(
            a, a_blocks, sources, ANY, step, K, BLOCK_K, RAGGED_K, "linear", A_ELEMENT, BLOCK
        )
        sums = tl.dot_scaled(weights, w_scales, W_ELEMENT, inputs.T, a_scales, A_ELEMENT, sums)
    return sums
