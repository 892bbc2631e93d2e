"""`load`: transformers' `from_pretrained`, on a config and files that have been checked first."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lowprec import validation
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import Unquantized
from lowprec.checkpoints.files import GENERATION_CONFIG, Tensors, read_config, read_json, unchanged
from lowprec.checkpoints.host import require_transformers
from lowprec.checkpoints.hub import folder_of, local_folder
from lowprec.checkpoints.skeleton import skeleton
from lowprec.errors import ArgumentError
from lowprec.log import log
from lowprec.platform import parse_device

# While it builds a model, transformers patches torch and its own classes. Two threads would leave them so.
_ONE_AT_A_TIME = threading.RLock()


class _Unread:
    """transformers reads a tensor by indexing it. Given these, it opens no file itself."""

    def __init__(self, tensors: Tensors, name: str) -> None:
        self.tensors = tensors
        self.name = name

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.tensors.read(self.name)[index]


def _class_and_config(model: Any) -> tuple[Any, Any]:
    return type(model), model.config


def _read_generation_config(model: Any, file: Path) -> None:
    if file.is_file() and model.can_generate():
        fields = read_json(file)
        try:
            model.generation_config = type(model.generation_config).from_dict(fields)
        except Exception as error:
            # A bad field fails wherever transformers first uses it.
            raise ArgumentError(f"{file} is not a generation config: {error!r}") from error


def usable_device(device: torch.device | str | int) -> torch.device:
    place = parse_device(device)
    try:
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"Cannot use the device {place}: {cause}") from error
    return place


def _one_device(
    device: torch.device | str | int | None, device_map: Any, is_sharded: bool
) -> torch.device | None:
    if device_map is None:
        return torch.get_default_device() if device is None else usable_device(device)
    if device is not None or is_sharded:
        raise ArgumentError("device_map goes with neither device, tensor_parallel nor expert_parallel.")
    return None


def load(
    path_or_name: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    weight_only: bool = False,
    *,
    tensor_parallel: Any = False,
    expert_parallel: Any = False,
    recipe: str | Mapping[str, str] | None = None,
    device_map: Any = None,
    offload_folder: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
) -> Any:
    """A transformers model with quantized layers and experts, from an NVFP4, MX or FP8 checkpoint.

    `dtype` applies to the unquantized tensors. `weight_only` drops the checkpoint's activation and KV
    quantization. With `tensor_parallel`, which is True or a process group, each rank loads its own shard.
    `expert_parallel` is alike, and gives each rank whole experts. `recipe` quantizes a 16-bit checkpoint as
    it is read. The rest are as in `from_pretrained`.
    """
    if dtype is not None:
        validation.check_float_dtype("dtype", dtype)
    if recipe is not None and weight_only:
        raise ArgumentError("weight_only is for a quantized checkpoint; choose a recipe that ends in a16.")
    place = _one_device(device, device_map, bool(tensor_parallel or expert_parallel))
    require_transformers()
    from lowprec.checkpoints.pretrained.config import LowprecConfig
    from lowprec.checkpoints.pretrained.loader import Request
    from lowprec.checkpoints.pretrained.quantizer import RequestConfig

    quantizing = None if recipe is None else LowprecConfig(recipe)
    folder = folder_of(path_or_name, revision, subfolder, token)
    # Parameters made in inference mode could never be trained or loaded into.
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), unchanged(folder):
        config = read_config(folder)
        dialect = dialect_of(folder, config)
        if quantizing and not isinstance(dialect, Unquantized):
            raise ArgumentError(f"{path_or_name} is already quantized; load it without a recipe.")
        tensors = Tensors(folder)
        kind, checked = _class_and_config(skeleton(folder, config, dtype, len(tensors.entries)))
        request = Request(
            tensors, dialect, quantizing, place, weight_only, tensor_parallel, expert_parallel, is_strict=True
        )
        model = kind.from_pretrained(
            None,
            config=checked,
            state_dict={name: _Unread(tensors, name) for name in tensors.unread},
            quantization_config=RequestConfig(request),
            dtype=checked.dtype,
            device_map=device_map,
            offload_folder=offload_folder,
            use_kernels=False,  # those are code from the hub
        )
        _read_generation_config(model, folder / GENERATION_CONFIG)
    if isinstance(dialect, Unquantized) and not quantizing:
        log.warning("%s is not quantized; pass a recipe, or see lowprec.quantize_model.", folder)
    # Without this record of the checkpoint's layout, a save uses the published one.
    vars(model).pop("_weight_conversions", None)
    # A hub's snapshot has no tokenizer, so a pipeline must look for that under the hub's name.
    model.name_or_path = str(folder if local_folder(path_or_name) else path_or_name)
    model.config.name_or_path = model.name_or_path
    return model
