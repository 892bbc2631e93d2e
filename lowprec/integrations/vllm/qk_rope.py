"""One kernel for all that lies between Qwen3's QKV projection and its attention.

It normalizes each query and key head, applies RoPE, and writes keys and values to FlashAttention's cache.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import narrow, widen
from lowprec.backends.triton.launch import Launch, wait_for_previous_kernel
from lowprec.binding import meta
from lowprec.errors import UnsupportedError
from lowprec.formats import ceil_div
from lowprec.platform import real_target
from lowprec.torch_shims import allocator

_HEADS_PER_PROGRAM = 8
_WARPS = 4
# The cache's strides come in these units, so that one compiled variant has wide stores for any cache.
_STRIDE_UNIT = tl.constexpr(8)
_SIZES = ["slot_count", "table_rows", "page_size", "page_stride", "head_stride", "slot_stride"]
_ADVICE = "Set lowprec_fuse to false in --additional-config."


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["positions", "slots"])
def _qk_rope_kernel(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    query: tl.tensor,
    eps: tl.tensor,
    slot_count: tl.tensor,
    table_rows: tl.tensor,
    page_size: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program takes BLOCK_HEADS of a token's heads, which are its queries, then keys, then values."""
    wait_for_previous_kernel(SM)
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    PROGRAMS: tl.constexpr = (ALL_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    HALF: tl.constexpr = SIZE // 2
    token = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    heads = (tl.program_id(0) % PROGRAMS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    columns = tl.arange(0, HALF)[None, :]
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    is_head = heads < ALL_HEADS

    position = tl.load(positions + token)
    slot = tl.load(slots + token, mask=token < slot_count, other=-1).to(tl.int32)
    source = qkv + (token * ALL_HEADS + heads) * SIZE + columns
    first = tl.load(source, mask=is_head, other=0.0)
    second = tl.load(source + HALF, mask=is_head, other=0.0)
    weights = tl.where(is_query, q_weight, k_weight) + columns
    first_weights = widen(tl.load(weights))
    second_weights = widen(tl.load(weights + HALF))
    # Each head loads the row, or threads would trade it through shared memory.
    angles = tl.broadcast_to(position * SIZE + columns, (BLOCK_HEADS, HALF))
    in_table = (angles >= 0) & (angles < table_rows.to(tl.int64) * SIZE)
    cos = widen(tl.load(table + angles, mask=in_table, other=float("nan")))
    sin = widen(tl.load(table + angles + HALF, mask=in_table, other=float("nan")))

    x = widen(first)
    y = widen(second)
    factor = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / SIZE + eps)
    x *= factor * first_weights
    y *= factor * second_weights
    first = tl.where(is_value, first, narrow(x * cos - y * sin, first.dtype))
    second = tl.where(is_value, second, narrow(y * cos + x * sin, second.dtype))

    kv_head = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    units = (slot // page_size).to(tl.int64) * page_stride + (slot % page_size).to(tl.int64) * slot_stride
    units += kv_head.to(tl.int64) * head_stride
    in_cache = cache + units * _STRIDE_UNIT + tl.where(is_value, SIZE, 0)
    target = tl.where(is_query, query + (token * HEADS + heads) * SIZE, in_cache) + columns
    is_kept = is_query | (tl.where(is_head, slot, -1) >= 0)
    tl.store(target, first, mask=is_kept)
    tl.store(target + HALF, second, mask=is_kept)


def _check_cache(cache: torch.Tensor, dtype: torch.dtype, kv_heads: int, size: int) -> None:
    has_shape = cache.ndim == 4 and cache.shape[1::2] == (kv_heads, 2 * size)
    *strides, last = cache.stride()
    is_aligned = last == 1 and not any(each % _STRIDE_UNIT.value for each in strides)
    if not (has_shape and is_aligned and cache.dtype == dtype):
        raise UnsupportedError(
            f"vLLM's KV cache is {cache.dtype} {tuple(cache.shape)} with strides {cache.stride()}, where "
            f"lowprec writes {dtype} (pages, {kv_heads}, page size, {2 * size}). {_ADVICE}"
        )


def bind(
    options: tuple[int, float],
    qkv: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    table: torch.Tensor,
    positions: torch.Tensor,
    cache: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> Callable[..., torch.Tensor]:
    """A function of tensors like these, which returns the queries as [tokens, heads, head size].

    `options` are the number of query heads and the norms' epsilon. A row of `table` has a position's cosines,
    then its sines. `cache` is [pages, KV heads, page size, key and value]. `slots` may end before the tokens
    do, and a negative one is padding. Both may be None.
    """
    heads, eps = options
    tokens, width = qkv.shape
    size = table.shape[1]
    kv_heads = (width // size - heads) // 2
    dense = (qkv, q_weight, k_weight, table, positions, slots)
    if positions.shape != (tokens,) or not all(each is None or each.is_contiguous() for each in dense):
        raise UnsupportedError(f"lowprec's RoPE needs contiguous tensors, and a position a token. {_ADVICE}")
    page_size, strides = 1, [0, 0, 0]
    if cache is not None:
        _check_cache(cache, qkv.dtype, kv_heads, size)
        page_size, strides = cache.shape[2], [each // _STRIDE_UNIT.value for each in cache.stride()[:3]]
    writes = slots is not None
    launch = Launch(
        _qk_rope_kernel,
        (tokens * ceil_div(width // size, _HEADS_PER_PROGRAM),),
        real_target(qkv.device),
        dict.fromkeys(("qkv", "q_weight", "k_weight", "table", "positions", "cache", "slots", "query")),
        eps=eps,
        slot_count=0 if slots is None else len(slots),
        table_rows=len(table),
        page_size=page_size,
        **dict(zip(("page_stride", "head_stride", "slot_stride"), strides, strict=True)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        num_warps=_WARPS,
    )
    allocate = allocator(meta((tokens, heads, size), qkv.dtype), qkv.device)

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        query = allocate()
        # vLLM's first run has no cache. With other tensors in its place, that run compiles the one variant.
        launch(*(tensors if writes else (*tensors[:5], query, tensors[4])), query)
        return query

    return run
