"""Compiling a model's kernels before its first request."""

import torch

from lowprec.errors import ArgumentError
from lowprec.interfaces import row_bucket
from lowprec.nn.experts import Experts
from lowprec.nn.linear import Linear
from lowprec.nn.weight import QuantizedWeight

# What transformers' configs call the count of experts that a token takes.
_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _configured_top_k(model: torch.nn.Module) -> int:
    for module in model.modules():
        for field in _TOP_K_FIELDS:
            if _is_count(top_k := getattr(getattr(module, "config", None), field, 0)):
                return top_k
    raise ArgumentError("No config says how many experts a token takes; pass top_k.")


def _run(layer: Linear | Experts, rows: int, top_k: int) -> None:
    weight = layer.weight if isinstance(layer, Linear) else layer.gate_up.weight
    *batches, _, k = weight.shape
    if isinstance(layer, Linear):
        layer(torch.zeros(*batches, rows, k, dtype=weight.dtype, device=weight.device))
        return
    x = torch.zeros(rows, k, dtype=weight.dtype, device=weight.device)
    ids = torch.arange(rows * top_k, device=x.device).view(rows, top_k) % layer.num_experts
    # Routers give their weights in either type.
    for dtype in {weight.dtype, torch.float32}:
        layer(x, ids, torch.ones_like(ids, dtype=dtype))


def warmup(model: torch.nn.Module, max_rows: int = 4096, top_k: int | None = None) -> None:
    """Compile and check the kernels of the model's quantized layers, for every row count up to `max_rows`.

    Call it under the autocast, if any, that the model will run in. Experts need `top_k`, unless the
    model's config has it.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not _is_count(max_rows):
        raise ArgumentError(f"max_rows must be a positive integer, not {max_rows!r}.")
    if top_k is not None and not _is_count(top_k):
        raise ArgumentError(f"top_k must be a positive integer, not {top_k!r}.")
    kinds = {}
    for layer in model.modules():
        if isinstance(layer, Linear | Experts):
            tensors = [
                (name, each.dtype, each.shape, each.device)
                for name, each in (*layer.named_buffers(), *layer.named_parameters())
            ]
            weights = [each.tensor() for each in layer.modules() if isinstance(each, QuantizedWeight)]
            kinds[layer.extra_repr(), repr(weights), tuple(tensors)] = layer
    if top_k is None:
        has_experts = any(isinstance(layer, Experts) for layer in kinds.values())
        top_k = _configured_top_k(model) if has_experts else 0
    with torch.no_grad():
        for layer in kinds.values():
            for power in range(row_bucket(max_rows).bit_length()):
                _run(layer, 1 << power, top_k)
