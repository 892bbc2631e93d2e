"""Widening FP8 to floats."""

import math

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.aiter_tiles import tiled_columns, tiled_rows
from lowprec.backends.triton.codecs.numerics import decode_e4m3, narrow
from lowprec.backends.triton.launch import launch, tile_columns, wait_for_previous_kernel
from lowprec.formats import FNUZ, FP8_BLOCK, Format, ceil_div
from lowprec.formats.layouts import AITER_TILES
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_TILE = 4096
_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit(do_not_specialize=["m", "matrix_rows"])
def _dequantize_fp8_kernel(
    data: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    matrix_rows: tl.tensor,
    row_stride: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
    TILED: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes ROWS by COLUMNS values: the codes, times their scales unless `scale` is None."""
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < m) & (columns < K)
    if TILED:
        data += tiled_rows(rows, K) + tiled_columns(columns)
    else:
        data += rows * row_stride + columns
    codes = tl.load(data, mask=inside, other=0)
    values = decode_e4m3(codes, FNUZ, SM).to(tl.float32)
    if scale is not None:
        if FORMAT == "fp8_tensor":
            values *= tl.load(scale)
        elif FORMAT == "fp8_token":
            values *= tl.load(scale + rows, mask=rows < m, other=1.0)
        else:
            bands = rows
            if FORMAT == "fp8_block":
                bands = rows // matrix_rows * tl.cdiv(matrix_rows, _BLOCK) + rows % matrix_rows // _BLOCK
            values *= tl.load(
                scale + bands * ((K + GROUP - 1) // GROUP) + columns // GROUP, mask=inside, other=1.0
            )
    tl.store(out + rows * K + columns, narrow(values, out.dtype.element_ty), mask=inside)


def widen_codes(q: QuantizedTensor, dtype: torch.dtype, target: Target, scaled: bool = True) -> torch.Tensor:
    data = as_rows(q.data.view(torch.uint8))
    out = data.new_empty(q.shape, dtype=dtype)
    m, k = data.shape
    tiled = q.layout == AITER_TILES
    columns = tile_columns(k, _TILE // 16 if tiled else _TILE)
    matrix_rows = math.prod(q.shape[-2:-1]) if q.format is Format.FP8_BLOCK else m
    launch(
        _dequantize_fp8_kernel,
        (ceil_div(m, _TILE // columns) * ceil_div(k, columns),),
        target,
        data=data,
        scale=q.scale.contiguous() if scaled else None,
        out=out,
        m=m,
        matrix_rows=matrix_rows,
        row_stride=data.stride(0),
        K=k,
        GROUP=q.group_size,
        ROWS=_TILE // columns,
        COLUMNS=columns,
        FORMAT=q.format.value,
        FNUZ=q.data.dtype == FNUZ,
        TILED=tiled,
    )
    return out
