"""Reading and writing the pages of a KV cache, for use inside kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import usable_or_nan
from lowprec.formats import as_bits
from lowprec.interfaces import Cache


class Pages(NamedTuple):
    """The keys or the values of a cache, with their strides and scales.

    Never put one inside another tuple: Triton 3.6 then loses the strides of 1.
    """

    codes: tl.tensor
    page_count: tl.tensor
    page_stride: tl.tensor
    slot_stride: tl.tensor
    head_stride: tl.tensor
    column_stride: tl.tensor
    scale: tl.tensor
    scale_stride: tl.tensor


def pages_of(cache: Cache, typed: bool = False) -> tuple[Pages, Pages]:
    """FP8 codes go as bytes unless `typed`."""
    keys, values, k_scale, v_scale = cache
    if not typed:
        keys, values = as_bits(keys), as_bits(values)
    return (
        Pages._make((keys, keys.shape[0], *keys.stride(), k_scale, k_scale.stride(0))),
        Pages._make((values, values.shape[0], *values.stride(), v_scale, v_scale.stride(0))),
    )


@triton.jit
def scale_of(cache: Pages, head: tl.tensor) -> tl.tensor:
    return usable_or_nan(tl.load(cache.scale + head * cache.scale_stride))


@triton.jit
def row_of(cache: Pages, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = cache.codes + head.to(tl.int64) * cache.head_stride
    return start + page.to(tl.int64) * cache.page_stride + slot.to(tl.int64) * cache.slot_stride


@triton.jit
def codes_of(
    cache: Pages,
    pages: tl.tensor,
    keys: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
    OF_VALUES: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """A row of pointers for each key, and their mask. Half as many `columns` point to pairs, as uint16."""
    SIZE: tl.constexpr = S.value_size if OF_VALUES else S.head_size
    PADDED: tl.constexpr = S.block_v if OF_VALUES else S.block_d
    STEP: tl.constexpr = PADDED // columns.shape[0]
    rows = row_of(cache, pages, keys.to(tl.uint32) % S.page_size, head)[:, None]
    inside = present[:, None]
    if SIZE < PADDED:
        inside &= (columns < SIZE // STEP)[None, :]
    if STEP == 2:
        pointers = rows.to(tl.pointer_type(tl.uint16)) + columns[None, :]
    else:
        pointers = rows + columns.to(tl.int64)[None, :] * cache.column_stride
    return pointers, inside
