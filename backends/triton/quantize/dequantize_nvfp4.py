"""Unpacking NVFP4 to floats."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import dense
from lowprec.backends.common.operands import readable
from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.codecs.nvfp4_decode import TILE_FACTOR, load_nvfp4
from lowprec.backends.triton.launch import launch, tile_columns, wait_for_previous_kernel
from lowprec.formats import ceil_div
from lowprec.formats.layouts import FRAGMENT_COLUMNS
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_ROWS = 16
_WIDEST_TILE = 256
_WARPS = 4


@triton.jit(do_not_specialize=["n"])
def _dequantize_nvfp4_kernel(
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
    EXACT: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes ROWS by COLUMNS values of code * scale, over `divisor` unless that is None."""
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    down = tl.program_id(0) // ACROSS
    across = tl.program_id(0) % ACROSS
    tile = load_nvfp4(
        data, scale, down, across, n, K, ROWS, COLUMNS, 1, K % COLUMNS != 0, LAYOUT, False, tl.bfloat16, SM
    )
    rows = (down.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    values = widen(tile) * TILE_FACTOR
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


def unpack(
    q: QuantizedTensor,
    dtype: torch.dtype,
    target: Target,
    divisor: torch.Tensor | None = None,
    exact: bool = False,
) -> torch.Tensor:
    """code * scale / divisor. `divisor` may be one for each row. Only `exact` divides."""
    q = readable(q)
    out = q.data.new_empty(q.shape, dtype=dtype)
    k = out.shape[-1]
    n = out.numel() // k
    columns = max(tile_columns(k, _WIDEST_TILE), FRAGMENT_COLUMNS)
    launch(
        _dequantize_nvfp4_kernel,
        (ceil_div(n, _ROWS) * ceil_div(k, columns),),
        target,
        data=dense(q.data),
        scale=dense(q.scale).view(torch.uint8),
        divisor=None if divisor is None else divisor.contiguous(),
        out=out,
        n=n,
        DIVISOR_STRIDE=int(divisor is not None and divisor.ndim > 0),
        K=k,
        ROWS=_ROWS,
        COLUMNS=columns,
        LAYOUT=q.layout,
        EXACT=exact,
        num_warps=_WARPS,
    )
    return out
