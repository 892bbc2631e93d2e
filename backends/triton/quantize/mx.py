"""Quantizing to MXFP4 and MXFP8, straight into either layout."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.e8m0 import E8M0_NAN, decode_e8m0
from lowprec.backends.triton.codecs.fp4_decode import scale_offsets
from lowprec.backends.triton.codecs.numerics import decode_e4m3, encode_e4m3, load_input, sm_of, widen
from lowprec.backends.triton.codecs.nvfp4_encode import (
    block_amax,
    encode_blocks,
    halves,
    round_to_e2m1,
    side_by_side,
)
from lowprec.backends.triton.codecs.nvfp4_search import neighbours_added
from lowprec.backends.triton.launch import Launch, tile_columns, wait_for_previous_kernel
from lowprec.backends.triton.quantize.base import RowQuantizer
from lowprec.binding import BoundQuantizer, Part, meta
from lowprec.formats import ceil_div, part_shapes
from lowprec.formats.layouts import LINEAR, SCALE_TILE_COLUMNS
from lowprec.formats.mx import E8M0, MX_BLOCK, MX_SEARCH_STEPS, rule_offset
from lowprec.tensor import QuantizedTensor, assemble
from lowprec.torch_shims import allocator

_TILE_BLOCKS = 128
_THREADS = 128
_STEPS = tl.constexpr(MX_SEARCH_STEPS)
_COUNT = tl.constexpr(len(MX_SEARCH_STEPS))
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _reciprocal(scale: tl.tensor) -> tl.tensor:
    return decode_e8m0(254 - scale)


@triton.jit
def _best_scale(x: tl.tensor, own: tl.tensor, BITS: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Errors are scaled and added as the reference's are, so that ties fall alike."""
    best = own
    least = tl.full(own.shape, float("inf"), tl.float32)
    for index in tl.static_range(_COUNT):
        candidate = tl.minimum(tl.maximum(own + _STEPS[index], 0), E8M0_NAN - 1)
        scaled = x * _reciprocal(candidate)[:, None]
        if BITS == 4:
            rounded = round_to_e2m1(scaled)
        else:
            rounded = decode_e4m3(encode_e4m3(scaled, False, SM), False, SM).to(tl.float32)
        errors = (rounded - scaled) * decode_e8m0(127 + candidate - own)[:, None]
        fours = neighbours_added(neighbours_added(errors * errors))
        error = neighbours_added(neighbours_added(neighbours_added(fours))).reshape(own.shape)
        best = tl.where(error < least, candidate, best)
        least = tl.where(error < least, error, least)
    return best


@triton.jit
def store_blocks(
    values: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    padded_m: tl.tensor,
    rule: tl.tensor,
    BLOCKS: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    HAS_FP4_CVT: tl.constexpr,
    SEARCHES: tl.constexpr,
    SM: tl.constexpr,
    BY_HALVES: tl.constexpr = False,
) -> None:
    """Quantize `values` [blocks, 32], each at its `row` and `column`. BY_HALVES, two threads have a block."""
    # As integers, magnitudes keep their order, and NaN lies above Inf.
    if BITS == 4:
        low, high = halves(values)
        amax = tl.max(block_amax(low, high, SM).to(tl.int32, bitcast=True).reshape(values.shape[0], 2), 1)
    else:
        amax = tl.max(widen(values).to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    finite = amax < _INFINITY_BITS
    byte = tl.maximum((amax + rule) >> 23, 0)
    if SEARCHES:
        byte = _best_scale(widen(values), byte, BITS, SM)
    multiplier = _reciprocal(byte)
    if BITS == 4:
        twice = multiplier[:, None].broadcast_to(values.shape[0], 2).reshape(low.shape[0])
        codes = encode_blocks(low, high, twice, HAS_FP4_CVT, SM, POWER_OF_TWO=True)
        codes = tl.where(finite[:, None], codes.reshape(values.shape[0], 2), 0)
    else:
        codes = encode_e4m3(tl.where(finite[:, None], widen(values) * multiplier[:, None], 0.0), False, SM)

    ITEMS: tl.constexpr = codes.shape[1]
    items = ((row * BLOCKS + column) * ITEMS)[:, None] + tl.arange(0, ITEMS)[None, :]
    if BY_HALVES:
        # In one dimension the stores stay narrow, and so in the threads that have the codes.
        inside = inside.broadcast_to(items.shape).ravel()
        items, codes = items.ravel(), codes.ravel()
    tl.store(data.to(tl.pointer_type(codes.dtype)) + items, codes, mask=inside)
    in_scales = (row < padded_m) & (column < (BLOCKS if LAYOUT == "linear" else (BLOCKS + 3) // 4 * 4))
    scales = scale + scale_offsets(row, column, BLOCKS, LAYOUT)
    tl.store(scales, tl.where(finite, byte, E8M0_NAN).to(tl.uint8), mask=in_scales)


@triton.jit(do_not_specialize=["m", "padded_m", "rule"])
def _quantize_mx_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    padded_m: tl.tensor,
    row_stride: tl.tensor,
    rule: tl.tensor,
    BLOCKS: tl.constexpr,
    UP: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    HAS_FP4_CVT: tl.constexpr,
    SEARCHES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes ROWS by COLUMNS scales, padding too, and their codes. A row has BLOCKS blocks.

    `rule` is from `rule_offset`. Padding is quantized as zeros, whose byte is 0.
    """
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (BLOCKS + COLUMNS - 1) // COLUMNS
    COUNT: tl.constexpr = ROWS * COLUMNS
    index = tl.arange(0, COUNT)
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + index // COLUMNS
    column = tl.program_id(0) % ACROSS * COLUMNS + index % COLUMNS
    inside = ((row < m) & (column < BLOCKS))[:, None]
    first = (x + row * row_stride + column * 32)[:, None]
    if BITS == 4:
        # Loading a block in quarters keeps it in one thread, which packs it with no shuffle.
        first += tl.arange(0, 8)[None, :]
        a, b = load_input(first, inside, UP, SM, GATE), load_input(first + 8, inside, UP, SM, GATE)
        c, d = load_input(first + 16, inside, UP, SM, GATE), load_input(first + 24, inside, UP, SM, GATE)
        values = side_by_side(side_by_side(a, b), side_by_side(c, d))
    else:
        values = load_input(first + tl.arange(0, 32)[None, :], inside, UP, SM, GATE)

    store_blocks(
        values,
        data,
        scale,
        row,
        column,
        inside,
        padded_m,
        rule,
        BLOCKS,
        LAYOUT,
        BITS,
        HAS_FP4_CVT,
        SEARCHES,
        SM,
    )


class MxQuantizer(RowQuantizer):
    def _launch(self, rows: torch.Tensor, result: QuantizedTensor) -> Launch:
        problem = self.problem
        blocks = problem.k // MX_BLOCK
        columns = max(tile_columns(problem.k, _TILE_BLOCKS * MX_BLOCK) // MX_BLOCK, SCALE_TILE_COLUMNS)
        tile_rows = _TILE_BLOCKS // columns
        padded_m = result.scale.numel() // result.scale.shape[-1]
        return Launch(
            _quantize_mx_kernel,
            (ceil_div(padded_m, tile_rows) * ceil_div(blocks, columns),),
            problem.target,
            {"x": None, "data": torch.uint8, "scale": torch.uint8},
            m=len(rows),
            padded_m=padded_m,
            row_stride=rows.stride(0),
            rule=rule_offset(result.format.spec, problem.scale_rule),
            BLOCKS=blocks,
            UP=problem.k if problem.gated else None,
            GATE=problem.activation,
            ROWS=tile_rows,
            COLUMNS=columns,
            LAYOUT=result.layout,
            BITS=result.format.spec.element.bits,
            HAS_FP4_CVT=bool(sm_of(problem.target)) and problem.target.has_fp4_mma,
            SEARCHES=problem.searches,
            num_warps=_THREADS // problem.target.warp_size,
            enable_fp_fusion=False,
            **self.register_options(),
        )

    def bind_readable(self, x: torch.Tensor, static_scale: Part) -> BoundQuantizer:
        format, dtype, layout, _ = self.problem.result
        assert format is not None
        layout = layout or LINEAR
        shape = (*x.shape[:-1], self.problem.k)
        data_shape, scale_shape = part_shapes(format, shape, layout)
        parts = (meta(data_shape, dtype), meta(scale_shape, E8M0))
        result = assemble(*parts, None, format, layout, MX_BLOCK, x.dtype, shape)
        quantize = self._launch(as_rows(x), result)
        allocate_data, allocate_scale = (allocator(part, self.problem.device) for part in parts)

        def run(x: torch.Tensor, static_scale: Part) -> tuple[torch.Tensor, torch.Tensor, None]:
            data = allocate_data()
            scale = allocate_scale()
            quantize(x, data, scale)
            return data, scale, None

        return BoundQuantizer(run, result)
