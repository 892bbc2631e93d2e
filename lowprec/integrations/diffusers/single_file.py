"""`from_single_file`, which shows a quantizer neither the file's metadata nor the device."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import safetensors
import torch
from diffusers.loaders import single_file, single_file_utils
from diffusers.loaders.single_file_model import FromOriginalModelMixin

from lowprec.checkpoints import comfyui
from lowprec.errors import ArgumentError
from lowprec.integrations.diffusers import registration
from lowprec.integrations.diffusers.config import LowprecConfig, StoredConfig
from lowprec.integrations.diffusers.packed import PackedWeight
from lowprec.integrations.diffusers.wrapping import wrap
from lowprec.ptq.convert import quantize_model

_SOURCE = "pretrained_model_link_or_path_or_dict"


class SingleFile(dict[str, Any]):
    """A file's tensors."""

    metadata: Mapping[str, str] = {}
    device: torch.device | str | None = None  # that the model is to end up on

    def pack(self) -> None:
        """Put one `PackedWeight` in the place of each quantized layer's tensors."""
        if not self.packed_weights():
            for layer in comfyui.take_layers(self, self.metadata):
                self[f"{layer.name}.weight"] = PackedWeight(layer, torch.arange(layer.shape[0]))

    def packed_weights(self) -> dict[str, PackedWeight]:
        return {key: each for key, each in self.items() if isinstance(each, PackedWeight)}


def _read_with_metadata(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = original(file, *args, **kwargs)
    if not os.fspath(file).endswith(".safetensors"):
        return tensors
    tensors = SingleFile(tensors)
    with safetensors.safe_open(file, "pt") as opened:
        tensors.metadata = opened.metadata() or {}
    return tensors


def _packed(source: Any, options: Mapping[str, Any]) -> SingleFile:
    if not isinstance(source, dict):
        read = single_file_utils.load_single_file_checkpoint
        wanted = inspect.signature(read).parameters.keys() & options.keys()
        source = read(source, **{name: options[name] for name in wanted})
    tensors = SingleFile(source)
    tensors.metadata = getattr(source, "metadata", {})
    tensors.device = options.get("device")
    tensors.pack()
    return tensors


def _is_ours(config: object) -> bool:
    return isinstance(config, LowprecConfig) or (config is None and registration.is_enabled())


def _check_unquantized(tensors: SingleFile) -> None:
    if scaled := [key for key, each in tensors.packed_weights().items() if each.source.is_scaled]:
        raise ArgumentError(
            f"The file is quantized already, as {scaled[0]} is. Call enable() from "
            "lowprec.integrations.diffusers, and load it with no quantization_config."
        )


def _load_model(original: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    config = kwargs.get("quantization_config")
    if not _is_ours(config):
        return original(cls, *args, **kwargs)
    source = args[0] if args else kwargs.pop(_SOURCE, None) or kwargs.pop("pretrained_model_link_or_path")
    tensors = _packed(source, kwargs)
    if config is not None:
        _check_unquantized(tensors)
    elif tensors.packed_weights():
        kwargs["quantization_config"] = StoredConfig({})
    return original(cls, tensors, **kwargs)


def _load_component(original: Callable[..., Any], name: str, checkpoint: Any, **kwargs: Any) -> Any:
    """Text encoders have a loader with no quantizer. They get the values of any quantized weights."""
    config = kwargs.get("quantization_config")
    if not _is_ours(config):
        return original(name=name, checkpoint=checkpoint, **kwargs)
    tensors = _packed(checkpoint, {})
    if config is not None:
        _check_unquantized(tensors)
        config = kwargs["quantization_config"] = config.for_component(name)
    component = original(name=name, checkpoint=tensors, **kwargs)
    if config and isinstance(component, torch.nn.Module) and not hasattr(component, "hf_quantizer"):
        quantize_model(component, config.recipe, config.skip, config.method)
    return component


def _load_pipeline(original: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(config := kwargs.get("quantization_config"), LowprecConfig):
        config.check_components(cls._get_signature_keys(cls)[0])
    return original(cls, *args, **kwargs)


def install() -> None:
    wrap(single_file_utils, "load_state_dict", _read_with_metadata)
    wrap(FromOriginalModelMixin, "from_single_file", _load_model)
    wrap(single_file.FromSingleFileMixin, "from_single_file", _load_pipeline)
    wrap(single_file, "load_single_file_sub_model", _load_component)
