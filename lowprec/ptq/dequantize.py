"""Giving a quantized model its float layers back: `dequantize_model`."""

import sys
from collections import defaultdict
from typing import Any, TypeVar

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.nn import other_tools
from lowprec.nn.embedding import Embedding
from lowprec.nn.experts import Experts
from lowprec.nn.experts_form import BIAS_SUFFIX, with_parameters
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ParallelLinear
from lowprec.nn.parallel_experts import ParallelExperts
from lowprec.nn.selection import SKIP_REASON, check_model, swap_layers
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
        if isinstance(module, ParallelLinear | ParallelExperts):
            raise UnsupportedError("model is one rank's shard; dequantize the whole model.")
        if not isinstance(module, Linear | Experts | Embedding):
            continue
        if isinstance(module, Experts) and module.origin is None:
            raise UnsupportedError(
                f"{name} was built by hand, so there is no float module to put in its place."
            )
        layer = module.gate_up if isinstance(module, Experts) else module
        if other_tools.has_hooks(module) or other_tools.has_own_forward(module):
            raise UnsupportedError(f"{name} has hooks, which a new layer would lose; remove them first.")
        if is_sharded(layer.qweight.data):
            raise UnsupportedError(f"{name} is sharded by FSDP; dequantize an unsharded model.")
        if layer.weight.device.type == "meta":
            raise ArgumentError(
                f"The weight of {name} is on the meta device; load the model's weights first."
            )
        by_weight[layer.qweight].append(name)
    return list(by_weight.values())


def _float_experts(experts: Any, is_trainable: bool) -> torch.nn.Module:
    module, form = experts.origin
    parameters = {}
    for name, projection in zip(form.weight_names, (experts.gate_up, experts.down), strict=True):
        weight, bias = projection.weight, projection.bias
        values = form.as_parameter(name, weight.dequantize(weight.dtype))
        parameters[name] = torch.nn.Parameter(values, is_trainable)
        if bias is not None:
            values = form.as_parameter(name, bias.detach())
            parameters[name + BIAS_SUFFIX] = torch.nn.Parameter(values, bias.requires_grad)
    return with_parameters(module, parameters)


def _replace(model: Any, names: list[str], is_trainable: bool) -> None:
    old = {name: model.get_submodule(name) for name in names}
    if isinstance(old[names[0]], Experts):
        swap_layers(model, dict.fromkeys(names, _float_experts(old[names[0]], is_trainable)))
        return
    weight = old[names[0]].weight
    out_features, in_features = weight.shape
    conv1d = _conv1d_at(model, names[0])
    values = weight.dequantize(weight.dtype)
    parameter = torch.nn.Parameter((values.t() if conv1d else values).contiguous(), is_trainable)
    new = {}
    for layer in old.values():
        with torch.device("meta"):
            if isinstance(layer, Embedding):
                plain: Any = torch.nn.Embedding(out_features, in_features, layer.padding_idx)
            else:
                plain = (
                    conv1d(out_features, in_features)
                    if conv1d
                    else torch.nn.Linear(in_features, out_features)
                )
                plain.bias = layer.bias
        plain.weight = parameter
        new[layer] = plain
    swap_layers(model, {name: new[layer] for name, layer in old.items()})


def dequantize_model(model: ModelT) -> ModelT:
    """Put a float module in place of each quantized one, drop the static scales, and return `model`.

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
