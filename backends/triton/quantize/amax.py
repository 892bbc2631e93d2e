"""The scale of a whole tensor, from its largest finite magnitude."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import finite_magnitude, load_input
from lowprec.backends.triton.launch import Launch, tile_columns, wait_for_previous_kernel
from lowprec.binding import meta
from lowprec.formats import (
    FP8_AMAX_FLOOR,
    FP8_MAX,
    NVFP4_AMAX_FLOOR,
    NVFP4_MAX,
    ceil_div,
    next_power_of_2,
)
from lowprec.interfaces import QuantizeProblem, in_last_bucket, row_bucket
from lowprec.torch_shims import allocator

_TILE = 4096
_THREADS = 256
# As many as run at once, so that they sweep the tensor together.
_PROGRAMS_PER_SM = 6
# Up to here, one program takes less time than a second launch.
_TILES_FOR_ONE_PROGRAM = 4


@triton.jit(do_not_specialize=["m", "tiles"])
def _amax_kernel(
    x: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    row_stride: tl.tensor,
    up_offset: tl.tensor,
    tiles: tl.tensor,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FINAL: tl.constexpr,
    FLOOR: tl.constexpr,
    LIMIT: tl.constexpr,
    INVERT: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Each program strides over the tiles of x and stores their amax or, if FINAL, the scale."""
    wait_for_previous_kernel(SM)
    across = tl.cdiv(k, COLUMNS)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    # From the end, so that the start is still in the cache for the pass that follows.
    tile = tiles - 1 - tl.program_id(0)
    while tile >= 0:
        rows = ((tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        values = load_input(x + rows * row_stride + columns, (rows < m) & (columns < k), up_offset, SM, GATE)
        largest = tl.maximum(largest, finite_magnitude(values, SM))
        tile -= tl.num_programs(0)
    result = tl.max(largest)
    if FINAL:
        result = tl.maximum(result, FLOOR)
        if INVERT:
            result = tl.div_rn(LIMIT, result)
        else:
            result = tl.div_rn(result, LIMIT)
    tl.store(out + tl.program_id(0), result)


def bind_tensor_scale(
    x: torch.Tensor, problem: QuantizeProblem, shape: tuple[int, ...]
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Finds NVFP4's global scale, or FP8's one scale, of a matrix like x. `shape` holds that one value."""
    is_divisor = problem.result.spec.has_global_scale
    m = len(x)
    k = problem.k
    # One row is never cut into narrow tiles, which would take it another launch.
    columns = min(next_power_of_2(k), _TILE) if m == 1 else tile_columns(k, _TILE)
    rows = _TILE // columns
    # The launches depend on the bucket alone, so that a new row count in it compiles nothing.
    bucket_tiles = ceil_div(row_bucket(m), rows) * ceil_div(k, columns)
    final = bucket_tiles <= _TILES_FOR_ONE_PROGRAM and not in_last_bucket(m)
    programs = 1 if final else _PROGRAMS_PER_SM * problem.target.num_sms
    if not in_last_bucket(m):
        programs = min(programs, bucket_tiles)
    like = meta(shape if final else (1, programs), torch.float32)
    allocate = allocator(like, problem.device)
    sweep = Launch(
        _amax_kernel,
        (programs,),
        problem.target,
        dict.fromkeys(("x", "out")),
        m=m,
        k=k,
        row_stride=x.stride(0),
        up_offset=k if problem.gated else None,
        tiles=ceil_div(m, rows) * ceil_div(k, columns),
        GATE=problem.activation,
        ROWS=rows,
        COLUMNS=columns,
        FINAL=final,
        FLOOR=NVFP4_AMAX_FLOOR if is_divisor else FP8_AMAX_FLOOR,
        LIMIT=NVFP4_MAX if is_divisor else FP8_MAX[problem.result.dtype],
        INVERT=is_divisor,
        num_warps=_THREADS // problem.target.warp_size,
        enable_fp_fusion=False,
    )
    finish = None if final else bind_tensor_scale(like, problem._replace(k=programs, gated=False), shape)

    def run(x: torch.Tensor) -> torch.Tensor:
        out = allocate()
        sweep(x, out)
        return out if finish is None else finish(out)

    return run
