"""Compiling a model's kernels before its first request."""

import torch

from lowprec.errors import ArgumentError
from lowprec.interfaces import row_bucket
from lowprec.nn.experts import Experts
from lowprec.nn.linear import Linear
from lowprec.nn.weight import QuantizedWeight

# For a model whose config does not say how many experts a token takes.
_USUAL_TOP_K = 8


def _top_k(model: torch.nn.Module) -> int:
    configs = (getattr(module, "config", None) for module in model.modules())
    found = (getattr(config, "num_experts_per_tok", None) for config in configs)
    return next((each for each in found if isinstance(each, int)), _USUAL_TOP_K)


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


def warmup(model: torch.nn.Module, max_rows: int = 4096) -> None:
    """Compile and check the kernels of the model's quantized layers, for every row count up to `max_rows`.

    Call it under the autocast, if any, that the model will run in.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(max_rows, bool) or not isinstance(max_rows, int) or max_rows < 1:
        raise ArgumentError(f"max_rows must be a positive integer, not {max_rows!r}.")
    kinds = {}
    for layer in model.modules():
        if isinstance(layer, Linear | Experts):
            tensors = [
                (name, each.dtype, each.shape, each.device)
                for name, each in (*layer.named_buffers(), *layer.named_parameters())
            ]
            weights = [each.tensor() for each in layer.modules() if isinstance(each, QuantizedWeight)]
            kinds[layer.extra_repr(), repr(weights), tuple(tensors)] = layer
    top_k = _top_k(model)
    with torch.no_grad():
        for layer in kinds.values():
            for power in range(row_bucket(max_rows).bit_length()):
                _run(layer, 1 << power, top_k)
