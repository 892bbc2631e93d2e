"""`fp8_cache`, and the models that it refuses."""

from numbers import Integral
from typing import Any

import torch

from lowprec.errors import ArgumentError, UnsupportedError, warn_once
from lowprec.ops import limits

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def _obstacles(model: Any, has_fixed_length: bool) -> list[str]:
    config = model.config.get_text_config()
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    # Such a model passes all that its attention needs as arguments.
    takes_any_attention = model._supports_sdpa or model._supports_flex_attn or model._supports_flash_attn
    has_latents = getattr(config, "kv_lora_rank", None)
    # With a fixed length, `generate` makes the masks before the call, for the model's own attention.
    has_other_masks = has_fixed_length and config._attn_implementation not in ("sdpa", "eager", "lowprec")
    found = {
        "it has an encoder": model.config.is_encoder_decoder,
        "its attention cannot be replaced": not (
            takes_any_attention and model._can_set_attn_implementation()
        ),
        "it attends to another input": getattr(config, "cross_attention_layers", None),
        "it caches latent vectors": has_latents
        and not any(hasattr(each, "expand_kv") for each in model.modules()),
        f"it has layers of the kind {min(others, default='')}": others,
        "max_cache_len needs it loaded with attn_implementation='sdpa' or 'eager'": has_other_masks,
    }
    return [obstacle for obstacle, present in found.items() if present]


def _warn_if_larger(config: Any) -> None:
    """DeepSeek's own cache holds one 16-bit latent for all heads."""
    if getattr(config, "kv_lora_rank", None):
        head_bytes = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        ratio = (
            config.num_attention_heads * head_bytes / (2 * (config.kv_lora_rank + config.qk_rope_head_dim))
        )
        if ratio > 1:
            warn_once(
                f"The FP8 cache holds each head's keys and values, which take {ratio:.1f} times the memory "
                "of the latent vectors that this model would cache."
            )


def fp8_cache(model: torch.nn.Module, max_cache_len: int | None = None) -> Any:
    """An empty FP8 cache for a transformers model: `model.generate(..., past_key_values=fp8_cache(model))`.

    The model uses lowprec's attention in the calls that get such a cache, and its own in all others.
    With `max_cache_len` the cache has that many positions from the start, and `generate` compiles the model,
    as it does for a `StaticCache`.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise ArgumentError(f"model must be a transformers model, not {type(model).__name__}.")
    if max_cache_len is not None:
        if isinstance(max_cache_len, bool) or not isinstance(max_cache_len, Integral) or max_cache_len < 1:
            raise ArgumentError(f"max_cache_len must be None or a positive integer, not {max_cache_len!r}.")
        max_cache_len = int(max_cache_len)
        limits.check("max_cache_len", max_cache_len, "positions", limits.LONGEST, "ask for fewer")
    if obstacles := _obstacles(model, max_cache_len is not None):
        raise UnsupportedError(f"{type(model).__name__} cannot use an FP8 cache: {'; '.join(obstacles)}.")
    from transformers import DynamicCache

    from lowprec.kv_cache import paged_cache, switch

    config: Any = model.config
    _warn_if_larger(config.get_text_config())
    switch.install(model)
    windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
    return paged_cache.PagedCache(windows, max_cache_len)
