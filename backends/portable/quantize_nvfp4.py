"""Quantizing to NVFP4."""

import torch
import triton
import triton.language as tl

from lowprec.backends.memory import as_rows
from lowprec.backends.portable.e2m1 import encode_words
from lowprec.backends.portable.launch import launch, tile_columns
from lowprec.backends.portable.numerics import (
    FN_NAN,
    INFINITY_BITS,
    decode_e4m3,
    encode_e4m3,
    magnitude_bits,
    widen,
)
from lowprec.backends.portable.tensor_scale import tensor_scale
from lowprec.formats import E2M1_MAX, FN, NVFP4_AMAX_FLOOR, NVFP4_BLOCK, NVFP4_MAX, Format, ceil_div
from lowprec.interfaces import QuantizePlan, QuantizeProblem
from lowprec.layouts import LINEAR
from lowprec.tensor import QuantizedTensor

_ONE_SIXTH = tl.constexpr(1 / E2M1_MAX)
_TILE = 2048
_WARPS = 4


@triton.jit(do_not_specialize=["m"])
def _quantize_nvfp4_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    given: tl.tensor,
    global_scale: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program quantizes ROWS by COLUMNS blocks of 16, in rows of BLOCKS blocks.

    A block is loaded as two halves of 8, which keeps it in one thread: its maximum needs no shuffle, and
    its scale is worked out once.
    """
    ACROSS: tl.constexpr = (BLOCKS + COLUMNS - 1) // COLUMNS
    tile, index = tl.program_id(0), tl.arange(0, ROWS * COLUMNS)
    row = (tile // ACROSS).to(tl.int64) * ROWS + index // COLUMNS
    column = tile % ACROSS * COLUMNS + index % COLUMNS
    inside = row < m
    if BLOCKS % COLUMNS:
        inside &= column < BLOCKS
    first = (x + row * row_stride + column * 16)[:, None] + tl.arange(0, 8)[None, :]
    low = widen(tl.load(first, mask=inside[:, None], other=0.0))
    high = widen(tl.load(first + 8, mask=inside[:, None], other=0.0))
    g = tl.load(given)
    if global_scale is not None:
        tl.store(global_scale, g, mask=tile == 0)

    amax_bits = tl.max(tl.maximum(magnitude_bits(low), magnitude_bits(high)), 1)
    finite = amax_bits < INFINITY_BITS
    codes = encode_e4m3(g * (amax_bits.to(tl.float32, bitcast=True) * _ONE_SIXTH), False, SM)
    rounded = decode_e4m3(codes, False, SM).to(tl.float32)
    # Dividing by zero would send the whole warp down the slow path.
    multiplier = tl.div_rn(1.0, tl.where(rounded == 0, 1.0, rounded * tl.div_rn(1.0, g)))
    multiplier = tl.where(rounded == 0, 0.0, multiplier)[:, None]
    packed = encode_words(low, multiplier).to(tl.uint64) | (
        encode_words(high, multiplier).to(tl.uint64) << 32
    )

    block = row * BLOCKS + column
    tl.store(data.to(tl.pointer_type(tl.uint64)) + block, tl.where(finite, packed, 0), mask=inside)
    tl.store(scale + block, tl.where(finite, codes, FN_NAN), mask=inside)


def plan(problem: QuantizeProblem) -> QuantizePlan:
    k, target = problem.k, problem.target
    blocks, columns = k // NVFP4_BLOCK, tile_columns(k, _TILE) // NVFP4_BLOCK
    tile_rows = _TILE // NVFP4_BLOCK // columns

    def run(x: torch.Tensor, given: torch.Tensor | None) -> QuantizedTensor:
        rows = as_rows(x)
        data = x.new_empty((*x.shape[:-1], k // 2), dtype=torch.uint8)
        scale = x.new_empty((*x.shape[:-1], blocks), dtype=torch.uint8)
        if given is None:
            global_scale = given = tensor_scale(rows, target, NVFP4_AMAX_FLOOR, NVFP4_MAX, invert=True).view(
                ()
            )
            copy = None
        else:
            global_scale = copy = torch.empty_like(given)
        launch(
            _quantize_nvfp4_kernel,
            (ceil_div(len(rows), tile_rows) * ceil_div(blocks, columns),),
            *(
                rows,
                data,
                scale,
                given,
                copy,
                len(rows),
                rows.stride(0),
                blocks,
                tile_rows,
                columns,
                target.sm,
            ),
            num_warps=_WARPS,
            enable_fp_fusion=False,
        )
        return QuantizedTensor(data, scale.view(FN), global_scale, Format.NVFP4, LINEAR, NVFP4_BLOCK, x.dtype)

    return run
