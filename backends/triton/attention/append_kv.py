"""Writing new keys and values under scales that grow, with no word to the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.triton.attention.launches import KernelCall, Launches, TritonPlan
from lowprec.backends.triton.attention.pages import Pages, pages_of, row_of, scale_of
from lowprec.backends.triton.codecs.numerics import (
    E4M3_MAX,
    decode_e4m3,
    encode_e4m3,
    encode_with_scale,
    finite_magnitude,
)
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.formats import FNUZ, next_power_of_2
from lowprec.interfaces import Cache, WriteKVProblem
from lowprec.interfaces.attention import GROWN_AMAX

_GROWN_AMAX = tl.constexpr(GROWN_AMAX)
# There are few programs, so each is wide.
_WARPS = 8
_VALUES_PER_STEP = 8192


class Tokens(NamedTuple):
    data: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor


@triton.jit
def _load_tokens(
    new: Tokens,
    cache: Pages,
    slots: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step's values, each token's slot, and which values go into the cache."""
    tokens = (first + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK_D)[None, :]
    inside = (tokens < count) & (columns < SIZE)
    x = tl.load(
        new.data + tokens * new.token_stride + head * new.head_stride + columns, mask=inside, other=0.0
    )
    places = tl.load(slots + tokens, mask=tokens < count, other=-1)
    return x, places, inside & (places >= 0) & (places // PAGE_SIZE < cache.page_count)


@triton.jit
def _pointers(
    cache: Pages, places: tl.tensor, head: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    return row_of(cache, places // PAGE_SIZE, places % PAGE_SIZE, head) + columns * cache.column_stride


@triton.jit
def _append(
    new: Tokens,
    cache: Pages,
    slots: tl.tensor,
    count: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    maxima = tl.zeros((BLOCK_TOKENS,), tl.float32)
    for first in range(0, count, BLOCK_TOKENS):
        x, _, is_kept = _load_tokens(
            new, cache, slots, first, count, head, PAGE_SIZE, SIZE, BLOCK_TOKENS, BLOCK_D
        )
        maxima = tl.maximum(maxima, tl.max(tl.where(is_kept, finite_magnitude(x), 0.0), 1))
    amax = tl.max(maxima)

    scale = scale_of(cache, head)
    if amax > scale * (E4M3_MAX / 2 if FNUZ else E4M3_MAX):
        binade = (amax.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        grown = binade * ((2 if FNUZ else 1) / _GROWN_AMAX)
        shrink = tl.div_rn(scale, grown)
        room = tl.cast(cache.page_count, tl.int64) * PAGE_SIZE
        for start in range(0, room, BLOCK_TOKENS):
            stored = (start + tl.arange(0, BLOCK_TOKENS))[:, None]
            inside = (stored < room) & (tl.arange(0, BLOCK_D) < SIZE)[None, :]
            pointers = _pointers(cache, stored, head, PAGE_SIZE, BLOCK_D)
            old = decode_e4m3(tl.load(pointers, mask=inside, other=0), FNUZ, SM)
            tl.store(pointers, encode_e4m3(old.to(tl.float32) * shrink, FNUZ, SM), mask=inside)
        # Each warp must have read the old scale, and be done with the slots that others are about to write.
        tl.debug_barrier()
        tl.store(cache.scale + head * cache.scale_stride, grown)
        scale = grown

    for first in range(0, count, BLOCK_TOKENS):
        x, places, is_kept = _load_tokens(
            new, cache, slots, first, count, head, PAGE_SIZE, SIZE, BLOCK_TOKENS, BLOCK_D
        )
        codes = encode_with_scale(x, scale, FNUZ, SM)
        tl.store(_pointers(cache, places, head, PAGE_SIZE, BLOCK_D), codes, mask=is_kept)


@triton.jit(do_not_specialize=["count"])
def _append_kv_kernel(
    slots: tl.tensor,
    count: tl.tensor,
    key: Tokens,
    value: Tokens,
    k_cache: Pages,
    v_cache: Pages,
    PAGE_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program takes all the keys or all the values of one head, so it alone touches their scale."""
    wait_for_previous_kernel(SM)
    if tl.program_id(1) == 0:
        _append(key, k_cache, slots, count, PAGE_SIZE, HEAD_SIZE, BLOCK_TOKENS, BLOCK_D, FNUZ, SM)
    else:
        _append(value, v_cache, slots, count, PAGE_SIZE, VALUE_SIZE, BLOCK_TOKENS, BLOCK_D, FNUZ, SM)


class AppendKV(TritonPlan):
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
        call = KernelCall(
            _append_kv_kernel,
            (problem.kv_heads, 2),
            slots=slots,
            count=len(slots),
            key=Tokens._make((key, *key.stride()[:2])),
            value=Tokens._make((value, *value.stride()[:2])),
            k_cache=k_cache,
            v_cache=v_cache,
            PAGE_SIZE=cache.keys.shape[1],
            HEAD_SIZE=problem.head_size,
            VALUE_SIZE=problem.value_head_size,
            BLOCK_TOKENS=max(_VALUES_PER_STEP // block_d, 1),
            BLOCK_D=block_d,
            FNUZ=problem.cache_dtype == FNUZ,
            num_warps=_WARPS,
        )
        return Launches(
            [call], (key, value, k_cache.codes, v_cache.codes, k_cache.scale, v_cache.scale, slots)
        )
