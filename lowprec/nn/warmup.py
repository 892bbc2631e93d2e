"""Compiling a model's kernels before its first request."""

import torch

from lowprec.errors import ArgumentError
from lowprec.interfaces import row_bucket
from lowprec.nn.linear import Linear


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
        if isinstance(layer, Linear):
            tensors = [
                (name, each.dtype, each.shape, each.device)
                for name, each in (*layer.named_buffers(), *layer.named_parameters())
            ]
            kinds[layer.extra_repr(), layer.weight.dtype, layer.weight.layout, tuple(tensors)] = layer
    with torch.no_grad():
        for layer in kinds.values():
            *batches, _, k = layer.weight.shape
            for power in range(row_bucket(max_rows).bit_length()):
                layer(
                    torch.zeros(*batches, 1 << power, k, dtype=layer.weight.dtype, device=layer.weight.device)
                )
