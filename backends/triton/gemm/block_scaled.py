"""NVFP4 by NVFP4, and MX by MX, on tensor cores that apply block scales: Blackwell's and gfx950's."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from lowprec.backends.common.operands import dense_parts, row_stride
from lowprec.backends.triton.codecs.fp4_decode import load_block_scales
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.gemm.split_k import bind_tiles
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.binding import BindableGemm, BoundGemm, GemmOperands, meta
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

_POINTERS: dict[str, torch.dtype | None] = {
    "a": torch.uint8,
    "a_scale": torch.uint8,
    "a_global": torch.float32,
    "w": torch.uint8,
    "w_scale": torch.uint8,
    "w_global": torch.float32,
}


@triton.jit
def load_packed(
    data: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "e2m1" else 1
    WIDTH: tl.constexpr = K // PER_BYTE
    BLOCKS: tl.constexpr = BLOCK_K // BLOCK
    codes = mainloop.load_rows(data + rows * WIDTH, rows < count, step, BLOCK_K // PER_BYTE, WIDTH, RAGGED_K)
    real = tl.minimum(rows, count - 1)
    scales = load_block_scales(scale, real, step * BLOCKS, BLOCKS, K // BLOCK, RAGGED_K, LAYOUT)
    if BLOCK == 16:  # NVFP4's. Triton takes plain bytes for E8M0.
        scales = scales.to(tl.float8e4nv, bitcast=True)
    return codes, scales


@triton.jit(do_not_specialize=["m"])
def _mm_block_scaled_kernel(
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
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    SM: tl.constexpr,
    A_LAYOUT: tl.constexpr,
    W_LAYOUT: tl.constexpr,
    A_ELEMENT: tl.constexpr,
    W_ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes BLOCK_M by BLOCK_N results over STEPS steps of K, from packed operands."""
    wait_for_previous_kernel(SM)
    token_tile, channel_tile = mainloop.tile_of_program(m, n, BLOCK_M, BLOCK_N)
    tokens = token_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = channel_tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = mainloop.zero_sums(SLICES, BLOCK_N, BLOCK_M)
    for done in range(STEPS):
        step = tl.program_id(1) * STEPS + done
        weights, w_blocks = load_packed(
            w, w_scale, channels, n, step, K, BLOCK_K, RAGGED_K, W_LAYOUT, W_ELEMENT, BLOCK
        )
        inputs, a_blocks = load_packed(
            a, a_scale, tokens, m, step, K, BLOCK_K, RAGGED_K, A_LAYOUT, A_ELEMENT, BLOCK
        )
        sums = tl.dot_scaled(weights, w_blocks, W_ELEMENT, inputs.T, a_blocks, A_ELEMENT, sums)
    a_outer = mainloop.outer_scale(a_global, tokens, m, a_global_stride, True)
    w_outer = mainloop.outer_scale(w_global, channels, n, w_global_stride, True)
    result = mainloop.scaled_sums(sums, a_outer, w_outer, bias, channels, n)
    mainloop.store_result(result, out, n, tokens, channels, m, n)


def _readable(q: QuantizedTensor) -> QuantizedTensor:
    return dense_parts(q, (LINEAR, SWIZZLED))


class BlockScaledGemm(BindableGemm):
    def __init__(self, problem: MMProblem, tile: Tile) -> None:
        self._problem = problem
        self._tile = tile

    def readable(self, operands: GemmOperands) -> GemmOperands:
        a, w, bias, *_ = operands
        return GemmOperands(_readable(a), _readable(w), None if bias is None else bias.contiguous())

    def bind_readable(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm:
        a = operands.a
        w = operands.w
        allocate = allocator(meta(shape, self._problem.out_dtype), w.device)
        multiply = bind_tiles(
            _mm_block_scaled_kernel,
            self._problem,
            self._tile,
            a.shape[0],
            None,
            _POINTERS,
            a_global_stride=row_stride(a.global_scale),
            w_global_stride=row_stride(w.global_scale),
            A_LAYOUT=a.layout,
            W_LAYOUT=w.layout,
            A_ELEMENT=a.format.spec.element.name,
            W_ELEMENT=w.format.spec.element.name,
            BLOCK=w.group_size,
        )

        def run(*tensors: torch.Tensor | None) -> torch.Tensor:
            out = allocate()
            multiply(*tensors, out)
            return out

        return run
