"""Float activations by NVFP4 or MX weights, which are decoded to 16 bits in registers."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.common.operands import Activations, GemmKernel, Multiply, dense_parts, row_stride
from lowprec.backends.triton.codecs.activations import gate_factor
from lowprec.backends.triton.codecs.block_decode import format_constants, load_blocks
from lowprec.backends.triton.codecs.fp4_decode import (
    TILE_FACTOR,
    in_fours,
    reads_in_fours,
    tile_rows,
    unpaired,
)
from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.split_k import BatchStrides, batches_of, bind_tiles
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor

# With more, the second main loop takes too many registers.
_MOST_ROWS_FOLDED = 2


@triton.jit(do_not_specialize=["m"])
def _mm_block_decoded_kernel(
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
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    SM: tl.constexpr,
    A_DIVIDES: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    MX: tl.constexpr,
    FOLDS: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """One program computes BLOCK_M by BLOCK_N results over STEPS steps of K, decoding w in registers.

    With a GATE, it takes half of its rows from each half of w, and stores half as many results.
    """
    PAIRED: tl.constexpr = GATE is not None
    DTYPE: tl.constexpr = tl.float16 if a.dtype.element_ty == tl.float16 and not MX else tl.bfloat16
    IN_FOURS: tl.constexpr = reads_in_fours(LAYOUT, SLICES, SM)
    out_stride = n
    if batches is not None:
        batch = mainloop.batch_of_program(m, n, BLOCK_M, BLOCK_N)
        a += batch * batches.a
        w += batch * batches.w
        w_scale += batch * batches.w_scale
        out += batch * batches.out
        out_stride = batches.out_rows
        if w_global is not None:
            w_global += batch * batches.w_global
        if a_scale is not None:
            a_scale += batch * batches.a_scale
        if bias is not None:
            bias += batch * batches.bias
    token_tile, channel_tile = mainloop.tile_of_program(m, n, BLOCK_M, BLOCK_N, batches is not None)
    tokens = token_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    if PAIRED:
        channels = tile_rows(channel_tile, n // 2, BLOCK_N, PAIRED)
    else:
        channels = channel_tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    wait_for_previous_kernel(SM)
    a_outer = mainloop.outer_scale(a_scale, tokens, m, a_scale_stride, A_DIVIDES)
    w_outer = mainloop.outer_scale(w_global, channels, n, w_global_stride, True)
    if not MX:
        w_outer *= TILE_FACTOR

    # Folded scales save a multiply, but one over 2 overflows. That shows in the sums, which are then redone.
    for attempt in tl.static_range(1 + FOLDS):
        sums = mainloop.zero_sums(SLICES, BLOCK_N, BLOCK_M)
        for done in range(STEPS):
            step = tl.program_id(1) * STEPS + done
            weights = load_blocks(
                w,
                w_scale,
                channel_tile,
                step,
                n // 2 if PAIRED else n,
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
                FOLDED=FOLDS and attempt == 0,
            )
            inputs = mainloop.load_rows(
                a + tokens * a_stride, tokens < m, step, SLICES * BLOCK_K, K, RAGGED_K
            )
            if SLICES > 1:
                weights = weights.reshape(SLICES, BLOCK_N, BLOCK_K)
            elif SM >= 100 and not IN_FOURS:
                # Triton 3.6 to 3.8 crash if they can fold the tile's reshapes into the tcgen05 operand.
                weights += 0.0
            if IN_FOURS:
                inputs = in_fours(inputs)
            sums = mainloop.add_dot(weights, mainloop.as_right_operand(inputs, SLICES), sums)
            mainloop.finish_step(SLICES, SM)
        result = mainloop.scaled_sums(sums, a_outer, w_outer, bias, channels, n)
        if PAIRED:
            gate, up = unpaired(widen(narrow(result, out.dtype.element_ty)))
            columns = channel_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
            gated = gate_factor(gate, GATE, SM) * up
            mainloop.store_result(gated, out, n // 2, tokens, columns, m, n // 2)
        else:
            mainloop.store_result(result, out, out_stride, tokens, channels, m, n)
        if attempt < FOLDS:  # noqa: SIM102 - only the outer test is made at compile time
            if tl.sum(result * 0.0) == 0.0:
                return


@dataclass(frozen=True)
class BlockDecodedKernel(GemmKernel):
    problem: MMProblem
    tile: Tile

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return adjacent(values)

    def readable_weight(self, w: QuantizedTensor) -> QuantizedTensor:
        return dense_parts(w, (LINEAR, PREPARED)) if self.problem.batched else dense_parts(w)

    def bind(
        self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> Multiply:
        pointers: dict[str, torch.dtype | None] = {
            "a": None,
            "a_scale": torch.float32,
            "w": torch.uint8,
            "w_scale": torch.uint8,
            "w_global": torch.float32,
        }
        is_prepared_mxfp4 = (w.format, w.layout) == (Format.MXFP4, PREPARED)
        return bind_tiles(
            _mm_block_decoded_kernel,
            self.problem,
            self.tile,
            a.values.shape[-2],
            batches_of(a, w, bias, out),
            pointers,
            a_stride=a.values.stride(-2),
            a_scale_stride=row_stride(a.scale),
            w_global_stride=row_stride(w.global_scale),
            A_DIVIDES=a.divides,
            LAYOUT=w.layout,
            FOLDS=is_prepared_mxfp4 and self.tile.slices > 1 and self.tile.block_m <= _MOST_ROWS_FOLDED,
            GATE=self.problem.gate,
            **format_constants(w.format.spec),
        )
