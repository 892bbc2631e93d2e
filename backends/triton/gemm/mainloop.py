"""The steps that the GEMM kernels share.

They compute w @ a.T, the transpose of the result: the weights then lie on the tensor core's long side,
and a few rows of activations waste little of it. A tile of several slices is [slices, ...], and each
warp sums its own slice of K.
"""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.aiter_tiles import tiled_columns
from lowprec.backends.triton.codecs.numerics import INTERPRETED, decode_e4m3, narrow, widen

_BAND = tl.constexpr(8)


@triton.jit
def tile_of_program(
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BATCHED: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """Which tile along M and along N. Neighbours share a band of token tiles, which then stays in cache."""
    across = tl.cdiv(n, BLOCK_N)
    if BATCHED:
        down = tl.program_id(0) // across % tl.cdiv(m, BLOCK_M)
        along = tl.program_id(0) % across
    else:
        first = tl.program_id(0) // (_BAND * across) * _BAND
        within = tl.program_id(0) % (_BAND * across)
        height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, _BAND)
        down = first + within % height
        along = within // height
    return down, along


@triton.jit
def batch_of_program(m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0) // tl.cdiv(n, BLOCK_N) // tl.cdiv(m, BLOCK_M)).to(tl.int64)


@triton.jit
def zero_sums(SLICES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    if SLICES == 1:
        sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    return sums


@triton.jit
def load_rows(
    rows: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    SPAN: tl.constexpr,
    K: tl.constexpr,
    RAGGED_K: tl.constexpr,
    TILED: tl.constexpr = False,
) -> tl.tensor:
    """The `step`th SPAN columns of the rows. Zeros where a row is not `real` or, with RAGGED_K, past K."""
    columns = (step * SPAN + tl.arange(0, SPAN))[None, :]
    inside = real[:, None]
    if RAGGED_K:
        inside &= columns < K
    if TILED:
        columns = tiled_columns(columns)
    return tl.load(rows[:, None] + columns, mask=inside, other=0.0)


@triton.jit
def as_right_operand(a: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    if SLICES == 1:
        operand = a.T
    else:
        operand = a.reshape(a.shape[0], SLICES, a.shape[1] // SLICES).permute(1, 2, 0)
    return operand


@triton.jit
def finish_step(SLICES: tl.constexpr, SM: tl.constexpr) -> None:
    """Wait for Hopper's tensor cores to read the weights that were decoded into registers.

    Triton lets them run on into the next step, which reuses those registers. Now and then that spoils a sum.
    """
    if SM == 90 and SLICES == 1:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _dot_16(w: tl.tensor, a: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it multiplies the bits of bfloat16
        w, a = widen(w), widen(a)
    return tl.dot(w, a, sums)


@triton.jit
def add_dot(w: tl.tensor, a: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + w @ a for 16-bit w. An `a` of another type is cut into bfloat16 parts that hold all its bits."""
    if a.dtype != w.dtype:
        PARTS: tl.constexpr = 3 if a.dtype == tl.float32 else 2
        a = a.to(tl.float32)
        for _ in tl.static_range(PARTS):
            part = (a.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            sums = _dot_16(w, narrow(part, tl.bfloat16), sums)
            a = tl.where(a == part, 0.0, a - part)
    else:
        sums = _dot_16(w, a, sums)
    return sums


@triton.jit
def add_fp8_dot(
    w: tl.tensor, a: tl.tensor, sums: tl.tensor, A_FNUZ: tl.constexpr, W_FNUZ: tl.constexpr, SM: tl.constexpr
) -> tl.tensor:
    """Operands with an FP8 type go to the FP8 tensor cores. Those given as bytes are decoded to 16 bits."""
    if INTERPRETED and w.dtype.is_fp8():  # its dot reads NaN as a number
        w, a = w.to(tl.uint8, bitcast=True), a.to(tl.uint8, bitcast=True)
    if w.dtype.is_fp8():
        # Ada's and Hopper's FP8 tensor cores keep about 14 bits of a sum, so each step's is added in float32.
        if SM == 90:
            sums = tl.dot(w, a, sums, max_num_imprecise_acc=w.shape[-1])
        elif SM == 89:  # the option has no effect here, but stops Triton from merging the two
            sums += tl.dot(w, a, max_num_imprecise_acc=w.shape[-1])
        else:
            sums = tl.dot(w, a, sums)
    else:
        w = decode_e4m3(w, W_FNUZ, SM)
        if a.dtype == tl.uint8:
            a = decode_e4m3(a, A_FNUZ, SM)
        elif a.dtype != tl.float16:
            w = narrow(w.to(tl.float32), tl.bfloat16)
        sums = add_dot(w, a, sums)
    return sums


@triton.jit
def outer_scale(
    scale: tl.tensor, index: tl.tensor, count: tl.tensor, stride: tl.tensor, INVERT: tl.constexpr
) -> tl.tensor:
    """The multiplier of each row or column: 1 where `scale` is None."""
    if scale is None:
        values = tl.full(index.shape, 1.0, tl.float32)
    else:
        values = tl.load(scale + index * stride, mask=index < count, other=1.0)
        if INVERT:
            values = tl.div_rn(1.0, values)
    return values


@triton.jit
def scaled_sums(
    sums: tl.tensor,
    a_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    channels: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    """Add up the slices, scale and add the bias."""
    if len(sums.shape) == 3:
        sums = tl.sum(sums, 0)
    result = sums * a_scale[None, :] * w_scale[:, None]
    if bias is not None:
        result += widen(tl.load(bias + channels, mask=channels < n, other=0.0))[:, None]
    return result


@triton.jit
def store_result(
    result: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    """Round once. Each split of K has its own [M, N] in `out`."""
    rows = tl.program_id(1).to(tl.int64) * m + tokens
    inside = (tokens < m)[None, :] & (channels < n)[:, None]
    tl.store(
        out + rows[None, :] * out_stride + channels[:, None],
        narrow(result, out.dtype.element_ty),
        mask=inside,
    )
