"""`save_pretrained` for a model with quantized layers, however it got them.

The layers are stored as in compressed-tensors. The config names lowprec, so that diffusers refuses the folder
where lowprec is not imported.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict

from lowprec.checkpoints import packing
from lowprec.checkpoints.dialects.compressed_tensors import describe
from lowprec.errors import UnsupportedError
from lowprec.integrations.diffusers.config import Method
from lowprec.integrations.diffusers.fusion import fused_layers
from lowprec.integrations.diffusers.sources import layer_of
from lowprec.integrations.diffusers.wrapping import is_on_disk, is_quantized, wrap
from lowprec.nn import other_tools
from lowprec.nn.linear import Linear

_FIELD = "quantization_config"


def _check_savable(model: Any, use_flashpack: bool) -> None:
    if is_on_disk(model) or any(each.is_meta for each in model.parameters()):
        raise UnsupportedError("The model is offloaded, and does not hold its weights; save it before that.")
    if other_tools.adapter_modules(model):
        raise UnsupportedError(
            "With its adapter, the model would not load again. Call save_lora_adapter, and then unload_lora."
        )
    if use_flashpack:
        raise UnsupportedError("FlashPack would cast the codes and scales; leave use_flashpack out.")


def _section_and_tensors(model: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    fused = set(fused_layers(model))
    tensors = {key: each for key, each in packing.plain_tensors(model).items() if layer_of(key) not in fused}
    targets = defaultdict(list)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Linear) and name not in fused:
            scheme = packing.scheme_of(name, layer)
            targets[scheme].append(name)
            tensors |= {f"{name}.{own}": part for own, part in packing.layer_tensors(layer, scheme).items()}
    return describe(targets, [], None) | {"quant_method": Method.LOWPREC.value}, tensors


def _save(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    if not is_quantized(model):
        if getattr(model.config.get(_FIELD), "quant_method", None) == Method.LOWPREC:  # it was dequantized
            model._internal_dict = FrozenDict(
                {key: model.config[key] for key in model.config if key != _FIELD}
            )
        return original(model, *args, **kwargs)
    _check_savable(model, kwargs.get("use_flashpack", False))
    section, tensors = _section_and_tensors(model)
    config = model.config
    model._internal_dict = FrozenDict({**config, _FIELD: section})
    # The real state dict would be a second copy of every prepared weight, on the GPU.
    model.state_dict = lambda: tensors
    try:
        return original(model, *args, **kwargs)
    finally:
        model._internal_dict = config
        del model.state_dict


def install() -> None:
    wrap(ModelMixin, "save_pretrained", _save)
