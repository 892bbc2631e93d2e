"""Llama 4's block, made to route. Its own forward gives every token to every expert."""

from functools import partial
from typing import Any

import torch

from lowprec.nn.experts import Experts


def needs_routing(module: torch.nn.Module) -> bool:
    """Whether it is quantized experts whose float module took no routing."""
    return isinstance(module, Experts) and module.origin is not None and module.origin.form.weights_on_input


def _routed_forward(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.router.top_k, dim=1)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits


def set_routing(block: Any, is_routed: bool) -> None:
    """Under a device_map, accelerate's hook has the place of `forward` and calls `_old_forward`."""
    is_hooked = hasattr(block, "_hf_hook")
    if is_routed:
        vars(block)["_old_forward" if is_hooked else "forward"] = partial(_routed_forward, block)
    elif is_hooked:
        block._old_forward = type(block).forward.__get__(block)
    else:
        vars(block).pop("forward", None)
