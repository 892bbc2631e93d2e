"""Reading tiles of any format whose block scales are bytes (NVFP4 and MX), for use inside kernels."""

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.fp4_decode import (
    by_slices,
    load_e8m0,
    load_fp4,
    load_runs,
    tile_rows,
)
from lowprec.backends.triton.codecs.numerics import decode_e4m3, narrow, widen
from lowprec.formats.spec import FormatSpec


def format_constants(spec: FormatSpec) -> dict[str, int | bool]:
    """What `load_blocks` needs to know of a format."""
    return {"BITS": spec.element.bits, "MX": spec.family == "mx"}


@triton.jit
def load_blocks(
    data: tl.tensor,
    scale: tl.tensor,
    row_tile: tl.tensor,
    step: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    MASK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    IN_FOURS: tl.constexpr,
    BITS: tl.constexpr,
    MX: tl.constexpr,
    DTYPE: tl.constexpr,
    SM: tl.constexpr,
    PAIRED: tl.constexpr = False,
    FOLDED: tl.constexpr = False,
) -> tl.tensor:
    """As `load_fp4`, and for MXFP8 too. MX values lie far outside float16's range, so DTYPE is never that."""
    if BITS == 4:
        values = load_fp4(
            data,
            scale,
            row_tile,
            step,
            n,
            K,
            BLOCK_N,
            BLOCK_K,
            SLICES,
            MASK_K,
            LAYOUT,
            IN_FOURS,
            MX,
            DTYPE,
            SM,
            PAIRED,
            FOLDED,
        )
    else:
        SPAN: tl.constexpr = SLICES * BLOCK_K
        rows = tile_rows(row_tile, n, BLOCK_N, PAIRED)
        codes = load_runs(data + rows * K, step * SPAN, SPAN, K if MASK_K else None)
        scales = load_e8m0(scale, rows, step * (SPAN // 32), SPAN // 32, K // 32, MASK_K, LAYOUT, SM)
        blocks = decode_e4m3(by_slices(codes, SLICES, 32), False, SM).to(tl.float32)
        factors = by_slices(scales, SLICES, 1)
        if SM >= 90 and DTYPE.is_bf16():
            # It holds both exactly, and multiplies two at a time.
            blocks = blocks.to(DTYPE) * factors
        else:
            blocks = narrow(blocks * widen(factors), DTYPE)
        values = blocks.reshape(SLICES * BLOCK_N, BLOCK_K)
    return values
