"""Where an FP8 code lies in AITER's layout of 16 by 16 tiles: at its row's offset plus its column's."""

import triton
import triton.language as tl


@triton.jit
def tiled_rows(rows: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return rows // 16 * (16 * K) + rows % 16 * 16


@triton.jit
def tiled_columns(columns: tl.tensor) -> tl.tensor:
    return columns // 16 * 256 + columns % 16
