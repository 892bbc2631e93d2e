"""Quantizing new keys and values into their slots."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.triton.attention.pages import Pages, pages_of, row_of, scale_of
from lowprec.backends.triton.codecs.numerics import encode_with_scale
from lowprec.backends.triton.launch import launch, wait_for_previous_kernel
from lowprec.formats import FNUZ, ceil_div, next_power_of_2
from lowprec.interfaces import Cache, WriteKVProblem

_VALUES_OF_A_PROGRAM = 1024


@triton.jit
def _store(
    x: tl.tensor,
    cache: Pages,
    page: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    codes = encode_with_scale(x, scale_of(cache, heads), FNUZ, SM)
    tl.store(row_of(cache, page, slot, heads) + columns.to(tl.int64) * cache.column, codes, mask=inside)


@triton.jit
def _write_kv_kernel(
    key: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    k_cache: Pages,
    v_cache: Pages,
    slots: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes HEIGHT heads of one token's key and value, if its slot is inside the cache."""
    wait_for_previous_kernel(SM)
    token = tl.program_id(0).to(tl.int64)
    heads, columns = (tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT))[:, None], tl.arange(0, WIDTH)[None, :]
    inside, heads = (heads < KV_HEADS) & (columns < HEAD_SIZE), tl.minimum(heads, KV_HEADS - 1).to(tl.int64)
    place = tl.load(slots + token)
    k = tl.load(key + token * key_token + heads * key_head + columns, mask=inside, other=0.0)
    v = tl.load(value + token * value_token + heads * value_head + columns, mask=inside, other=0.0)
    page, slot = place // PAGE, place % PAGE
    inside &= (place >= 0) & (page < k_cache.page_count)
    _store(k, k_cache, page, slot, heads, columns, inside, FNUZ, SM)
    _store(v, v_cache, page, slot, heads, columns, inside, FNUZ, SM)


def write_kv(
    problem: WriteKVProblem, key: torch.Tensor, value: torch.Tensor, cache: Cache, slots: torch.Tensor
) -> None:
    key, value, width = adjacent(key), adjacent(value), next_power_of_2(problem.head_size)
    height = min(max(_VALUES_OF_A_PROGRAM // width, 1), next_power_of_2(problem.kv_heads))
    launch(
        _write_kv_kernel,
        (len(key), ceil_div(problem.kv_heads, height)),
        problem.target,
        *(key, *key.stride()[:2], value, *value.stride()[:2], *pages_of(cache), slots.contiguous()),
        *(
            cache.keys.shape[1],
            problem.kv_heads,
            problem.head_size,
            height,
            width,
            problem.cache_dtype == FNUZ,
        ),
    )
