"""`fp8_cache`, and the models that it refuses."""

from typing import Any

import torch

from lowprec.errors import ArgumentError, UnsupportedError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def _obstacles(model: Any) -> list[str]:
    config = model.config.get_text_config()
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    found = {
        "it has an encoder": model.config.is_encoder_decoder,
        "its attention cannot be replaced": not (
            model._supports_sdpa and model._can_set_attn_implementation()
        ),
        "it attends to another input": getattr(config, "cross_attention_layers", None),
        "it caches latent vectors": getattr(config, "kv_lora_rank", None),
        "it caps its attention scores": getattr(config, "attn_logit_softcapping", None),
        f"it has layers of the kind {min(others, default='')}": others,
    }
    return [obstacle for obstacle, present in found.items() if present]


def fp8_cache(model: torch.nn.Module) -> Any:
    """An empty FP8 cache for a transformers model: `model.generate(..., past_key_values=fp8_cache(model))`.

    The model uses lowprec's attention in the calls that get such a cache, and its own in all others.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise ArgumentError(f"model must be a transformers model, not {type(model).__name__}.")
    if obstacles := _obstacles(model):
        raise UnsupportedError(f"{type(model).__name__} cannot use an FP8 cache: {'; '.join(obstacles)}.")
    from lowprec.kv_cache import paged_cache, switch

    switch.install(model)
    return paged_cache.PagedCache()
