"""The transformers model that a config describes, with no weights yet."""

import itertools
import re
import threading
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints import limits
from lowprec.checkpoints.files import CONFIG
from lowprec.checkpoints.host import require_transformers
from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES

_COMPUTED = re.compile(r"(rotary_emb\.inv_freq|position_ids)$")


def is_computed(name: str) -> bool:
    """Older checkpoints hold buffers that the model now computes."""
    return bool(_COMPUTED.search(name))


def architecture_of(model: Any) -> str:
    """The name of the model's class, or of the class of transformers that it extends, as FSDP's does."""
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
    name = next(kinds).__name__
    return type(model).__name__ if name.endswith("PreTrainedModel") else name


def _without_remote_code(config: Any) -> Any:
    """Without the quantization, and without the fields that can name a kernel on the hub."""
    if not isinstance(config, dict):
        return config
    dropped = ("quantization_config", "compression_config", "auto_map")
    return {
        key: _without_remote_code(value)
        for key, value in config.items()
        if key not in dropped and "_implementation" not in key
    }


def _model_class(transformers: Any, config: Any, file: Path) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if config.architectures or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ArgumentError(
            f"{file}: architectures is {config.architectures}, which transformers lacks. Remote code is "
            "never run."
        )
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _on_meta(kind: Any, config: Any, dtype: torch.dtype, file: Path, stored_tensors: int) -> Any:
    """It stops early if the config asks for far more layers or experts than the checkpoint can fill."""
    thread = threading.get_ident()
    built = itertools.count()

    def count(module: Any, name: str, parameter: Any) -> None:
        if threading.get_ident() == thread and next(built) > limits.most_parameters(stored_tensors):
            raise ArgumentError(f"{file} describes far more than the checkpoint's {stored_tensors} tensors.")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count), torch.device("meta"):
        return kind._from_config(config, dtype=dtype)


def optional_tensors(model: Any) -> set[str]:
    """Tensors of the state dict that a checkpoint may lack. A missing weight would be random, so none is."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    buffers = {name for name, _ in model.named_buffers() if any(re.search(each, name) for each in patterns)}
    return buffers | set(model._keys_to_ignore_on_save or ())


def _check_computed_size(model: Any, file: Path) -> None:
    """Of what a checkpoint need not hold, such as rotary frequencies and Marian's sinusoidal positions."""
    names = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    names = (names - model.state_dict().keys()) | optional_tensors(model)
    sizes = {name: model.get_parameter_or_buffer(name).nbytes for name in names}
    if sum(sizes.values()) > limits.COMPUTED_BUFFER_BYTES:
        raise ArgumentError(
            f"{file} asks for buffers, such as {max(sizes, key=sizes.__getitem__)}, past the limit of "
            f"{limits.COMPUTED_BUFFER_BYTES // 2**30} GiB."
        )


def skeleton(folder: Path, raw: dict[str, Any], dtype: torch.dtype | None, stored_tensors: int) -> Any:
    transformers = require_transformers()
    file = folder / CONFIG
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ArgumentError(
            f"{file}: model_type is {model_type!r}, which transformers lacks. Remote code is never run."
        )
    try:
        kind = transformers.CONFIG_MAPPING[model_type]
        # transformers writes Infinity as {"__float__": "Infinity"}, since version 5.
        decoded = getattr(kind, "_decode_special_floats", dict)(raw)
        config = kind.from_dict(_without_remote_code(decoded))
        dtype = dtype or (config.dtype if config.dtype in FLOAT_DTYPES else torch.bfloat16)
        model = _on_meta(_model_class(transformers, config, file), config, dtype, file, stored_tensors)
        _check_computed_size(model, file)
    except ArgumentError:
        raise
    except Exception as error:
        # A bad field fails wherever transformers first uses it.
        raise ArgumentError(f"{file} does not describe a {model_type} model: {error!r}") from error
    model.config.dtype = dtype
    return model.eval()
