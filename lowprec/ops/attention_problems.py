"""Checking the arguments of the KV cache's operations, and describing them to dispatch."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from lowprec import validation
from lowprec.envconfig import state
from lowprec.errors import ArgumentError
from lowprec.formats import FP8_DTYPES
from lowprec.interfaces import AttentionProblem, Cache, Sequences, WriteKVProblem
from lowprec.interfaces.attention import LARGEST_COPY
from lowprec.ops import limits
from lowprec.platform import Target, target_of

CACHE_AXES = "pages, page size, KV heads, head size"


class Options(NamedTuple):
    """The checked options of paged attention, in the order of its operators' last arguments."""

    softmax_scale: float
    causal: bool
    window: int | None
    sinks: torch.Tensor | None = None
    softcap: float | None = None
    return_lse: bool = False

    def extras(self) -> dict[str, Any]:
        """What a plan gets by keyword, and only if it is given."""
        named = {"sinks": self.sinks, "softcap": self.softcap}
        return {name: value for name, value in named.items() if value is not None}


def check_caches(key_cache: torch.Tensor, value_cache: torch.Tensor, name: str, device: torch.device) -> None:
    """Of any dtype."""
    for cache_name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        validation.check_rank(cache_name, cache, CACHE_AXES)
        validation.check_device(cache_name, cache.device, name, device)
        if 0 in cache.shape:
            raise ArgumentError(
                f"{cache_name} has the empty shape {tuple(cache.shape)}; allocate a page at least."
            )
    if (key_cache.shape[:3], key_cache.dtype) != (value_cache.shape[:3], value_cache.dtype):
        raise ArgumentError(
            f"key_cache is {key_cache.dtype} of shape {tuple(key_cache.shape)}, but value_cache is "
            f"{value_cache.dtype} of {tuple(value_cache.shape)}; they must match in all but the head size."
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
    for name, x, cache in (("key", key, key_cache), ("value", value, value_cache)):
        expected = (slots.shape[0], *cache.shape[2:])
        validation.check_float_tensor(name, x)
        validation.check_device(name, x.device, "key_cache", key_cache.device)
        if x.shape != expected:
            raise ArgumentError(
                f"{name} has shape {tuple(x.shape)}, but slots and the cache ask for [tokens, KV heads, head "
                f"size] = {expected}."
            )
    validation.check_writable("key_cache", key_cache)
    validation.check_writable("value_cache", value_cache)


def checked_sequences(query: torch.Tensor, key_cache: torch.Tensor, sequences: Sequences) -> Sequences:
    tokens, heads, head_size = query.shape
    tables, kv_lens, starts = sequences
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


def checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise ArgumentError(f"{name} must be a number, not {value!r}.")
    validation.check_scale_number(name, value)
    return float(value)


def check_sinks(name: str, sinks: torch.Tensor, query: torch.Tensor) -> None:
    validation.check_float_tensor(name, sinks)
    validation.check_device(name, sinks.device, "the query", query.device)
    if sinks.shape != query.shape[1:2]:
        raise ArgumentError(
            f"{name} has shape {tuple(sinks.shape)}, and needs one logit for each of the query's "
            f"{query.shape[1]} heads."
        )


def checked_options(
    query: torch.Tensor,
    softmax_scale: float | None,
    causal: bool,
    window: int | None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Options:
    if softmax_scale is None:
        softmax_scale = 1 / math.sqrt(query.shape[2])
    else:
        softmax_scale = checked_number("softmax_scale", softmax_scale)
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, int):
            raise ArgumentError(f"{name} must be True or False, not {flag!r}.")
    if sinks is not None:
        check_sinks("sinks", sinks, query)
    if window is not None and (
        isinstance(window, bool) or not isinstance(window, int | Integral) or window < 1
    ):
        raise ArgumentError(f"window counts keys, so it must be None or a positive integer, not {window!r}.")
    return Options(
        softmax_scale,
        bool(causal),
        None if window is None or window > limits.LONGEST else int(window),
        sinks,
        None if softcap is None else checked_number("softcap", softcap),
        bool(return_lse),
    )


def _value_head_size(cache: Cache) -> int:
    size = cache.values.shape[3]
    limits.check(
        "value_cache", size, "values in a head", limits.LARGEST_HEAD, "check the order of its dimensions"
    )
    return size


def write_problem(target: Target, cache: Cache, grows_scales: bool = False) -> WriteKVProblem:
    _, _, kv_heads, head_size = shape = cache.keys.shape
    limits.check_cache(shape)
    return WriteKVProblem(
        cache.keys.device,
        target,
        cache.keys.dtype,
        kv_heads,
        head_size,
        _value_head_size(cache),
        grows_scales,
    )


def attention_problem(
    target: Target, query: torch.Tensor, cache: Cache, sequences: Sequences, options: Options
) -> AttentionProblem:
    _, page_size, kv_heads, head_size = shape = cache.keys.shape
    tokens, heads, _ = query.shape
    count, entries = sequences.block_tables.shape
    limits.check_cache(shape)
    value_size = _value_head_size(cache)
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
        causal=options.causal,
        window=options.window,
        is_decode=sequences.cu_query_lens is None,
        fp8_products=wants_fp8
        and cache.keys.itemsize == 1
        and target_of(query.device).fp8_mma_dtype is not None,
        other_value_size=None if value_size == head_size else value_size,
        has_sinks=options.sinks is not None,
        has_softcap=options.softcap is not None,
        returns_lse=options.return_lse,
        is_large=2 * count * entries * page_size * kv_heads * (head_size + value_size) > LARGEST_COPY,
    )
