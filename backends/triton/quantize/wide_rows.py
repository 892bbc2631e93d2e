"""A GELU and the per-token quantize of its wide rows in one pass, for compiled graphs."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.activations import gate_factor
from lowprec.backends.triton.codecs.numerics import (
    divide_by_shared,
    encode_e4m3,
    finite_magnitude,
    fp8_scale,
    narrow,
    widen,
)
from lowprec.backends.triton.launch import Launch, wait_for_previous_kernel
from lowprec.binding import Part, are_views
from lowprec.platform import Target

# A row is held in pieces, since the next power of two could double its work.
_PIECE = 2048
_WARPS = 8


@triton.jit
def _pieces(
    row: tl.tensor, K: tl.constexpr, PIECE: tl.constexpr, GELU: tl.constexpr, SM: tl.constexpr
) -> tl.tuple:
    pieces: tl.tuple = ()
    for first in tl.static_range(0, K, PIECE):
        columns = first + tl.arange(0, PIECE)
        values = tl.load(row + columns, mask=columns < K, other=0.0)
        if GELU is not None:
            values = narrow(gate_factor(widen(values), GELU, SM), values.dtype)
        pieces += (values,)
    return pieces


@triton.jit
def _store_codes(
    row: tl.tensor, pieces: tl.tuple, scale: tl.tensor, K: tl.constexpr, SM: tl.constexpr
) -> None:
    PIECE: tl.constexpr = pieces[0].shape[0]
    for index in tl.static_range(len(pieces)):
        columns = index * PIECE + tl.arange(0, PIECE)
        codes = encode_e4m3(divide_by_shared(widen(pieces[index]), scale), False, SM)
        tl.store(row + columns, codes, mask=columns < K)


@triton.jit
def _gelu_quantize_kernel(
    x: tl.tensor,
    prefix: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    x_stride: tl.tensor,
    prefix_stride: tl.tensor,
    K: tl.constexpr,
    PREFIX: tl.constexpr,
    PIECE: tl.constexpr,
    GELU: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program quantizes one row: PREFIX values as they are, and then the GELU of K others."""
    wait_for_previous_kernel(SM)
    row = tl.program_id(0).to(tl.int64)
    activated = _pieces(x + row * x_stride, K, PIECE, GELU, SM)
    pieces = activated
    if prefix is not None:
        plain = _pieces(prefix + row * prefix_stride, PREFIX, PIECE, None, SM)
        pieces += plain
    magnitudes = tl.zeros((PIECE,), tl.float32)
    for index in tl.static_range(len(pieces)):
        magnitudes = tl.maximum(magnitudes, finite_magnitude(pieces[index], SM))
    row_scale = fp8_scale(tl.max(magnitudes), False)
    tl.store(scale + row, row_scale)
    data += row * (PREFIX + K)
    if prefix is not None:
        _store_codes(data, plain, row_scale, PREFIX, SM)
    _store_codes(data + PREFIX, activated, row_scale, K, SM)


def _readable(x: torch.Tensor, prefix: Part) -> tuple[torch.Tensor, Part]:
    return as_rows(x), None if prefix is None else as_rows(prefix)


def bind_gelu_quantize(target: Target, gelu: str, x: torch.Tensor, prefix: Part) -> Callable[..., None]:
    """`run(x, prefix, data, scale)` for tensors like these. It fills the contiguous `data` and `scale`."""
    rows, prefix_rows = _readable(x, prefix)
    quantize = Launch(
        _gelu_quantize_kernel,
        (len(rows),),
        target,
        {"x": None, "prefix": None, "data": torch.uint8, "scale": None},
        x_stride=rows.stride(0),
        prefix_stride=0 if prefix_rows is None else prefix_rows.stride(0),
        K=rows.shape[1],
        PREFIX=0 if prefix_rows is None else prefix_rows.shape[1],
        PIECE=_PIECE,
        GELU=gelu,
        num_warps=_WARPS,
        enable_fp_fusion=False,
    )
    if are_views((rows, prefix_rows), (x, prefix)):
        return quantize
    # Each call's copies have the strides and the alignment of these.
    return lambda x, prefix, data, scale: quantize(*_readable(x, prefix), data, scale)
