"""One layer's attention over the FP8 cache. It reads no value on the host, so it never waits for the GPU."""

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
    batch, heads, new, head_size = query.shape
    leading = (batch, tokens.key.shape[1], new)
    shapes_match = tokens.key.shape == (*leading, head_size) and tokens.value.shape[:3] == leading
    lacking = {name: options.get(name) is not None for name in _UNSUPPORTED_OPTIONS} | {
        "dropout": options.get("dropout"),
        "attention in both directions": not is_causal,
        "queries that do not match the new tokens": not shapes_match or heads % leading[1],
    }
    if names := [name for name, asked in lacking.items() if asked]:
        raise UnsupportedError(f"The FP8 cache does not implement {', '.join(names)}; use another cache.")
    for x in (query, tokens.key, tokens.value):
        validation.check_float_dtype("The model's dtype", x.dtype)


def _store_for(module: Any, tokens: NewTokens, pages: int) -> KVStore:
    layer, key, value = tokens.layer, tokens.key, tokens.value
    if layer.store is None:
        # A checkpoint's scales are for what the model itself caches.
        given = None if tokens.is_expanded else getattr(module, "kv_scales", None)
        layer.store = KVStore(key, value, pages, given)
        if layer.is_compileable:
            keep_address(*layer.store.cache)
    keys, values = layer.store.cache.keys, layer.store.cache.values
    held = (keys.device, *keys.shape[2:], values.shape[3])
    if held != (key.device, key.shape[1], key.shape[3], value.shape[3]):
        raise ArgumentError("The cache was filled by another model, or on another device; make a new one.")
    layer.store.resize(pages)
    return layer.store


def _packed(x: torch.Tensor) -> torch.Tensor:
    """From [batch, heads, tokens, head size] to [batch * tokens, heads, head size]."""
    return x.squeeze(2) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)


def attend(
    module: Any, query: torch.Tensor, tokens: NewTokens, mask: Any, options: dict[str, Any]
) -> torch.Tensor:
    """Store the new tokens, and attend to the layer's cache. `options` are those of transformers' call."""
    _check_call(module, query, tokens, options)
    batch, heads, new, _ = query.shape
    query = _packed(query)
    # transformers leaves out the mask only where it is plainly causal.
    window = None if mask is None else tokens.layer.window
    checked = checked_options(
        query, options.get("scaling"), True, window, options.get("s_aux"), options.get("softcap")
    )
    step = tokens.layer.history.step(mask, window, tokens.key)
    store = _store_for(module, tokens, step.sequences.block_tables.numel())
    key, value, cache = _packed(tokens.key), _packed(tokens.value), store.cache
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
