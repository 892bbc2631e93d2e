"""write_kv and paged_attention."""

import math
from numbers import Integral, Real
from typing import Any

import torch

from lowprec import validation
from lowprec.dispatch import plan_for
from lowprec.envconfig import state
from lowprec.errors import ArgumentError
from lowprec.formats import FP8_DTYPES
from lowprec.interfaces import AttentionProblem, Cache, Sequences, WriteKVProblem
from lowprec.ops import autograd, limits
from lowprec.ops.library import define, define_composite, is_traced, needs_operator
from lowprec.ops.mutation import write_safely
from lowprec.platform import Target, real_target, target_of

CACHE_AXES = "pages, page size, KV heads, head size"


def check_caches(key_cache: torch.Tensor, value_cache: torch.Tensor, name: str, device: torch.device) -> None:
    """Of any dtype."""
    for cache_name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        validation.check_rank(cache_name, cache, CACHE_AXES)
        validation.check_device(cache_name, cache.device, name, device)
    if (key_cache.shape, key_cache.dtype) != (value_cache.shape, value_cache.dtype):
        raise ArgumentError(
            f"key_cache is {key_cache.dtype} of shape {tuple(key_cache.shape)}, but value_cache is "
            f"{value_cache.dtype} of {tuple(value_cache.shape)}; they must match."
        )
    if 0 in key_cache.shape:
        raise ArgumentError(
            f"key_cache has the empty shape {tuple(key_cache.shape)}; allocate a page at least."
        )


def checked_cache(
    name: str, x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, k_scale: Any, v_scale: Any
) -> Cache:
    validation.check_rank(name, x, "tokens, heads, head size")
    validation.check_float_tensor(name, x)
    check_caches(keys, values, name, x.device)
    if keys.dtype not in FP8_DTYPES:
        advice = "; say which its bytes are with .view()" if keys.dtype == torch.uint8 else ""
        raise ArgumentError(
            "key_cache's dtype must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, not "
            f"{keys.dtype}{advice}."
        )
    heads = (keys.shape[2],)
    scales = (
        validation.as_scale("k_scale", k_scale, heads, x.device),
        validation.as_scale("v_scale", v_scale, heads, x.device),
    )
    return Cache(keys, values, *scales)


def check_new_tokens(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    validation.check_indices("slots", slots, "tokens", "key", key.device)
    expected = (slots.shape[0], *key_cache.shape[2:])
    for name, x in (("key", key), ("value", value)):
        validation.check_float_tensor(name, x)
        validation.check_device(name, x.device, "key_cache", key_cache.device)
        if x.shape != expected:
            raise ArgumentError(
                f"{name} has shape {tuple(x.shape)}, but slots and the cache ask for [tokens, KV heads, head "
                f"size] = {expected}."
            )
    validation.check_writable("key_cache", key_cache)
    validation.check_writable("value_cache", value_cache)


def write_problem(target: Target, cache: Cache) -> WriteKVProblem:
    _, _, kv_heads, head_size = shape = cache.keys.shape
    limits.check_cache(shape)
    return WriteKVProblem(cache.keys.device, target, cache.keys.dtype, kv_heads, head_size)


def _write(key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, *parts: torch.Tensor) -> None:
    cache = Cache(*parts)
    if tokens := len(slots):
        limits.check("key", tokens, "tokens", limits.LONGEST, "write them in parts")
        plan_for(write_problem(real_target(key.device), cache))(key, value, cache, slots)


def write_kv(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: validation.Scale = 1.0,
    v_scale: validation.Scale = 1.0,
) -> None:
    """Quantize `key` and `value` [tokens, KV heads, head size] into the caches, at page * page size + offset.

    A negative slot is skipped. A scale is one value, or one for each KV head.
    """
    cache = checked_cache("key", key, key_cache, value_cache, k_scale, v_scale)
    check_new_tokens(key, value, key_cache, value_cache, slots)
    key, value = key.detach(), value.detach()
    (torch.ops.lowprec.write_kv if is_traced(key) else _write)(key, value, slots, *cache)


def checked_sequences(query: torch.Tensor, key_cache: torch.Tensor, sequences: Sequences) -> Sequences:
    (tokens, heads, head_size), (tables, kv_lens, starts) = query.shape, sequences
    if head_size != key_cache.shape[3] or heads % key_cache.shape[2] or heads == 0:
        raise ArgumentError(
            f"query has {heads} heads of size {head_size}, and the cache {key_cache.shape[2]} KV heads of "
            f"size {key_cache.shape[3]}. The sizes must match, and the KV heads must divide the query's."
        )
    validation.check_indices("block_tables", tables, "sequences, pages", "query", query.device)
    validation.check_indices("kv_lens", kv_lens, "sequences", "query", query.device)
    count = kv_lens.shape[0]
    if tables.shape[0] != count or (count and tables.shape[1] == 0):
        raise ArgumentError(
            f"block_tables has shape {tuple(tables.shape)}, and needs a row of pages for each of the {count} "
            "sequences of kv_lens."
        )
    if starts is None and tokens != count:
        raise ArgumentError(
            f"query has {tokens} tokens for {count} sequences; pass cu_query_lens unless each has one."
        )
    if starts is not None:
        validation.check_indices("cu_query_lens", starts, "sequences + 1", "query", query.device)
        if starts.shape[0] != count + 1:
            raise ArgumentError(
                f"cu_query_lens has {starts.shape[0]} entries, but {count} sequences need {count + 1}."
            )
    return sequences


def checked_options(
    query: torch.Tensor, softmax_scale: float | None, causal: bool, window: int | None
) -> tuple[float, bool, int | None]:
    if softmax_scale is None:
        softmax_scale = 1 / math.sqrt(query.shape[2])
    elif isinstance(softmax_scale, bool) or not isinstance(softmax_scale, int | float | Real):
        raise ArgumentError(f"softmax_scale must be a number, not {softmax_scale!r}.")
    else:
        validation.check_scale_number("softmax_scale", softmax_scale)
    if not isinstance(causal, int):
        raise ArgumentError(f"causal must be True or False, not {causal!r}.")
    if window is not None and (
        isinstance(window, bool) or not isinstance(window, int | Integral) or window < 1
    ):
        raise ArgumentError(f"window counts keys, so it must be None or a positive integer, not {window!r}.")
    return (
        float(softmax_scale),
        bool(causal),
        None if window is None or window > limits.LONGEST else int(window),
    )


def attention_problem(
    target: Target, query: torch.Tensor, cache: Cache, sequences: Sequences, causal: bool, window: int | None
) -> AttentionProblem:
    _, page_size, kv_heads, head_size = shape = cache.keys.shape
    (tokens, heads, _), (count, entries) = query.shape, sequences.block_tables.shape
    limits.check_cache(shape)
    if (tokens + count) * heads + entries * page_size > limits.LONGEST:
        limits.check("query", tokens * heads, "heads in all its tokens", limits.LONGEST, "split the batch")
        limits.check(
            "kv_lens", count * heads, "heads in all its sequences", limits.LONGEST, "split the batch"
        )
        limits.check("block_tables", entries * page_size, "slots in a row", limits.LONGEST, "narrow it")
    # The flag changes the arithmetic, so it follows a pretence as the FP8 type does.
    wants_fp8 = state.settings().vllm_rocm_fp8_mfma_page_attn and target_of(query.device).vendor == "amd"
    return AttentionProblem(
        device=query.device,
        target=target,
        dtype=query.dtype,
        cache_dtype=cache.keys.dtype,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        page_size=page_size,
        causal=causal,
        window=window,
        is_decode=sequences.cu_query_lens is None,
        fp8_products=wants_fp8 and cache.keys.itemsize == 1 and target_of(query.device).fp8_unit is not None,
    )


def _attend(query: torch.Tensor, *arguments: Any) -> torch.Tensor:
    cache, sequences, (softmax_scale, *mask) = (
        Cache(*arguments[:4]),
        Sequences(*arguments[4:7]),
        arguments[7:],
    )
    if len(query) == 0 or len(sequences.kv_lens) == 0:
        return query.new_zeros(query.shape)
    problem = attention_problem(real_target(query.device), query, cache, sequences, *mask)
    return plan_for(problem)(query, cache, sequences, softmax_scale)


def attend(
    query: torch.Tensor, cache: Cache, sequences: Sequences, options: tuple[float, bool, int | None]
) -> torch.Tensor:
    """With checked arguments. The cache may also be of the query's own type."""
    run = torch.ops.lowprec.paged_attention if needs_operator(query, cache.keys, cache.values) else _attend
    return run(query, *cache, *sequences, *options)


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    kv_lens: torch.Tensor,
    k_scale: validation.Scale = 1.0,
    v_scale: validation.Scale = 1.0,
    cu_query_lens: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
) -> torch.Tensor:
    """Attention of `query` [tokens, heads, head size] over FP8 pages, in the query's shape and dtype.

    `kv_lens` counts the new tokens, which are a sequence's last. Without `cu_query_lens` each sequence has
    one. `window` counts keys, the query's own included. A query that sees no key gives 0.
    """
    cache = checked_cache("query", query, key_cache, value_cache, k_scale, v_scale)
    sequences = checked_sequences(query, key_cache, Sequences(block_tables, kv_lens, cu_query_lens))
    return attend(query, cache, sequences, checked_options(query, softmax_scale, causal, window))


def _with_scales_checked(body: Any, first_scale: int) -> Any:
    """A trace cannot read the values, so the operator does."""

    def checked(*arguments: Any) -> Any:
        validation.check_scale_values("k_scale", arguments[first_scale])
        validation.check_scale_values("v_scale", arguments[first_scale + 1])
        return body(*arguments)

    return checked


def _traced_write(key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, *parts: torch.Tensor) -> None:
    write_safely(
        lambda *caches: torch.ops.lowprec.write_pages(key, value, slots, *caches, *parts[2:]), *parts[:2]
    )


_SCALES = "Tensor k_scale, Tensor v_scale"
_WRITE = (
    f"(Tensor key, Tensor value, Tensor slots, Tensor(a!) key_cache, Tensor(b!) value_cache, {_SCALES}) -> ()"
)
define("write_pages", _WRITE, _with_scales_checked(_write, 5), lambda *arguments: None)
define_composite("write_kv", _WRITE, _traced_write)
define(
    "paged_attention",
    f"(Tensor query, Tensor key_cache, Tensor value_cache, {_SCALES}, Tensor block_tables, Tensor kv_lens, "
    "Tensor? cu_query_lens, float softmax_scale, bool causal, int? window) -> Tensor",
    _with_scales_checked(_attend, 3),
    lambda query, *arguments: query.new_empty(query.shape),
)
autograd.refuse(
    "lowprec::paged_attention",
    "No gradient passes through paged attention; train with torch's own attention.",
)
