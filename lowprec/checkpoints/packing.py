"""A quantized model's tensors, as the compressed-tensors format names and lays them out."""

from contextlib import suppress
from typing import Any

import torch

from lowprec.checkpoints import tables
from lowprec.checkpoints.dialects.base import Scheme, stored_scale_dtype
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.layers import stored_tensors
from lowprec.errors import ArgumentError
from lowprec.formats import FN, FP8_BLOCK, Format, rescaled
from lowprec.formats.layouts import LINEAR
from lowprec.nn.embedding import Embedding
from lowprec.nn.experts import Experts
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.linear import Linear
from lowprec.tensor import QuantizedTensor


def scheme_for(name: str, weight: QuantizedTensor, activations: Format | None, static: bool) -> Scheme:
    if weight.global_scale is not None and weight.global_scale.ndim:
        raise ArgumentError(
            f"{name} has a global scale for each row, which the format lacks; save its parts apart."
        )
    if activations is Format.FP8_BLOCK or (static and activations and not activations.spec.has_tensor_scale):
        raise ArgumentError(
            f"{name} has {'static ' * static}{activations} activations, which the format lacks."
        )
    blocks = {Format.FP8_BLOCK: (FP8_BLOCK, FP8_BLOCK), Format.FP8_GROUP: (1, weight.group_size or 0)}
    return Scheme(weight.format, activations, static, blocks.get(weight.format))


def scheme_of(name: str, layer: QuantizedLayer) -> Scheme:
    static = layer.input_scale is not None or layer.input_global_scale is not None
    return scheme_for(name, layer.weight, layer.activations, static)


def on_cpu(weight: QuantizedTensor) -> QuantizedTensor:
    """As checkpoints hold it. A GPU rearranges it faster, but a full one is no obstacle."""
    with suppress(torch.OutOfMemoryError):
        weight = weight.with_layout(LINEAR)
    return weight.to("cpu", fp8_dtype=FN if weight.format.spec.follows_chip else None).with_layout(LINEAR)


def stored_input_scale(layer: QuantizedLayer) -> torch.Tensor | None:
    if layer.input_scale is None:
        return layer.input_global_scale
    return rescaled(layer.input_scale, layer.input_fp8_dtype(), FN)


def layer_tensors(layer: QuantizedLayer, scheme: Scheme) -> dict[str, torch.Tensor]:
    return matrix_tensors(on_cpu(layer.weight), stored_input_scale(layer), scheme)


def matrix_tensors(
    weight: QuantizedTensor, input_scale: torch.Tensor | None, scheme: Scheme
) -> dict[str, torch.Tensor]:
    """Always copies, because tied layers are stored apart."""
    parts: dict[str, Any] = {
        "codes": weight.data,
        "scale": weight.scale.view(stored_scale_dtype(weight.format)),
        "global_scale": weight.global_scale,
        "input_scale": input_scale,
    }
    specs = stored_tensors(CompressedTensors.names, scheme, (weight.shape[-2], weight.shape[-1]))
    return {
        spec.names[0]: parts[role].reshape(spec.shape).to("cpu", copy=True).contiguous()
        for role, spec in specs.items()
    }


def quantized_tensors(model: Any) -> dict[str, torch.Tensor]:
    """What the quantized layers and the KV scales are stored as, biases aside."""
    state: dict[str, torch.Tensor] = {}
    sharers = tables.sharers(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear | Embedding) and name not in sharers:
            parts = layer_tensors(module, scheme_of(name, module))
            state |= {f"{name}.{own}": part for own, part in parts.items()}
        elif isinstance(module, KVScales):
            attention = name.rpartition(".")[0]
            for own, scale in (("k_scale", module.k_scale), ("v_scale", module.v_scale)):
                shape = (1,) if len(scale) == 1 else (-1, 1, 1)
                state[f"{attention}.{own}"] = scale.view(shape).clone()
    return state


def plain_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The rest of the model's state, not copied."""
    state: dict[str, torch.Tensor] = {}
    inside_ours: set[torch.nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear | Embedding | Experts | KVScales):
            inside_ours.update(module.modules())
        if isinstance(module, Linear) and module.bias is not None:
            state[f"{name}.bias"] = module.bias.detach()
        if module not in inside_ours:
            module._save_to_state_dict(state, f"{name}." if name else "", False)
    return state
