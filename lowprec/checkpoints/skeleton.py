"""A transformers model with no weights yet, and the checkpoint's names for its parts."""

import threading
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints.files import CONFIG, needed, read_json
from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES

_GENERATION = "generation_config.json"


def _harmless(config: Any) -> Any:
    """Without the quantization, and without the fields that can name a kernel on the hub."""
    if not isinstance(config, dict):
        return config
    dropped = ("quantization_config", "compression_config", "auto_map")
    return {
        key: _harmless(value)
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


def _without_weights(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Buffers that a checkpoint never holds, such as rotary frequencies, are computed as usual."""
    thread = threading.get_ident()

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        is_ours = threading.get_ident() == thread and parameter is not None and not parameter.is_meta
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad) if is_ours else None

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
        model = kind._from_config(config, dtype=dtype)
        # Once more, as from_pretrained does: `dtype` was torch's default, and spoiled GPT-J's frequencies.
        for module in model.modules():
            module._is_hf_initialized = not module._non_persistent_buffers_set
        model.initialize_weights()
    return model


def skeleton(folder: Path, raw: dict[str, Any], dtype: torch.dtype | None) -> Any:
    transformers, file, model_type = needed("transformers"), folder / CONFIG, raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ArgumentError(
            f"{file}: model_type is {model_type!r}, which transformers lacks. Remote code is never run."
        )
    try:
        kind = transformers.CONFIG_MAPPING[model_type]
        # transformers writes Infinity as {"__float__": "Infinity"}, since version 5.
        decoded = getattr(kind, "_decode_special_floats", dict)(raw)
        config = kind.from_dict(_harmless(decoded))
        stated = config.dtype if config.dtype in FLOAT_DTYPES else torch.bfloat16
        model = _without_weights(_model_class(transformers, config, file), config, dtype or stated)
        if (file := folder / _GENERATION).is_file() and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(file))
    except ArgumentError:
        raise
    except Exception as error:
        # A bad field fails wherever transformers first uses it.
        raise ArgumentError(f"{file} does not describe a {model_type} model: {error!r}") from error
    model.config.dtype = dtype or stated
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.eval()


def _conversions(model: Any, kind: str) -> list[Any]:
    mapping, loading = needed("transformers.conversion_mapping"), needed("transformers.core_model_loading")
    return [
        each
        for each in mapping.get_model_conversion_mapping(model)
        if isinstance(each, getattr(loading, kind))
    ]


def rearranges_weights(model: Any, names: list[str]) -> bool:
    """Whether transformers would join, split or permute any of these tensors as it saves them."""
    converters = [each.reverse_transform() for each in _conversions(model, "WeightConverter")]
    return any(each.rename_source_key(name)[1] for each in converters for name in names)


def stored_names(model: Any, names: list[str]) -> dict[str, str]:
    """For each tensor and module of the checkpoint, its name in the model and its name there."""
    renamings = _conversions(model, "WeightRenaming")
    modules, base = {name for name, _ in model.named_modules(remove_duplicate=False)}, model.base_model_prefix
    found = {}
    for stored in names:
        name = stored
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        options = (name, f"{base}.{name}", name.removeprefix(f"{base}."))
        name = next((option for option in options if option.rpartition(".")[0] in modules), name)
        found[name] = stored
        for _ in range(2):
            name, stored = name.rpartition(".")[0], stored.rpartition(".")[0]
            found.setdefault(name, stored)
    return found
