"""Giving a quantized model its float layers back: `dequantize_model`."""

import sys
from collections import defaultdict
from typing import Any, TypeVar

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.nn import other_tools
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ParallelLinear
from lowprec.nn.selection import SKIP_REASON, check_model, has_hooks, swap_layers
from lowprec.nn.sharded import is_sharded

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")


def _conv1d_at(model: torch.nn.Module, name: str) -> Any:
    """transformers' Conv1D, if the architecture has one here. Its checkpoints hold that weight transposed."""
    parent, _, child = name.removesuffix(".base_layer").rpartition(".")
    source = sys.modules.get(type(model.get_submodule(parent)).__module__)
    return getattr(source, "Conv1D", None) if child in _CONV1D_NAMES else None


def _weights(model: torch.nn.Module) -> list[list[str]]:
    """The names of the quantized layers, one list for each weight."""
    by_weight = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ParallelLinear):
            raise UnsupportedError("model is one rank's shard; dequantize the whole model.")
        if not isinstance(module, Linear):
            continue
        if has_hooks(module) or other_tools.has_own_forward(module):
            raise UnsupportedError(f"{name} has hooks, which a new layer would lose; remove them first.")
        if is_sharded(module.qweight.data):
            raise UnsupportedError(f"{name} is sharded by FSDP; dequantize an unsharded model.")
        if module.weight.device.type == "meta":
            raise ArgumentError(
                f"The weight of {name} is on the meta device; load the model's weights first."
            )
        by_weight[module.qweight].append(name)
    return list(by_weight.values())


def _replace(model: Any, names: list[str], is_trainable: bool) -> None:
    old = {name: model.get_submodule(name) for name in names}
    weight = old[names[0]].weight
    out_features, in_features = weight.shape
    conv1d = _conv1d_at(model, names[0])
    values = weight.dequantize(weight.dtype)
    parameter = torch.nn.Parameter((values.t() if conv1d else values).contiguous(), is_trainable)
    new = {}
    for layer in old.values():
        with torch.device("meta"):
            plain = (
                conv1d(out_features, in_features) if conv1d else torch.nn.Linear(in_features, out_features)
            )
        plain.weight = parameter
        plain.bias = layer.bias
        new[layer] = plain
    swap_layers(model, {name: new[layer] for name, layer in old.items()})


def dequantize_model(model: ModelT) -> ModelT:
    """Put a float layer in place of each `lowprec.nn.Linear`, drop the static scales, and return `model`.

    The weights hold the quantized values, in the model's dtype. They are trainable, except under PEFT.
    """
    check_model(model)
    other_tools.check_not_offloaded(model)
    is_trainable = not other_tools.adapter_modules(model)
    for names in _weights(model):
        _replace(model, names, is_trainable)
    for module in list(model.modules()):
        vars(module).pop(SKIP_REASON, None)
        if isinstance(getattr(module, "kv_scales", None), KVScales):
            del module.kv_scales
    other_tools.announce_new_layers(model)
    return model
