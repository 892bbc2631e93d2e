"""`write_kv` and `paged_attention`: the paged FP8 KV cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lowprec import validation
from lowprec.dispatch import plan_for
from lowprec.interfaces import Cache, KVWriter, PagedAttention, Sequences
from lowprec.ops import autograd, limits
from lowprec.ops.attention_problems import (
    Options,
    attention_problem,
    check_new_tokens,
    checked_cache,
    checked_options,
    checked_sequences,
    write_problem,
)
from lowprec.ops.library import define_composite, needs_operator, refuse_tangents
from lowprec.ops.mutation import write_safely
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, Operator, example_values
from lowprec.platform import real_target, target_of

_EXAMPLE_HEADS = 32
_EXAMPLE_HEAD_SIZE = 128
_EXAMPLE_PAGE = 16


def _write(
    key: torch.Tensor,
    value: torch.Tensor,
    slots: torch.Tensor,
    *parts: torch.Tensor,
    grows_scales: bool = False,
) -> None:
    cache = Cache(*parts)
    if tokens := slots.shape[0]:
        limits.check("key", tokens, "tokens", limits.LONGEST, "write them in parts")
        plan_for(write_problem(real_target(key.device), cache, grows_scales))(key, value, cache, slots)


def _write_arguments(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any, k_scale: Any, v_scale: Any
) -> tuple[torch.Tensor, ...]:
    cache = checked_cache("key", key, key_cache, value_cache, k_scale, v_scale)
    check_new_tokens(key, value, key_cache, value_cache, slots)
    return key.detach(), value.detach(), slots, *cache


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

    A negative slot is skipped. A scale is one value, or one for each KV head. Values may have another head
    size than keys.
    """
    arguments = _write_arguments(key, value, key_cache, value_cache, slots, k_scale, v_scale)
    (torch.ops.lowprec.write_kv if needs_operator(*arguments) else _write)(*arguments)


def append(
    key: torch.Tensor, value: torch.Tensor, cache: Cache, slots: torch.Tensor, grows_scales: bool
) -> None:
    """`write_kv` with checked arguments, into whole tensors. `KVWriter` says how scales grow, in place."""
    (_GROW_AND_WRITE if grows_scales else _WRITE_PAGES).run(key.detach(), value.detach(), slots, *cache)


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Cache, Sequences, Options]:
    return Cache(*arguments[:4]), Sequences(*arguments[4:7]), Options(*arguments[7:])


def _empty_result(query: torch.Tensor, *arguments: Any) -> Any:
    cache, _, options = _unpacked(arguments)
    out = query.new_empty(*query.shape[:2], cache.values.shape[3])
    return (out, query.new_empty(query.shape[:2], dtype=torch.float32)) if options.return_lse else out


def _attend(query: torch.Tensor, *arguments: Any) -> Any:
    cache, sequences, options = _unpacked(arguments)
    refuse_tangents("paged attention", (query, *cache, options.sinks))
    if query.shape[0] == 0 or sequences.kv_lens.shape[0] == 0:
        result = _empty_result(query, *arguments)
        return (result[0].zero_(), result[1].fill_(-torch.inf)) if options.return_lse else result.zero_()
    plan = plan_for(attention_problem(real_target(query.device), query, cache, sequences, options))
    return plan(query, cache, sequences, options.softmax_scale, **options.extras())


def attend(query: torch.Tensor, cache: Cache, sequences: Sequences, options: Options) -> Any:
    """With checked arguments. The cache may also be of the query's own type."""
    arguments = (query, *cache, *sequences, *options)
    refuse_tangents("paged attention", arguments)
    return (_ATTENTION_AND_LSE if options.return_lse else _ATTENTION).run(*arguments)


def _attention_arguments(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    block_tables: Any,
    kv_lens: Any,
    k_scale: Any,
    v_scale: Any,
    cu_query_lens: Any,
    *options: Any,
    **named: Any,
) -> tuple[Any, ...]:
    cache = checked_cache("query", query, key_cache, value_cache, k_scale, v_scale)
    sequences = checked_sequences(query, key_cache, Sequences(block_tables, kv_lens, cu_query_lens))
    return query, *cache, *sequences, *checked_options(query, *options, **named)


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
    *,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of `query` [tokens, heads, head size] over FP8 pages, with the values' head size.

    `kv_lens` counts the new tokens, which are a sequence's last. Without `cu_query_lens` each sequence has
    one. `window` counts keys, the query's own included. A query that sees no key gives 0.

    A scaled score s becomes `softcap * tanh(s / softcap)`. `sinks` [heads] is one more logit for each head,
    uncapped, with no value. `return_lse` gives `(out, lse)`, where `lse` is float32 [tokens, heads]: the
    natural logarithm of the softmax's denominator, sink included.
    """
    tensors = (query, key_cache, value_cache, block_tables, kv_lens, k_scale, v_scale, cu_query_lens)
    arguments = _attention_arguments(*tensors, softmax_scale, causal, window, sinks, softcap, return_lse)
    return attend(query, *_unpacked(arguments[1:]))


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


def _example_tensors(device: torch.device | str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Tokens, a cache with a slot for each, and those slots."""
    tokens = example_values(device, EXAMPLE_SIDE, _EXAMPLE_HEADS, _EXAMPLE_HEAD_SIZE)
    cache = tokens.to(target_of(tokens.device).fp8_dtype).unflatten(0, (-1, _EXAMPLE_PAGE))
    return tokens, cache, torch.arange(EXAMPLE_SIDE, dtype=torch.int32, device=device)


def _write_examples(device: torch.device | str) -> Iterator[Example]:
    tokens, cache, slots = _example_tensors(device)
    yield Example("fp8", (tokens, tokens, cache, cache.clone(), slots))


def _attention_examples(device: torch.device | str) -> Iterator[Example]:
    tokens, cache, slots = _example_tensors(device)
    starts = slots[:2] * EXAMPLE_SIDE
    rest = (cache, cache, slots[None, : len(cache)], starts[1:])
    yield Example("decode", (tokens[:1], *rest))
    yield Example("prefill", (tokens, *rest), {"cu_query_lens": starts})


def _attention_operator(name: str, results: str) -> Operator:
    schema = (
        f"(Tensor query, Tensor key_cache, Tensor value_cache, {_SCALES}, Tensor block_tables, "
        "Tensor kv_lens, Tensor? cu_query_lens, float softmax_scale, bool causal, int? window, "
        f"Tensor? sinks, float? softcap, bool return_lse) -> {results}"
    )
    operator = Operator(name, schema, _with_scales_checked(_attend, 3), _empty_result)
    autograd.refuse(
        f"lowprec::{name}", "No gradient passes through paged attention; train with torch's own attention."
    )
    return operator


_SCALES = "Tensor k_scale, Tensor v_scale"
_WRITE = (
    f"(Tensor key, Tensor value, Tensor slots, Tensor(a!) key_cache, Tensor(b!) value_cache, {_SCALES}) -> ()"
)
_WRITE_PAGES = Operator("write_pages", _WRITE, _with_scales_checked(_write, 5), lambda *arguments: None)
_GROW_AND_WRITE = Operator(
    "grow_scales_and_write",
    _WRITE.replace(_SCALES, "Tensor(c!) k_scale, Tensor(d!) v_scale"),
    partial(_write, grows_scales=True),
    lambda *arguments: None,
)
define_composite("write_kv", _WRITE, _traced_write)
_ATTENTION = _attention_operator("paged_attention", "Tensor")
_ATTENTION_AND_LSE = _attention_operator("paged_attention_and_lse", "(Tensor, Tensor)")
WRITE_KV = Operation(
    write_kv,
    KVWriter,
    _WRITE_PAGES,
    _write_arguments,
    lambda target, key, value, slots, *cache: write_problem(target, Cache(*cache)),
    _write_examples,
)
PAGED_ATTENTION = Operation(
    paged_attention,
    PagedAttention,
    _ATTENTION,
    _attention_arguments,
    lambda target, query, *arguments: attention_problem(target, query, *_unpacked(arguments)),
    _attention_examples,
)
