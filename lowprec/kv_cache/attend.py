"""One layer's attention over the FP8 cache. It reads no value on the host, so it never waits for the GPU.

Eager decoding is bound by this code, so it reads each shape sparingly, and slices none.
"""

from typing import Any

import torch

from lowprec import validation
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.kv_cache.paged_cache import NewTokens
from lowprec.kv_cache.store import KVStore, keep_address
from lowprec.ops import attention
from lowprec.ops.attention_problems import checked_options
from lowprec.ops.attention_step import decode

_UNSUPPORTED_OPTIONS = ("position_bias", "head_mask")


def _check_call(module: Any, query: torch.Tensor, tokens: NewTokens, options: dict[str, Any]) -> None:
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    key, value = tokens.key, tokens.value
    batch, heads, new, head_size = query.shape
    key_shape, value_shape = key.shape, value.shape
    kv_heads = key_shape[1]
    lacking = [name for name in _UNSUPPORTED_OPTIONS if options.get(name) is not None]
    if options.get("dropout"):
        lacking.append("dropout")
    if not is_causal:
        lacking.append("attention in both directions")
    if (
        key_shape != (batch, kv_heads, new, head_size)
        or value_shape != (batch, kv_heads, new, value_shape[-1])
        or heads % kv_heads
    ):
        lacking.append("queries that do not match the new tokens")
    if lacking:
        raise UnsupportedError(f"The FP8 cache does not implement {', '.join(lacking)}; use another cache.")
    for x in (query, key, value):
        validation.check_float_dtype("The model's dtype", x.dtype)


def _store_for(module: Any, tokens: NewTokens, pages: int) -> KVStore:
    layer, key, value = tokens.layer, tokens.key, tokens.value
    if layer.store is None:
        # A checkpoint's scales are for what the model itself caches.
        given = None if tokens.is_expanded else getattr(module, "kv_scales", None)
        layer.store = KVStore(key, value, pages, given)
        if layer.is_compileable:
            keep_address(*layer.store.cache)
    keys, values, _, _ = layer.store.cache
    held_pages, _, held_heads, held_size = keys.shape
    _, kv_heads, _, head_size = key.shape
    held = (keys.device, held_heads, held_size, values.shape[3])
    if held != (key.device, kv_heads, head_size, value.shape[3]):
        raise ArgumentError("The cache was filled by another model, or on another device; make a new one.")
    if pages != held_pages:
        layer.store.resize(pages)
    return layer.store


def _packed(x: torch.Tensor, tokens: int) -> torch.Tensor:
    """From [batch, heads, tokens, head size] to [batch * tokens, heads, head size]."""
    return x.squeeze(2) if tokens == 1 else x.transpose(1, 2).flatten(0, 1)


def attend(
    module: Any, query: torch.Tensor, tokens: NewTokens, mask: Any, options: dict[str, Any]
) -> torch.Tensor:
    """Store the new tokens, and attend to the layer's cache. `options` are those of transformers' call."""
    _check_call(module, query, tokens, options)
    batch, heads, new, _ = query.shape
    query = _packed(query, new)
    # transformers leaves out the mask only where it is plainly causal.
    window = None if mask is None else tokens.layer.window
    checked = checked_options(
        query, options.get("scaling"), True, window, options.get("s_aux"), options.get("softcap")
    )
    step = tokens.layer.history.step(mask, window, tokens.key)
    store = _store_for(module, tokens, step.sequences.block_tables.numel())
    key, value, cache = _packed(tokens.key, new), _packed(tokens.value, new), store.cache
    if new == 1:
        # A layer that shares keys writes them again, which changes nothing.
        out = decode(query, key, value, cache, step.slots, step.sequences, checked, store.grows_scales)
        return out.view(batch, new, heads, -1)
    if not tokens.is_stored:
        attention.append(key, value, cache, step.slots, store.grows_scales)
        tokens.is_stored = True
    if step.order is None:
        out = attention.attend(query, cache, step.sequences, checked)
    else:
        out = attention.attend(query[step.order], cache, step.sequences, checked)[step.inverse_order]
    return out.view(batch, new, heads, -1)
