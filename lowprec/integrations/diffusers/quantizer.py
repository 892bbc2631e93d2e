"""The quantizer that diffusers calls while it loads a model.

The model keeps its empty float layers until their tensors arrive. Those are then taken out of the shard, and
finished layers take the empty ones' places. They wait on the CPU until diffusers dispatches the model: it
asks for a state dict at every shard, and on a GPU that would copy each prepared weight.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer

from lowprec import validation
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import Dialect
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.errors import ArgumentError
from lowprec.integrations.diffusers import sources
from lowprec.integrations.diffusers.config import LowprecConfig, Method
from lowprec.integrations.diffusers.sources import CPU, Source, layer_of
from lowprec.nn.weight import QuantizedWeight
from lowprec.ptq.dequantize import dequantize_model


def _give_final_dtypes(model: torch.nn.Module, dtype: torch.dtype, in_float32: Collection[str]) -> None:
    """diffusers casts each tensor as it arrives, but the choice of layers depends on the result."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            is_kept = any(part in in_float32 for part in name.split("."))
            parameter.data = parameter.data.to(torch.float32 if is_kept else dtype)


def _check_complete(model: torch.nn.Module, keys: Collection[str]) -> None:
    """diffusers would only log it, and leave the parameter on the meta device."""
    if missing := [name for name, each in model.named_parameters() if each.is_meta and name not in keys]:
        raise ArgumentError(
            f"The checkpoint lacks {len(missing)} of the parameters of {type(model).__name__}, such as "
            f"{missing[0]}."
        )


class _Assembly:
    """Builds each group's layers once its tensors have arrived, in whichever shards they lie."""

    def __init__(self, model: torch.nn.Module, source: Source) -> None:
        self.source = source
        self._model = model
        self._group_of = {key: group for group in source.groups for key in group}
        self._waiting: dict[str, Any] = {}

    def take_from(self, shard: dict[str, Any], device_map: dict[str, Any]) -> None:
        for key in [key for key in shard if key in self._group_of]:
            self._waiting[key] = shard.pop(key)
            group = self._group_of[key]
            if all(each in self._waiting for each in group):
                self._install({each: self._waiting.pop(each) for each in group}, shard, device_map)

    def _install(self, tensors: dict[str, Any], shard: dict[str, Any], device_map: dict[str, Any]) -> None:
        place = _place_of(next(iter(tensors)), device_map)
        for name, layer in self.source.build(tensors, CPU if place == "disk" else torch.device(place)):
            layer.bias = self._model.get_submodule(name).bias  # type: ignore[assignment]
            self._model.set_submodule(name, layer)
            if _place_of(name, device_map) == "disk":
                # diffusers writes to the offload folder only what it finds in a shard.
                shard |= layer.qweight.state_dict(prefix=f"{name}.qweight.")
                layer.qweight.to("meta")


def _place_of(name: str, device_map: dict[str, Any]) -> Any:
    while name and name not in device_map:
        name = layer_of(name)
    return device_map.get(name, CPU)


class LowprecQuantizer(DiffusersQuantizer):  # type: ignore[misc]
    use_keep_in_fp32_modules = True
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._dtype = torch.float32
        self._device_map: dict[str, Any] = {}
        self._dialect: Dialect | None = None
        self._keys: list[str] = []
        self._assembly: _Assembly | None = None

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict):
            self._device_map = device_map

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = torch_dtype or torch.float32
        validation.check_float_dtype("torch_dtype", self._dtype)
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._keys = loaded_keys
        if isinstance(self.quantization_config, LowprecConfig):
            return loaded_keys
        section = self.quantization_config.to_dict()
        if section["quant_method"] == Method.LOWPREC:
            section["quant_method"] = CompressedTensors.title
        self._dialect = dialect_of(Path(checkpoint_files[0]).parent, {"quantization_config": section})
        return sources.as_float_keys(loaded_keys, self._dialect)

    def _process_model_before_weight_loading(
        self, model: Any, keep_in_fp32_modules: list[str], state_dict: Any = None, **kwargs: Any
    ) -> None:
        """`state_dict` is a single file's, which is loaded in one piece."""
        _give_final_dtypes(model, self._dtype, keep_in_fp32_modules)
        keys = self._keys if state_dict is None else list(state_dict)
        source: Source
        if isinstance(self.quantization_config, LowprecConfig):
            source = sources.FloatWeights(model, self.quantization_config, keys)
        elif self._dialect is None:
            source = sources.PackedWeights(model, state_dict)
        else:
            source = sources.StoredLayers(model, self._dialect, keys)
            keys = sources.as_float_keys(keys, self._dialect)
        _check_complete(model, set(keys))
        self._assembly = _Assembly(model, source)
        if state_dict is not None:
            self.maybe_update_state_dict(state_dict)

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For an automatic device map: a byte for each value, which leaves NVFP4 room to spare."""
        groups = self._assembly.source.groups if self._assembly else []
        return {f"{layer_of(key)}.weight": torch.uint8 for group in groups for key in group}

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if self._assembly is not None:
            self._assembly.take_from(state_dict, self._device_map)
        elif device := getattr(state_dict, "device", None):
            # A single file comes here before its model exists.
            self._device_map = {"": device}
        return state_dict

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._assembly = None
        # This flag only forbids casts, which quantized layers take.
        model.is_quantized = False
        for weight in model.modules():
            # With several devices, accelerate has moved the parameters behind their module's back.
            if (
                isinstance(weight, QuantizedWeight)
                and hasattr(weight, "_hf_hook")
                and not weight.data.is_meta
            ):
                weight.hold(weight.tensor())

    def _dequantize(self, model: Any) -> Any:
        return dequantize_model(model)
