"""Quantized embeddings in a checkpoint. A table is stored once, for all that the config ties to it."""

from collections.abc import Collection
from typing import Any

import torch

from lowprec.nn.embedding import Embedding, is_plain_table
from lowprec.nn.joined import merge_overlapping
from lowprec.nn.linear import Linear
from lowprec.nn.selection import is_linear


def counterpart(old: Any, layer: Linear | Embedding) -> Linear | Embedding:
    """A layer with the weight of `layer`, of the kind that can stand in for `old`."""
    if is_plain_table(old):
        return Embedding(layer.weight, old.padding_idx)
    return Linear(layer.weight, None, layer.activations)


def sharers(model: torch.nn.Module) -> dict[str, str]:
    """The layers that are not stored, each with the quantized table whose bytes it shares."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, Linear | Embedding)}
    first = {layer.qweight: name for name, layer in reversed(layers.items()) if isinstance(layer, Embedding)}
    return {
        name: first[layer.qweight] for name, layer in layers.items() if first.get(layer.qweight, name) != name
    }


def tied_by_config(model: Any, tables: Collection[str]) -> dict[str, list[str]]:
    """For each of these tables of a model that transformers has just built, the layers tied to it."""
    found: dict[str, list[str]] = {}
    for group in merge_overlapping(model.all_tied_weights_keys.items()):
        names = sorted(name.removesuffix(".weight") for name in group if name.endswith(".weight"))
        modules = {name: model.get_submodule(name) for name in names}
        for table in [name for name in names if name in tables][:1]:
            found[table] = [
                name
                for name, each in modules.items()
                if name != table and (is_linear(each) or is_plain_table(each))
            ]
    return found


def unreadable_by_others(model: torch.nn.Module) -> str | None:
    names = (name for name, module in model.named_modules() if isinstance(module, Embedding))
    return next((f"{name}: other readers have no quantized embedding." for name in names), None)
