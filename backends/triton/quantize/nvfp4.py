"""Quantizing to NVFP4, straight into any public layout."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.fp4_decode import scale_offsets
from lowprec.backends.triton.codecs.numerics import FN_NAN, is_usable_scale, load_input, sm_of, usable_or_nan
from lowprec.backends.triton.codecs.nvfp4_encode import block_amax, block_scale, encode_blocks
from lowprec.backends.triton.codecs.nvfp4_search import best_scale
from lowprec.backends.triton.launch import Launch, tile_columns, wait_for_previous_kernel
from lowprec.backends.triton.quantize.amax import bind_tensor_scale
from lowprec.backends.triton.quantize.base import RowQuantizer
from lowprec.binding import BoundQuantizer, Part, meta
from lowprec.formats import FN, NVFP4_BLOCK, Format, ceil_div, part_shapes
from lowprec.formats.layouts import LINEAR, SCALE_TILE_COLUMNS
from lowprec.tensor import QuantizedTensor, nvfp4_tensor
from lowprec.torch_shims import allocator

_WIDEST_TILE = 128  # in blocks


@triton.jit
def block_masks(
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    padded_m: tl.tensor,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which blocks lie in the input, in padded codes, and in padded scales."""
    inside = row < m
    in_data = row < padded_m
    in_scales = row < padded_m
    if BLOCKS % COLUMNS:
        inside &= column < BLOCKS
        in_data &= column < BLOCKS
        in_scales &= column < (BLOCKS if LAYOUT == "linear" else (BLOCKS + 3) // 4 * 4)
    return inside, in_data, in_scales


@triton.jit
def store_blocks(
    low: tl.tensor,
    high: tl.tensor,
    g: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    in_data: tl.tensor,
    in_scales: tl.tensor,
    BLOCKS: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_FP4_CVT: tl.constexpr,
    SEARCHES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Quantize blocks, given as two halves of 8, under the global scale `g`."""
    # An unusable scale spoils every block, and leaves the padding zero.
    amax_limit = tl.where(is_usable_scale(g), float("inf"), 0.0)
    g = tl.where(is_usable_scale(g), g, 1.0)

    amax = block_amax(low, high, SM)
    finite = (amax < amax_limit) | ~inside
    codes, _, multiplier = block_scale(amax, g, SM)
    if SEARCHES:
        codes, multiplier = best_scale(low, high, codes, g, SM)
    packed = encode_blocks(low, high, multiplier, HAS_FP4_CVT, SM)

    if LAYOUT == "128x4_shuffled":
        row = (row & ~31) | (row & 3) << 3 | (row & 31) >> 2
    else:
        in_data = inside
    blocks = data.to(tl.pointer_type(tl.uint64)) + row * BLOCKS + column
    tl.store(blocks, tl.where(finite, packed, 0), mask=in_data)
    scales = scale + scale_offsets(row, column, BLOCKS, LAYOUT)
    tl.store(scales, tl.where(finite, codes, FN_NAN), mask=in_scales)


@triton.jit(do_not_specialize=["m", "padded_m"])
def _quantize_nvfp4_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    static_scale: tl.tensor,
    global_scale: tl.tensor,
    m: tl.tensor,
    padded_m: tl.tensor,
    row_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    UP: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    HAS_FP4_CVT: tl.constexpr,
    SEARCHES: tl.constexpr,
    SCALED_BY_ROWS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes ROWS by COLUMNS scales, padding too, and their codes. A row has BLOCKS blocks.

    A block is loaded as two halves of 8, which keeps it in one thread: its maximum needs no shuffle, and
    its scale is worked out once.
    """
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (BLOCKS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0)
    index = tl.arange(0, ROWS * COLUMNS)
    row = (tile // ACROSS).to(tl.int64) * ROWS + index // COLUMNS
    # Wider stores would take the blocks to other threads, through shared memory.
    column = tl.max_contiguous(tile % ACROSS * COLUMNS + index % COLUMNS, 1)
    inside, in_data, in_scales = block_masks(row, column, m, padded_m, BLOCKS, COLUMNS, LAYOUT)
    first = (x + row * row_stride + column * 16)[:, None] + tl.arange(0, 8)[None, :]
    low, high = (
        load_input(first, inside[:, None], UP, SM, GATE),
        load_input(first + 8, inside[:, None], UP, SM, GATE),
    )
    if SCALED_BY_ROWS:
        g = tl.load(static_scale + row, mask=row < m, other=1.0)
    else:
        g = tl.load(static_scale)
    if global_scale is not None:
        tl.store(global_scale, usable_or_nan(g), mask=tile == 0)
    store_blocks(
        low,
        high,
        g,
        data,
        scale,
        row,
        column,
        inside,
        in_data,
        in_scales,
        BLOCKS,
        LAYOUT,
        HAS_FP4_CVT,
        SEARCHES,
        SM,
    )


class Nvfp4Quantizer(RowQuantizer):
    def _launch(self, rows: torch.Tensor, result: QuantizedTensor) -> Launch:
        problem = self.problem
        blocks = problem.k // NVFP4_BLOCK
        columns = max(tile_columns(problem.k, _WIDEST_TILE * NVFP4_BLOCK) // NVFP4_BLOCK, SCALE_TILE_COLUMNS)
        # More blocks a thread hide the scattered stores of tiled scales, where there are registers for them.
        threads = _WIDEST_TILE if problem.gated else _WIDEST_TILE // 2
        tile_blocks = _WIDEST_TILE if problem.gated or problem.searches else 2 * _WIDEST_TILE
        if problem.gated and result.layout != LINEAR:
            # Two rows of a tile of scales at once.
            threads = tile_blocks = 2 * _WIDEST_TILE
        tile_rows = tile_blocks // columns
        padded_m = result.scale.numel() // result.scale.shape[-1]
        return Launch(
            _quantize_nvfp4_kernel,
            (ceil_div(padded_m, tile_rows) * ceil_div(blocks, columns),),
            problem.target,
            {"x": None, "data": None, "scale": torch.uint8, "static_scale": None, "global_scale": None},
            m=len(rows),
            padded_m=padded_m,
            row_stride=rows.stride(0),
            BLOCKS=blocks,
            UP=problem.k if problem.gated else None,
            GATE=problem.activation,
            ROWS=tile_rows,
            COLUMNS=columns,
            LAYOUT=result.layout,
            HAS_FP4_CVT=bool(sm_of(problem.target)) and problem.target.has_fp4_mma,
            SEARCHES=problem.searches,
            SCALED_BY_ROWS=result.global_scale is not None and result.global_scale.ndim > 0,
            num_warps=threads // problem.target.warp_size,
            enable_fp_fusion=False,
            **self.register_options(),
        )

    def bind_readable(self, x: torch.Tensor, static_scale: Part) -> BoundQuantizer:
        rows = as_rows(x)
        layout = self.problem.result.layout or LINEAR
        shape = (*x.shape[:-1], self.problem.k)
        data_shape, scale_shape = part_shapes(Format.NVFP4, shape, layout)
        # Experts' rows each bring their own global scale.
        global_shape = () if static_scale is None else static_scale.shape
        parts = (meta(data_shape, torch.uint8), meta(scale_shape, FN), meta(global_shape, torch.float32))
        result = nvfp4_tensor(*parts, layout, shape, x.dtype)
        quantize = self._launch(rows, result)
        allocate_data, allocate_scale, allocate_global = (
            allocator(part, self.problem.device) for part in parts
        )
        find_scale = bind_tensor_scale(rows, self.problem, ()) if static_scale is None else None

        def run(x: torch.Tensor, static_scale: Part) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            data = allocate_data()
            scale = allocate_scale()
            if static_scale is not None and global_shape:
                global_scale = static_scale
                quantize(x, data, scale, static_scale, None)
            elif find_scale is None:
                global_scale = allocate_global()
                quantize(x, data, scale, static_scale, global_scale)
            else:
                global_scale = find_scale(x)
                quantize(x, data, scale, global_scale, None)
            return data, scale, global_scale

        return BoundQuantizer(run, result)
