"""FP8 activations by prepared MXFP4 weights, on the FP8 tensor cores.

Each call recodes the weight as E4M3 with a scale for each row, for torch's GEMM. That is exact while a row's
scales span at most 2^14. The tiles that have any other row are then computed again, from the MXFP4.
"""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import dense, row_scales
from lowprec.backends.common.operands import dense_parts
from lowprec.backends.triton.codecs.e8m0 import decode_e8m0
from lowprec.backends.triton.codecs.fp4_decode import load_fp4
from lowprec.backends.triton.codecs.numerics import decode_e4m3, encode_e4m3, narrow, widen
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.launch import launch, tile_columns, wait_for_previous_kernel
from lowprec.binding import Part
from lowprec.formats import FN, ceil_div
from lowprec.formats.layouts import FRAGMENT_COLUMNS, FRAGMENT_ROWS
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_BAND = tl.constexpr(FRAGMENT_ROWS)
# The largest code under the largest scale becomes 6 * 2^6, and E4M3 ends at 448.
_HEADROOM = tl.constexpr(6)
# A row's scale stays within 2^-64 and 2^64, so that its product with a token's is a normal float32.
_LEAST_BYTE = tl.constexpr(127 - 64)
_GREATEST_BYTE = tl.constexpr(127 + 64)
_WIDEST_TILE = 1024
_RECODE_WARPS = 8
_BLOCK_M = 128
_BLOCK_N = 64


@triton.jit
def _row_scale_bytes(scale: tl.tensor, band: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The E8M0 scale under which each row of a band is recoded."""
    COUNT: tl.constexpr = triton.next_power_of_2(K // 2)
    index = tl.arange(0, COUNT)
    blocks = tl.load(scale + band * (K // 2) + index, mask=index < K // 2, other=0).to(tl.int32)
    largest = tl.max(tl.max(blocks.reshape(COUNT // 32, 8, 2, 2), 3), 0).T.reshape(_BAND)
    return tl.minimum(tl.maximum(largest - _HEADROOM, _LEAST_BYTE), _GREATEST_BYTE)


@triton.jit(do_not_specialize=["n"])
def _recode_kernel(
    data: tl.tensor,
    scale: tl.tensor,
    codes: tl.tensor,
    row_scale: tl.tensor,
    inexact: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program recodes COLUMNS columns of a band of rows, and notes whether any value changed."""
    wait_for_previous_kernel(SM)
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    across = tl.program_id(0) % ACROSS
    RAGGED_K: tl.constexpr = K % COLUMNS != 0
    values = widen(
        load_fp4(
            data,
            scale,
            band,
            across,
            n,
            K,
            _BAND,
            COLUMNS,
            1,
            RAGGED_K,
            "prepared",
            False,
            True,
            tl.bfloat16,
            SM,
        )
    )
    byte = _row_scale_bytes(scale, band, K)
    multiplier = decode_e8m0(byte)
    recoded = encode_e4m3(values * decode_e8m0(254 - byte)[:, None], False, SM)
    changed = decode_e4m3(recoded, False, SM).to(tl.float32) * multiplier[:, None] != values

    rows = band * _BAND + tl.arange(0, _BAND)
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    tl.store(codes + rows[:, None] * K + columns, recoded, mask=columns < K)
    tl.store(inexact + tl.program_id(0), tl.max(changed.to(tl.int32)))
    if across == 0:
        tl.store(row_scale + rows, multiplier)


@triton.jit(do_not_specialize=["m"])
def _redo_inexact_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    inexact: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    ACROSS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program overwrites BLOCK_M by BLOCK_N results, if recoding changed any of their weights."""
    token_tile, channel_tile = mainloop.tile_of_program(m, n, BLOCK_M, BLOCK_N)
    NOTES: tl.constexpr = BLOCK_N // _BAND * ACROSS
    notes = channel_tile * NOTES + tl.arange(0, triton.next_power_of_2(NOTES))
    own = notes < tl.minimum((channel_tile + 1) * NOTES, n // _BAND * ACROSS)
    wait_for_previous_kernel(SM)
    if tl.max(tl.load(inexact + notes, mask=own, other=0)) == 0:
        return

    tokens = token_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = channel_tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = mainloop.zero_sums(1, BLOCK_N, BLOCK_M)
    for step in range(K // BLOCK_K):
        weights = load_fp4(
            data,
            scale,
            channel_tile,
            step,
            n,
            K,
            BLOCK_N,
            BLOCK_K,
            1,
            False,
            "prepared",
            False,
            True,
            tl.bfloat16,
            SM,
        )
        inputs = decode_e4m3(
            mainloop.load_rows(a + tokens * K, tokens < m, step, BLOCK_K, K, False), False, SM
        )
        sums = mainloop.add_dot(weights, narrow(inputs.to(tl.float32), tl.bfloat16).T, sums)
        mainloop.finish_step(1, SM)
    a_outer = mainloop.outer_scale(a_scale, tokens, m, 1, False)
    w_outer = mainloop.outer_scale(None, channels, n, 0, False)
    mainloop.store_result(sums, a_outer, w_outer, bias, out, n, tokens, channels, m, n)


def on_recoded_weight(a: QuantizedTensor, w: QuantizedTensor, bias: Part, target: Target) -> torch.Tensor:
    m = len(a.data)
    n, k = w.shape
    w = dense_parts(w)
    weight = {"data": w.data, "scale": w.scale.view(torch.uint8), "n": n, "K": k}
    columns = tile_columns(k, _WIDEST_TILE)
    across = ceil_div(k, columns)
    codes = w.data.new_empty(n, k)
    w_scale = w.data.new_empty(1, n, dtype=torch.float32)
    inexact = w.data.new_empty(n // FRAGMENT_ROWS * across, dtype=torch.int32)
    launch(
        _recode_kernel,
        (len(inexact),),
        target,
        **weight,
        codes=codes,
        row_scale=w_scale,
        inexact=inexact,
        COLUMNS=columns,
        ACROSS=across,
        num_warps=_RECODE_WARPS,
    )

    inputs = dense(a.data)
    a_scale = row_scales(a)[:, None]
    bias = None if bias is None else dense(bias)
    out = torch._scaled_mm(inputs, codes.view(FN).t(), a_scale, w_scale, bias, None, torch.bfloat16)
    launch(
        _redo_inexact_kernel,
        (ceil_div(m, _BLOCK_M) * ceil_div(n, _BLOCK_N),),
        target,
        **weight,
        a=inputs.view(torch.uint8),
        a_scale=a_scale,
        inexact=inexact,
        bias=bias,
        out=out,
        m=m,
        ACROSS=across,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=FRAGMENT_COLUMNS,
    )
    return out
