"""save."""

import json
import os
import sys
from collections import defaultdict
from typing import Any

import torch

from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors, describe
from lowprec.checkpoints.files import CONFIG, Tensors, read_json
from lowprec.checkpoints.skeleton import rearranges_weights, stored_names
from lowprec.checkpoints.staging import staged
from lowprec.errors import ArgumentError
from lowprec.formats import FN, FP8_BLOCK, Format, rescaled
from lowprec.formats.layouts import LINEAR
from lowprec.log import log
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ParallelLinear
from lowprec.ptq import shared_scales

_SHARD_SIZE = "5GB"


def _scheme(name: str, layer: Linear) -> Scheme:
    weight, activations = layer.weight, layer.activations
    if weight.global_scale is not None and weight.global_scale.ndim:
        raise ArgumentError(
            f"{name} has a global scale for each row, which the format lacks; save its parts apart."
        )
    static = layer.input_scale is not None or layer.input_global_scale is not None
    if activations is Format.FP8_BLOCK or (static and activations not in (Format.NVFP4, Format.FP8_TENSOR)):
        raise ArgumentError(
            f"{name} has {'static ' * static}{activations} activations, which the format lacks."
        )
    blocks = {Format.FP8_BLOCK: (FP8_BLOCK, FP8_BLOCK), Format.FP8_GROUP: (1, weight.group_size or 0)}
    return Scheme(weight.format, activations, static, blocks.get(weight.format))


def _tensors(layer: Linear) -> dict[str, torch.Tensor]:
    """On the CPU, so that a full GPU is no obstacle. Always copies, because tied layers are stored apart."""
    names, weight = CompressedTensors.names, layer.weight
    weight = weight.to("cpu", fp8_dtype=None if weight.format is Format.NVFP4 else FN).with_layout(LINEAR)
    parts = {
        names.scale[0]: weight.scale,
        "weight" if weight.global_scale is None else names.nvfp4_codes: weight.data,
    }
    if weight.global_scale is not None:
        parts[names.global_scale] = weight.global_scale.reshape(1)
    if layer.input_global_scale is not None:
        parts[names.input_global_scale] = layer.input_global_scale.reshape(1)
    if layer.input_scale is not None:
        parts[names.input_scale[0]] = rescaled(layer.input_scale.reshape(1), layer.input_fp8_dtype(), FN)
    return {name: part.to("cpu", copy=True).contiguous() for name, part in parts.items()}


def _state(model: Any, ours: dict[str, Linear], caches: dict[str, KVScales]) -> dict[str, torch.Tensor]:
    replaced = tuple(f"{name}." for name in (*ours, *caches))
    state: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if not f"{prefix}.".startswith(replaced):
            module._save_to_state_dict(state, f"{prefix}." if prefix else "", False)
    for name, layer in ours.items():
        parts = _tensors(layer) | ({} if layer.bias is None else {"bias": layer.bias.detach().clone()})
        state |= {f"{name}.{own}": part for own, part in parts.items()}
    for name, scales in caches.items():
        for own, scale in scales.named_buffers():
            state[f"{name.rpartition('.')[0]}.{own}"] = (
                scale.clone() if len(scale) == 1 else scale.view(-1, 1, 1).clone()
            )
    return state


def _has_conv1d(model: Any) -> bool:
    return any(
        hasattr(sys.modules.get(kind.__module__), "Conv1D")
        for kind in type(model).__mro__
        if ".models." in kind.__module__
    )


def _config(
    model: Any, schemes: dict[str, Scheme], caches: dict[str, KVScales], stored: dict[str, str]
) -> dict[str, Any]:
    def spellings(name: str) -> list[str]:
        """transformers matches a layer by its name in the model, and other readers by that in the file."""
        return list(dict.fromkeys((name, stored.get(name, name))))

    targets: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        targets[scheme] += spellings(name)
    if len(targets) == 1 and not _has_conv1d(model):
        targets[next(iter(targets))] = ["Linear"]
    plain = [
        spelling
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear)
        for spelling in spellings(name)
    ]
    # compressed-tensors fails on a KV scheme in a model without this field. The scales are stored anyway.
    if not (caches and hasattr(model.config.get_text_config(), "num_key_value_heads")):
        return describe(targets, plain, None)
    per_head = any(len(scales.k_scale) > 1 for scales in caches.values())
    return describe(targets, plain, "attn_head" if per_head else "tensor")


def _warn_about_other_readers(model: Any, ours: dict[str, Linear]) -> None:
    scales = {
        name: float(scale) for name, layer in ours.items() if (scale := layer.weight.global_scale) is not None
    }
    if families := shared_scales.mismatched(scales):
        log.warning(
            "vLLM joins %s under one global scale, and these differ. For vLLM, quantize with method 'search' "
            "or 'gptq'.",
            ", ".join(families[0]),
        )
    if any(layer.activations is Format.NVFP4 and layer.input_global_scale is None for layer in ours.values()):
        log.warning(
            "Other readers of NVFP4 activations need static input scales. For them, quantize with "
            "calibration."
        )
    if _has_conv1d(model):
        log.warning("compressed-tensors has no quantized Conv1D, so only lowprec can load this checkpoint.")


def save(model: Any, path: str | os.PathLike[str], *, overwrite: bool = False, tokenizer: Any = None) -> None:
    """Write a quantized transformers model, and its tokenizer if given, in the compressed-tensors format.

    A folder that has files is replaced only with `overwrite`, and only once the new one is whole.
    """
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "save_pretrained")):
        raise ArgumentError(
            f"model must be a transformers model, not {type(model).__name__}; save its state_dict()."
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(module, ParallelLinear) for module in modules.values()):
        raise ArgumentError("model is one rank's shard; save the whole model, and load that in shards.")
    ours = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    caches = {name: module for name, module in modules.items() if isinstance(module, KVScales)}
    if not ours:
        raise ArgumentError("model has no quantized layer; call lowprec.quantize_model first.")
    schemes = {name: _scheme(name, layer) for name, layer in ours.items()}
    with staged(path, overwrite) as folder:
        transformers_model: Any = model
        state = _state(model, ours, caches)
        transformers_model.save_pretrained(
            folder,
            state_dict=state,
            max_shard_size=_SHARD_SIZE,
            # `load` follows a renaming, but would not join experts again.
            save_original_format=not rearranges_weights(model, list(state)),
        )
        quantization = _config(model, schemes, caches, stored_names(model, list(Tensors(folder).entries)))
        config = read_json(folder / CONFIG) | {"quantization_config": quantization}
        (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    _warn_about_other_readers(model, ours)
