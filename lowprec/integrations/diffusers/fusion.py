"""`fuse_qkv_projections` for quantized layers, which diffusers would join without their scales.

diffusers fuses empty stand-ins, and so chooses the layers and the attention processors itself. Each layer
that it has made is then replaced by one that holds the codes and scales of its parts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import diffusers.models
import torch

from lowprec.errors import UnsupportedError
from lowprec.integrations.diffusers.wrapping import is_quantized, wrap
from lowprec.joining import concat
from lowprec.nn import other_tools
from lowprec.nn.layer import STATIC_SCALES
from lowprec.nn.linear import Linear

_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_PROJECTIONS = {part for parts in _PARTS.values() for part in parts}


class SeparateProjections(torch.nn.Module):
    """For layers that one GEMM cannot compute: their recipes differ, or one has an adapter."""

    def __init__(self, attention: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        # In a tuple, so that the parent does not become a child.
        self._attention = (attention,)
        self._names = names

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([getattr(self._attention[0], name)(x) for name in self._names], dim=-1)


def _arithmetic(layer: Linear) -> tuple[Any, ...]:
    scales = [getattr(layer, name) for name in STATIC_SCALES]
    return layer.record(), layer.bias is None, [None if scale is None else float(scale) for scale in scales]


def _fused(attention: torch.nn.Module, names: Sequence[str]) -> torch.nn.Module:
    layers = [getattr(attention, name) for name in names]
    first = layers[0]
    if not all(isinstance(layer, Linear) and _arithmetic(layer) == _arithmetic(first) for layer in layers):
        return SeparateProjections(attention, names)
    weight = concat(layer.weight for layer in layers)
    bias = None if first.bias is None else torch.cat([layer.bias.detach() for layer in layers])
    return Linear(weight, bias, first.activations, first.input_scale, first.input_global_scale)


def fused_layers(model: torch.nn.Module) -> list[str]:
    """Their names. Each is a copy of several layers, which stay in the model."""
    return [
        f"{parent}.{name}"
        for parent, module in model.named_modules()
        for name, parts in _PARTS.items()
        if module._modules.keys() >= {name, *parts}
    ]


def _fuse(original: Callable[..., None], model: Any) -> None:
    if not is_quantized(model):
        return original(model)
    if fused_layers(model):
        return None
    if any(map(other_tools.offloads, model.modules())):
        raise UnsupportedError("The model is offloaded; call fuse_qkv_projections before you offload it.")
    attentions = [
        each for each in model.modules() if hasattr(each, "fuse_projections") and is_quantized(each)
    ]
    children = {attention: dict(attention.named_children()) for attention in attentions}
    for attention, layers in children.items():
        for name in _PROJECTIONS & layers.keys():
            layer = layers[name]
            stand_in = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            attention.add_module(name, stand_in)
    try:
        original(model)
    finally:
        for attention, layers in children.items():
            attention._modules.update(layers)
    for attention, layers in children.items():
        for name in [name for name, _ in attention.named_children() if name not in layers]:
            if name not in _PARTS:
                raise UnsupportedError(f"lowprec cannot fuse the {name} of a {type(attention).__name__}.")
            attention.add_module(name, _fused(attention, _PARTS[name]).train(attention.training))
    return None


def _unfuse(original: Callable[..., None], model: Any) -> None:
    """The older models only take their processors back, and would keep the fused layers."""
    original(model)
    for name in fused_layers(model) if is_quantized(model) else ():
        parent, _, child = name.rpartition(".")
        attention = model.get_submodule(parent)
        delattr(attention, child)
        attention.fused_projections = False


def install() -> None:
    exported = (getattr(diffusers.models, name) for name in diffusers.models.__all__)
    classes = {base for each in exported if isinstance(each, type) for base in each.__mro__}
    for name, wrapper in (("fuse_qkv_projections", _fuse), ("unfuse_qkv_projections", _unfuse)):
        for owner in classes:
            if name in vars(owner):
                wrap(owner, name, wrapper)
