"""LoRA in diffusers' own loaders. PEFT attaches to a quantized layer as to any other."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from diffusers.loaders import FluxLoraLoaderMixin, PeftAdapterMixin
from diffusers.loaders.lora_base import LoraBaseMixin

from lowprec.errors import UnsupportedError
from lowprec.integrations.diffusers.fusion import fused_layers
from lowprec.integrations.diffusers.wrapping import is_on_disk, is_quantized, wrap
from lowprec.nn.linear import Linear
from lowprec.nn.selection import is_linear, swap_layers
from lowprec.ptq.dequantize import dequantize_model


def _check_fusable(models: Iterable[Any]) -> None:
    """Beforehand, since diffusers scales and merges layer by layer, and would stop halfway."""
    for model in models:
        for name, module in model.named_modules():
            if isinstance(getattr(module, "base_layer", None), Linear):
                raise UnsupportedError(
                    f"fuse_lora would round most of the adapter away, since {name} is quantized. Leave the "
                    "adapter unfused, and scale it with set_adapters; or fuse it before you quantize."
                )


def _fuse_in_model(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    _check_fusable([model])
    original(model, *args, **kwargs)


def _fuse_in_pipeline(
    original: Callable[..., None],
    pipeline: Any,
    components: list[str] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    models = [getattr(pipeline, name, None) for name in components or ()]
    _check_fusable(model for model in models if isinstance(model, torch.nn.Module))
    original(pipeline, components, *args, **kwargs)


def _change_adapters(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers offloads every component anew afterwards, and would write uninitialized memory to disk."""
    components = getattr(kwargs.get("_pipeline"), "components", {}).values()
    for each in (model, *components):
        if isinstance(each, torch.nn.Module) and is_quantized(each) and is_on_disk(each):
            raise UnsupportedError(
                f"The {type(each).__name__} is offloaded to disk; load or unload adapters before you offload "
                "it. set_adapters works at any time."
            )
    original(model, *args, **kwargs)


def _add_adapter(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    if is_quantized(model) and fused_layers(model):
        raise UnsupportedError(
            "Fused projections would ignore the adapter; call unfuse_qkv_projections first."
        )
    original(model, *args, **kwargs)


class _WithWeightKeys:
    """A model whose state dict has a `weight` for every linear layer. Flux's loader reads their shapes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def state_dict(self) -> dict[str, Any]:
        return {
            f"{name}.weight": each.weight for name, each in self._model.named_modules() if is_linear(each)
        }


def _pad_adapter(original: Callable[..., Any], cls: Any, transformer: Any, lora_state_dict: Any) -> Any:
    return original(
        cls, _WithWeightKeys(transformer) if is_quantized(transformer) else transformer, lora_state_dict
    )


def _widen_model(
    original: Callable[..., bool],
    cls: Any,
    transformer: Any,
    lora_state_dict: Any = None,
    *args: Any,
    **kwargs: Any,
) -> bool:
    """Flux's Control LoRAs widen the input layer. diffusers would copy its codes as if they were values."""
    factors = {
        key.removeprefix(f"{cls.transformer_name}."): each for key, each in (lora_state_dict or {}).items()
    }
    for name, layer in list(transformer.named_modules()):
        down, up = (factors.get(f"{name.removesuffix('.base_layer')}.lora_{side}.weight") for side in "AB")
        if not isinstance(layer, Linear) or down is None or up is None:
            continue
        if down.shape[1] > layer.in_features or up.shape[0] > layer.out_features:
            swap_layers(transformer, {name: dequantize_model(torch.nn.Sequential(layer))[0]})
    return original(cls, transformer, lora_state_dict, *args, **kwargs)


def install() -> None:
    for name in ("load_lora_adapter", "unload_lora", "delete_adapters"):
        wrap(PeftAdapterMixin, name, _change_adapters)
    for name in ("load_lora_adapter", "add_adapter"):
        wrap(PeftAdapterMixin, name, _add_adapter)
    wrap(PeftAdapterMixin, "fuse_lora", _fuse_in_model)
    wrap(LoraBaseMixin, "fuse_lora", _fuse_in_pipeline)
    wrap(FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict", _pad_adapter)
    wrap(FluxLoraLoaderMixin, "_maybe_expand_transformer_param_shape_or_error_", _widen_model)
