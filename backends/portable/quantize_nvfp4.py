"""Quantizing to NVFP4, straight into any public layout."""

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
    load_input,
    magnitude_bits,
    sm_of,
)
from lowprec.backends.portable.tensor_scale import tensor_scale
from lowprec.formats import E2M1_MAX, NVFP4_BLOCK, ceil_div
from lowprec.interfaces import QuantizePlan, QuantizeProblem
from lowprec.layouts import LAYOUTS, LINEAR
from lowprec.tensor import QuantizedTensor, nvfp4_tensor

_ONE_SIXTH = tl.constexpr(1 / E2M1_MAX)
_THREADS = 128
# Eight lines of a tile of scales are 32 bytes, the least that the cache writes whole.
_WIDEST_TILED = 256


@triton.jit
def _rows_of_line(line: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which row of x, and which row of the data, belong to a line of scales, counted in memory order."""
    place = (line & 127).to(tl.int32)
    if LAYOUT == "linear" or LAYOUT == "8x4":
        stored = place
    elif LAYOUT == "sm103":
        stored = place // 4 % 8 * 16 + place // 32 * 4 + place % 4
    else:
        stored = place // 4 + place % 4 * 32
    source = stored
    if LAYOUT == "128x4_shuffled":
        source = stored // 32 * 32 + stored % 8 * 4 + stored % 32 // 8
    return line + (source - place), line + (stored - place)


@triton.jit(do_not_specialize=["m", "lines"])
def _quantize_nvfp4_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    given: tl.tensor,
    global_scale: tl.tensor,
    m: tl.tensor,
    lines: tl.tensor,
    row_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    UP: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PADS_DATA: tl.constexpr,
    CONVERTS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes LINES by COLUMNS scales, padding too, and their codes. A row has BLOCKS blocks.

    A block is loaded as two halves of 8, which keeps it in one thread: its maximum needs no shuffle, and
    its scale is worked out once.
    """
    ACROSS: tl.constexpr = (BLOCKS + COLUMNS - 1) // COLUMNS
    tile, index = tl.program_id(0), tl.arange(0, LINES * COLUMNS)
    line = (tile // ACROSS).to(tl.int64) * LINES + index // COLUMNS
    column = tile % ACROSS * COLUMNS + index % COLUMNS
    row, stored_row = _rows_of_line(line, LAYOUT)
    inside, in_data, in_scales = row < m, line < lines, line < lines
    if BLOCKS % COLUMNS:
        inside &= column < BLOCKS
        in_data &= column < BLOCKS
        in_scales &= column < (BLOCKS if LAYOUT == "linear" else (BLOCKS + 3) // 4 * 4)
    first = (x + row * row_stride + column * 16)[:, None] + tl.arange(0, 8)[None, :]
    low, high = load_input(first, inside[:, None], UP), load_input(first + 8, inside[:, None], UP)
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
    packed = encode_words(high, multiplier, CONVERTS).to(tl.uint64) << 32
    packed |= encode_words(low, multiplier, CONVERTS).to(tl.uint64)

    blocks = data.to(tl.pointer_type(tl.uint64)) + stored_row * BLOCKS + column
    tl.store(blocks, tl.where(finite, packed, 0), mask=in_data if PADS_DATA else inside)
    if LAYOUT == "linear":
        offset = line * BLOCKS + column
    else:
        within = line & (TILE_ROWS - 1)
        offset = ((line - within) * ((BLOCKS + 3) // 4) + column // 4 * TILE_ROWS + within) * 4 + column % 4
    tl.store(scale + offset, tl.where(finite, codes, FN_NAN), mask=in_scales)


def plan(problem: QuantizeProblem) -> QuantizePlan:
    k, name, sm = problem.k, problem.result.layout or LINEAR, sm_of(problem.target)
    layout, blocks = LAYOUTS[name], k // NVFP4_BLOCK
    widest = _THREADS * NVFP4_BLOCK if name == LINEAR else _WIDEST_TILED
    columns = max(tile_columns(k, widest) // NVFP4_BLOCK, 4)
    constants = (blocks, k if problem.gated else None, _THREADS // columns, columns, name, layout.tile_rows)
    converts = bool(sm) and problem.target.has_fp4_unit

    def run(x: torch.Tensor, given: torch.Tensor | None) -> QuantizedTensor:
        rows, shape = as_rows(x), (*x.shape[:-1], k)
        data, scale = (x.new_empty(size, dtype=torch.uint8) for size in layout.part_shapes(shape))
        if given is None:
            given, copy = tensor_scale(rows, problem).view(()), None
        else:
            copy = torch.empty_like(given)
        lines = scale.numel() // scale.shape[-1]
        launch(
            _quantize_nvfp4_kernel,
            (ceil_div(lines, _THREADS // columns) * ceil_div(blocks, columns),),
            *(rows, data, scale, given, copy, len(rows), lines, rows.stride(0)),
            *(*constants, layout.pads_data, converts, sm),
            num_warps=_THREADS // problem.target.warp_size,
            enable_fp_fusion=False,
        )
        return nvfp4_tensor(data, scale, given if copy is None else copy, name, shape, x.dtype)

    return run
