"""Quantizing new keys and values into their slots."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.triton.attention.launches import KernelCall, Launches, TritonPlan
from lowprec.backends.triton.attention.pages import Pages, pages_of, row_of, scale_of
from lowprec.backends.triton.codecs.numerics import encode_with_scale
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats import FNUZ, ceil_div, next_power_of_2
from lowprec.interfaces import Cache, WriteKVProblem

_VALUES_PER_PROGRAM = 1024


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
    tl.store(
        row_of(cache, page, slot, heads) + columns.to(tl.int64) * cache.column_stride, codes, mask=inside
    )


@triton.jit
def _write_kv_kernel(
    key: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    k_cache: Pages,
    v_cache: Pages,
    slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes BLOCK_HEADS heads of one token's key and value, if its slot is inside the cache."""
    wait_for_previous_kernel(SM)
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    columns = tl.arange(0, BLOCK_D)[None, :]
    in_key = (heads < KV_HEADS) & (columns < HEAD_SIZE)
    in_value = (heads < KV_HEADS) & (columns < VALUE_SIZE)
    heads = tl.minimum(heads, KV_HEADS - 1).to(tl.int64)
    place = tl.load(slots + token)
    k = tl.load(key + token * key_token_stride + heads * key_head_stride + columns, mask=in_key, other=0.0)
    v = tl.load(
        value + token * value_token_stride + heads * value_head_stride + columns, mask=in_value, other=0.0
    )
    page = place // PAGE_SIZE
    slot = place % PAGE_SIZE
    is_kept = (place >= 0) & (page < k_cache.page_count)
    _store(k, k_cache, page, slot, heads, columns, in_key & is_kept, FNUZ, SM)
    _store(v, v_cache, page, slot, heads, columns, in_value & is_kept, FNUZ, SM)


class WriteKV(TritonPlan):
    def __init__(self, problem: WriteKVProblem) -> None:
        super().__init__(problem.target)
        self.problem = problem

    def launches(self, key: torch.Tensor, value: torch.Tensor, cache: Cache, slots: torch.Tensor) -> Launches:
        problem = self.problem
        key = adjacent(key)
        value = adjacent(value)
        slots = slots.contiguous()
        k_cache, v_cache = pages_of(cache)
        block_d = next_power_of_2(max(problem.head_size, problem.value_head_size))
        block_heads = min(max(_VALUES_PER_PROGRAM // block_d, 1), next_power_of_2(problem.kv_heads))
        call = KernelCall(
            _write_kv_kernel,
            (len(key), ceil_div(problem.kv_heads, block_heads)),
            key=key,
            key_token_stride=key.stride(0),
            key_head_stride=key.stride(1),
            value=value,
            value_token_stride=value.stride(0),
            value_head_stride=value.stride(1),
            k_cache=k_cache,
            v_cache=v_cache,
            slots=slots,
            PAGE_SIZE=cache.keys.shape[1],
            KV_HEADS=problem.kv_heads,
            HEAD_SIZE=problem.head_size,
            VALUE_SIZE=problem.value_head_size,
            BLOCK_HEADS=block_heads,
            BLOCK_D=block_d,
            FNUZ=problem.cache_dtype == FNUZ,
        )
        return Launches(
            [call], (key, value, k_cache.codes, v_cache.codes, k_cache.scale, v_cache.scale, slots)
        )
