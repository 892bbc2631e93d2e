"""Quantizing to NVFP4, straight into any public layout."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.numerics import FN_NAN, is_usable_scale, load_input, sm_of, usable_or_nan
from lowprec.backends.triton.codecs.nvfp4_decode import scale_offsets
from lowprec.backends.triton.codecs.nvfp4_encode import block_amax, block_scale, encode_words
from lowprec.backends.triton.codecs.nvfp4_search import best_scale
from lowprec.backends.triton.launch import launch, tile_columns, wait_for_previous_kernel
from lowprec.backends.triton.quantize.amax import tensor_scale
from lowprec.formats import NVFP4_BLOCK, Format, ceil_div, part_shapes
from lowprec.formats.layouts import LINEAR, SCALE_TILE_COLUMNS
from lowprec.interfaces import QuantizePlan, QuantizeProblem
from lowprec.tensor import QuantizedTensor, nvfp4_tensor

_WIDEST_TILE = 128  # in blocks


@triton.jit(do_not_specialize=["m", "padded_m"])
def _quantize_nvfp4_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    given: tl.tensor,
    global_scale: tl.tensor,
    m: tl.tensor,
    padded_m: tl.tensor,
    row_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONVERTS: tl.constexpr,
    SEARCHES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes ROWS by COLUMNS scales, padding too, and their codes. A row has BLOCKS blocks.

    A block is loaded as two halves of 8, which keeps it in one thread: its maximum needs no shuffle, and
    its scale is worked out once.
    """
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (BLOCKS + COLUMNS - 1) // COLUMNS
    tile, index = tl.program_id(0), tl.arange(0, ROWS * COLUMNS)
    row = (tile // ACROSS).to(tl.int64) * ROWS + index // COLUMNS
    column = tile % ACROSS * COLUMNS + index % COLUMNS
    inside, in_data, in_scales = row < m, row < padded_m, row < padded_m
    if BLOCKS % COLUMNS:
        inside &= column < BLOCKS
        in_data &= column < BLOCKS
        in_scales &= column < (BLOCKS if LAYOUT == "linear" else (BLOCKS + 3) // 4 * 4)
    first = (x + row * row_stride + column * 16)[:, None] + tl.arange(0, 8)[None, :]
    low, high = load_input(first, inside[:, None], UP, SM), load_input(first + 8, inside[:, None], UP, SM)
    g = tl.load(given)
    if global_scale is not None:
        tl.store(global_scale, usable_or_nan(g), mask=tile == 0)
    # An unusable scale spoils every block, and leaves the padding zero.
    amax_limit = tl.where(is_usable_scale(g), float("inf"), 0.0)
    g = tl.where(is_usable_scale(g), g, 1.0)

    amax = block_amax(low, high, SM)
    finite = (amax < amax_limit) | ~inside
    codes, _, multiplier = block_scale(amax, g, SM)
    if SEARCHES:
        codes, multiplier = best_scale(low, high, codes, g, SM)
    packed = encode_words(high, multiplier, CONVERTS, SM).to(tl.uint64) << 32
    packed |= encode_words(low, multiplier, CONVERTS, SM).to(tl.uint64)

    if LAYOUT == "128x4_shuffled":
        row = (row & ~31) | (row & 3) << 3 | (row & 31) >> 2
    else:
        in_data = inside
    blocks = data.to(tl.pointer_type(tl.uint64)) + row * BLOCKS + column
    tl.store(blocks, tl.where(finite, packed, 0), mask=in_data)
    scales = scale + scale_offsets(row, column, BLOCKS, LAYOUT)
    tl.store(scales, tl.where(finite, codes, FN_NAN), mask=in_scales)


def plan(problem: QuantizeProblem) -> QuantizePlan:
    k, layout, target = problem.k, problem.result.layout or LINEAR, problem.target
    blocks = k // NVFP4_BLOCK
    columns = max(tile_columns(k, _WIDEST_TILE * NVFP4_BLOCK) // NVFP4_BLOCK, SCALE_TILE_COLUMNS)
    # More blocks a thread hide the scattered stores of tiled scales, where there are registers for them.
    threads = _WIDEST_TILE if problem.gated else _WIDEST_TILE // 2
    tile_blocks = _WIDEST_TILE if problem.gated or problem.searches else 2 * _WIDEST_TILE
    tile_rows, converts = tile_blocks // columns, bool(sm_of(target)) and target.has_fp4_unit

    def run(x: torch.Tensor, given: torch.Tensor | None) -> QuantizedTensor:
        rows, shape = as_rows(x), (*x.shape[:-1], k)
        data, scale = (
            x.new_empty(size, dtype=torch.uint8) for size in part_shapes(Format.NVFP4, shape, layout)
        )
        if given is None:
            given, copy = tensor_scale(rows, problem).view(()), None
        else:
            copy = torch.empty_like(given)
        padded_m = scale.numel() // scale.shape[-1]
        launch(
            _quantize_nvfp4_kernel,
            (ceil_div(padded_m, tile_rows) * ceil_div(blocks, columns),),
            target,
            *(rows, data, scale, given, copy, len(rows), padded_m, rows.stride(0)),
            *(blocks, k if problem.gated else None, tile_rows, columns, layout, converts, problem.searches),
            num_warps=threads // target.warp_size,
            enable_fp_fusion=False,
        )
        return nvfp4_tensor(data, scale, given if copy is None else copy, layout, shape, x.dtype)

    return run
