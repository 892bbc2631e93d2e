"""Unpacking NVFP4 and MX to floats."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.operands import dense_parts
from lowprec.backends.triton.codecs.block_decode import format_constants, load_blocks
from lowprec.backends.triton.codecs.fp4_decode import TILE_FACTOR
from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.launch import Launch, tile_columns, wait_for_previous_kernel
from lowprec.formats import ceil_div
from lowprec.formats.layouts import FRAGMENT_COLUMNS
from lowprec.platform import Target, made_current
from lowprec.tensor import QuantizedTensor

_ROWS = 16
_WIDEST_TILE = 256
_WARPS = 4


@triton.jit(do_not_specialize=["n"])
def _dequantize_blocks_kernel(
    data: tl.tensor,
    scale: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    DIVISOR_STRIDE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    MX: tl.constexpr,
    EXACT: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes ROWS by COLUMNS values of code * scale, over `divisor` unless that is None."""
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    down = tl.program_id(0) // ACROSS
    across = tl.program_id(0) % ACROSS
    RAGGED_K: tl.constexpr = K % COLUMNS != 0
    # MXFP8's smallest values lie below bfloat16's range.
    DTYPE: tl.constexpr = tl.bfloat16 if BITS == 4 else tl.float32
    tile = load_blocks(
        data, scale, down, across, n, K, ROWS, COLUMNS, 1, RAGGED_K, LAYOUT, False, BITS, MX, DTYPE, SM
    )
    rows = (down.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    values = widen(tile)
    if not MX:
        values *= TILE_FACTOR
    if divisor is not None:
        if DIVISOR_STRIDE == 0:
            g = tl.load(divisor)
        else:
            g = tl.load(divisor + rows * DIVISOR_STRIDE, mask=rows < n, other=1.0)
        if EXACT:
            values = tl.div_rn(values, g)
        else:
            values *= tl.div_rn(1.0, g)
    tl.store(out + rows * K + columns, narrow(values, out.dtype.element_ty), mask=(rows < n) & (columns < K))


def bind_unpack(
    q: QuantizedTensor, target: Target, divides_by_rows: bool = False, exact: bool = False
) -> Launch:
    """For a `q` from `dense_parts`. A call takes its data, its scales, a divisor or None, and `out`."""
    k = q.shape[-1]
    n = q.shape.numel() // k
    columns = max(tile_columns(k, _WIDEST_TILE), FRAGMENT_COLUMNS)
    return Launch(
        _dequantize_blocks_kernel,
        (ceil_div(n, _ROWS) * ceil_div(k, columns),),
        target,
        {"data": torch.uint8, "scale": torch.uint8, "divisor": None, "out": None},
        n=n,
        DIVISOR_STRIDE=int(divides_by_rows),
        K=k,
        ROWS=_ROWS,
        COLUMNS=columns,
        LAYOUT=q.layout,
        EXACT=exact,
        # Blackwell's ptxas spills with fewer.
        num_warps=2 * _WARPS if target.has_fp4_mma else _WARPS,
        **format_constants(q.format.spec),
    )


def unpack(q: QuantizedTensor, dtype: torch.dtype, target: Target, exact: bool) -> torch.Tensor:
    """code * scale, over the global scale if there is one. Only `exact` divides."""
    q = dense_parts(q)
    out = q.data.new_empty(q.shape, dtype=dtype)
    divisor = None if q.global_scale is None else q.global_scale.contiguous()
    divides_by_rows = divisor is not None and divisor.ndim > 0
    with made_current(q.device):
        bind_unpack(q, target, divides_by_rows, exact and divisor is not None)(q.data, q.scale, divisor, out)
    return out
