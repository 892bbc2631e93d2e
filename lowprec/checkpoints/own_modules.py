"""The checkpoint of a module that is not from transformers: its state dict, in safetensors files.

Buffers that a state dict omits are stored too, since a module on the meta device cannot compute them.
"""

import os
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowprec.checkpoints.files import CONFIG, OWN_MODULE, Tensors, read_config, require, unchanged
from lowprec.checkpoints.loading import load
from lowprec.errors import ArgumentError
from lowprec.nn.selection import check_model
from lowprec.nn.sharded import is_sharded


class Stored(NamedTuple):
    state: dict[str, Any]
    buffers: dict[str, torch.Tensor]  # the non-persistent ones


def unwrapped(module: Any) -> torch.nn.Module:
    """The module inside torch.compile's and DDP's wrappers, which would put a prefix on every name."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def is_from_transformers(module: torch.nn.Module) -> bool:
    models = sys.modules.get("transformers.modeling_utils")
    return models is not None and isinstance(module, models.PreTrainedModel)


class WeightsOnCpu(OrderedDict[str, Any]):
    """A prepared weight is copied into a state dict, and a full GPU has no room for all those copies."""

    def __setitem__(self, name: str, value: Any) -> None:
        is_movable = ".qweight." in f".{name}" and not value.is_meta and not is_sharded(value)
        super().__setitem__(name, value.cpu() if is_movable else value)


def _stored_of(module: torch.nn.Module) -> Stored:
    state = dict(module.state_dict(destination=WeightsOnCpu()))
    buffers = {name: each for name, each in module.named_buffers(remove_duplicate=False) if name not in state}
    return Stored(state, buffers)


def _check_storable(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        raise ArgumentError(
            f"Cannot save {name}: it is not a dense tensor. Store model.state_dict() with torch.save; "
            "lowprec.load_into reads that too."
        )
    if value.is_meta:
        raise ArgumentError(f"{name} is on the meta device; load the model without offloading.")
    if is_sharded(value):
        raise ArgumentError(
            f"{name} is sharded; store FSDP's full state dict, which lowprec.load_into reads."
        )


def config_and_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """What to write. A tied tensor is stored once, and the config has its other names."""
    check_model(module)
    state, buffers = _stored_of(module)
    tensors: dict[str, torch.Tensor] = {}
    tied: dict[str, str] = {}
    first_names: dict[tuple[Any, ...], str] = {}
    storages: set[tuple[torch.device, int]] = set()
    for name, tensor in (state | buffers).items():
        _check_storable(name, tensor)
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        view = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if (first := first_names.setdefault(view, name)) != name:
            tied[name] = first
        else:
            # safetensors refuses tensors that overlap.
            tensors[name] = tensor.detach().to("cpu", copy=storage in storages)
        storages.add(storage)
    config = {
        "model_type": OWN_MODULE,
        "architectures": [type(module).__name__],
        "quantization_config": {"quant_method": OWN_MODULE},
        "tied": tied,
        "non_persistent": list(buffers),
    }
    return config, tensors


def _read_file(file: Path) -> dict[str, Any]:
    try:
        if file.suffix == ".safetensors":
            state = require("safetensors.torch").load_file(file)
        else:
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        # A damaged file fails wherever its reader first trips.
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"Cannot read {file} as a state dict: {cause:.200}") from error
    if not isinstance(state, dict):
        raise ArgumentError(f"{file} holds a {type(state).__name__}, not a state dict.")
    return state


def _read_folder(folder: Path, config: dict[str, Any]) -> Stored:
    state: dict[str, Any] = {}
    for file in dict.fromkeys(entry.file for entry in Tensors(folder).entries.values()):
        state |= _read_file(file)
    try:
        state |= {name: state[first] for name, first in config["tied"].items()}
        buffers = {name: state.pop(name) for name in config["non_persistent"]}
    except (KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(f"{folder / CONFIG} does not fit the tensors beside it: {error!r}.") from None
    return Stored(state, buffers)


def read(path: str | os.PathLike[str]) -> Stored:
    """A folder that `save` wrote, or a file with a state dict. The tensors may be mapped from their files."""
    place = Path(path).expanduser()
    if place.is_file():
        return Stored(_read_file(place), {})
    if not place.is_dir():
        raise ArgumentError(f"Cannot load {path}: it is neither a folder nor a file.")
    with unchanged(place):
        config = read_config(place)
        if config.get("model_type") == OWN_MODULE:
            return _read_folder(place, config)
    return _stored_of(load(place, "cpu"))
