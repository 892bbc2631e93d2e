"""The scale of a whole tensor, from its largest finite magnitude."""

import torch
import triton
import triton.language as tl

from lowprec.backends.portable.launch import launch, tile_columns
from lowprec.backends.portable.numerics import finite_magnitude, widen
from lowprec.formats import ceil_div
from lowprec.platform import Target

_TILE = 8192
_PROGRAMS_PER_PROCESSOR = 8
# Up to here, one program takes less time than a second launch.
_TILES_FOR_ONE_PROGRAM = 2


@triton.jit(do_not_specialize=["m", "tiles"])
def _amax_kernel(
    x: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    row_stride: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FINAL: tl.constexpr,
    FLOOR: tl.constexpr,
    LIMIT: tl.constexpr,
    INVERT: tl.constexpr,
) -> None:
    """Each program strides over the tiles of x and stores their amax or, if FINAL, the scale."""
    across = tl.cdiv(k, COLUMNS)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    tile = tl.program_id(0)
    while tile < tiles:
        rows = ((tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        values = tl.load(x + rows * row_stride + columns, mask=(rows < m) & (columns < k), other=0.0)
        largest = tl.maximum(largest, finite_magnitude(widen(values)))
        tile += tl.num_programs(0)
    result = tl.max(largest)
    if FINAL:
        result = tl.maximum(result, FLOOR)
        if INVERT:
            result = tl.div_rn(LIMIT, result)
        else:
            result = tl.div_rn(result, LIMIT)
    tl.store(out + tl.program_id(0), result)


def tensor_scale(x: torch.Tensor, target: Target, floor: float, limit: float, invert: bool) -> torch.Tensor:
    """max(amax, floor) / limit, or its inverse, of a matrix; of shape [1]."""
    m, k = x.shape
    columns = tile_columns(k, _TILE)
    tiles = ceil_div(m, _TILE // columns) * ceil_div(k, columns)
    final = tiles <= _TILES_FOR_ONE_PROGRAM
    programs = 1 if final else min(tiles, _PROGRAMS_PER_PROCESSOR * target.processors)
    out = torch.empty(programs, dtype=torch.float32, device=x.device)
    launch(
        _amax_kernel,
        (programs,),
        *(x, out, m, k, x.stride(0), tiles, _TILE // columns, columns, final, floor, limit, invert),
        num_warps=8,
    )
    return out if final else tensor_scale(out[None], target, floor, limit, invert)
