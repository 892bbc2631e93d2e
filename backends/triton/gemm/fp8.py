"""FP8 or float activations by FP8 weights."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.common.operands import Activations, GemmKernel, Multiply, row_stride
from lowprec.backends.triton.codecs.aiter_tiles import tiled_rows
from lowprec.backends.triton.codecs.numerics import quantize_along
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.split_k import BatchStrides, batches_of, bind_tiles
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats import FNUZ, FP8_DTYPES
from lowprec.formats.layouts import AITER_TILES
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor


@triton.jit
def group_scales(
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
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
    """One program computes BLOCK_M by BLOCK_N results over STEPS steps of K.

    A scale spans GROUP columns, which BLOCK_K divides, or the whole row if GROUP is None; w's also spans
    W_BAND rows. Group scales are applied to each step's sum, and the others at the end. With A_GROUP but
    no `a_scale`, `a` is floats, and each step quantizes its own group.
    """
    out_stride = n
    if batches is not None:
        batch = mainloop.batch_of_program(m, n, BLOCK_M, BLOCK_N)
        a += batch * batches.a
        w += batch * batches.w
        w_scale += batch * batches.w_scale
        out += batch * batches.out
        out_stride = batches.out_rows
        if a_scale is not None:
            a_scale += batch * batches.a_scale
        if bias is not None:
            bias += batch * batches.bias
    token_tile, channel_tile = mainloop.tile_of_program(m, n, BLOCK_M, BLOCK_N, batches is not None)
    tokens = token_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = channel_tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    wait_for_previous_kernel(SM)
    a_outer = mainloop.outer_scale(None if A_GROUP else a_scale, tokens, m, a_scale_stride, A_DIVIDES)
    w_outer = mainloop.outer_scale(None if W_GROUP else w_scale, channels, n, w_scale_stride, False)

    if W_TILED:
        w += tiled_rows(channels, K)
    else:
        w += channels * w_stride
    sums = mainloop.zero_sums(SLICES, BLOCK_N, BLOCK_M)
    for done in tl.range(STEPS, num_stages=STAGES):
        step = tl.program_id(1) * STEPS + done
        weights = mainloop.load_rows(w, channels < n, step, SLICES * BLOCK_K, K, RAGGED_K, W_TILED)
        inputs = mainloop.load_rows(a + tokens * a_stride, tokens < m, step, SLICES * BLOCK_K, K, RAGGED_K)
        inputs = mainloop.as_right_operand(inputs, SLICES)
        if A_GROUP is not None and a_scale is None:
            inputs, own_scales = quantize_along(inputs, -2, A_FNUZ, SM)
            inputs = inputs.to(weights.dtype, bitcast=True)
        starts = step * (SLICES * BLOCK_K)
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
                if W_BAND >= BLOCK_N:
                    bands = channel_tile.to(tl.int64) * BLOCK_N // W_BAND + tl.arange(0, 1)
                else:
                    bands = tl.minimum(channels, n - 1) // W_BAND
                w_rows = w_scale + bands * w_scale_stride
                scales *= tl.expand_dims(group_scales(w_rows, w_scale_k_stride, starts, K, W_GROUP), -1)
            if A_GROUP is not None and a_scale is None:
                scales *= own_scales
            elif A_GROUP is not None:
                a_rows = a_scale + tl.minimum(tokens, m - 1) * a_scale_stride
                scales *= tl.expand_dims(group_scales(a_rows, a_scale_k_stride, starts, K, A_GROUP), -2)
            sums += part * scales
    result = mainloop.scaled_sums(sums, a_outer, w_outer, bias, channels, n)
    mainloop.store_result(result, out, out_stride, tokens, channels, m, n)


@dataclass(frozen=True)
class Fp8Kernel(GemmKernel):
    problem: MMProblem
    tile: Tile

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return adjacent(values)

    def readable_weight(self, w: QuantizedTensor) -> QuantizedTensor:
        return replace(w, data=adjacent(w.data))

    def bind(
        self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> Multiply:
        def as_read(dtype: torch.dtype) -> torch.dtype:
            """Codes that do not go to the FP8 tensor cores are decoded from their bytes."""
            return torch.uint8 if dtype in FP8_DTYPES and not self.tile.fp8_mma else dtype

        pointers: dict[str, torch.dtype | None] = {
            "a": as_read(a.values.dtype),
            "a_scale": torch.float32,
            "w": as_read(w.data.dtype),
            "w_scale": torch.float32,
        }
        run = bind_tiles(
            _mm_fp8_kernel,
            self.problem,
            self.tile,
            a.values.shape[-2],
            batches_of(a, w, bias, out),
            pointers,
            a_stride=a.values.stride(-2),
            a_scale_stride=row_stride(a.scale),
            a_scale_k_stride=a.scale.stride(-1) if a.scale is not None and a.group_size else 0,
            w_stride=w.data.stride(-2),
            w_scale_stride=row_stride(w.scale),
            w_scale_k_stride=w.scale.stride(-1),
            STAGES=self.tile.stages,
            A_DIVIDES=a.divides,
            A_GROUP=a.group_size,
            A_FNUZ=(a.quantize_to or a.values.dtype) == FNUZ,
            W_GROUP=w.group_size,
            W_BAND=w.format.spec.block_rows or 1,
            W_FNUZ=w.data.dtype == FNUZ,
            W_TILED=w.layout == AITER_TILES,
        )
        return lambda values, scale, w, w_scale, _, bias, out: run(values, scale, w, w_scale, bias, out)
