"""Writing a quantized transformers model as a checkpoint in the compressed-tensors format."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints import (
    carry_over,
    contents,
    experts_packing,
    other_readers,
    own_modules,
    packing,
    renaming,
)
from lowprec.checkpoints.files import (
    CARRIED,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    read_config,
    read_json,
    require,
)
from lowprec.checkpoints.skeleton import architecture_of
from lowprec.checkpoints.staging import staged
from lowprec.nn.patterns import matches

_SHARD_SIZE = "5GB"


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _dtype(model: Any) -> torch.dtype:
    """`model.dtype` is the first parameter's, which may be one that always stays in float32."""
    in_float32 = model._keep_in_fp32_modules_strict or ()
    others = (each for name, each in model.named_parameters() if not matches(name, in_float32))
    return next((each.dtype for each in others if each.is_floating_point()), model.dtype)


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = _dtype(model)
    config.architectures = [architecture_of(model)]
    contents.untie_own_head(model, config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses what many published models have, such as an unused temperature.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    if model._auto_class is not None:
        require("transformers.dynamic_module_utils").custom_object_save(model, folder)


def _write_weights(state: dict[str, torch.Tensor], carried: dict[str, torch.Tensor], folder: Path) -> None:
    tensors = state | carried
    split = require("huggingface_hub").split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_SIZE)
    for file, names in split.filename_to_tensors.items():
        metadata = {"format": "pt"}
        if passengers := [name for name in names if name in carried]:
            metadata[CARRIED] = "\n".join(passengers)
        shard = {name: tensors[name].contiguous() for name in names}
        try:
            require("safetensors.torch").save_file(shard, folder / file, metadata)
        except require("safetensors").SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from error
    if split.is_sharded:
        _write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def _save_own_module(model: Any, path: str | os.PathLike[str], overwrite: bool, tokenizer: Any) -> None:
    config, tensors = own_modules.config_and_tensors(model)
    with staged(path, overwrite) as folder:
        _write_json(folder / CONFIG, config)
        _write_weights(tensors, {}, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def save(model: Any, path: str | os.PathLike[str], *, overwrite: bool = False, tokenizer: Any = None) -> None:
    """Write a quantized transformers model in the compressed-tensors format.

    The other files and the unused tensors of the folder that it was loaded from go with it. `tokenizer`
    replaces that folder's own. `overwrite` replaces a quantized checkpoint at `path`, and no other file.
    A model that transformers or vLLM would misread is refused. Any other module is written for `load_into`.
    """
    model = own_modules.unwrapped(model)
    layers = contents.quantized_layers(model)
    if not own_modules.is_from_transformers(model):
        return _save_own_module(model, path, overwrite, tokenizer)
    schemes = {name: packing.scheme_of(name, layer) for name, layer in layers.items()}
    other_readers.check_layers(model, layers, schemes)
    plain = packing.plain_tensors(model)
    with staged(path, overwrite) as folder:
        _write_configs(model, folder)
        conv1d = contents.check_against_config(model, layers, plain, read_config(folder))
        other_readers.check_no_conv1d(conv1d)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        carried = {}
        if source := carry_over.source_of(model):
            carry_over.copy_files(source, folder)
            used = {*plain, *(f"{name}.weight" for name in layers), *experts_packing.quantized_experts(model)}
            carried = carry_over.unused_tensors(source, model, used)
        state, experts_schemes = contents.state_of(model, plain)
        if contents.takes_published_names(model, layers, state):
            state = contents.as_published(model, state)
        _write_weights(state, carried, folder)
        stored = renaming.stored_names(model, state)
        quantization = contents.description(model, schemes | experts_schemes, stored, carried)
        _write_json(folder / CONFIG, read_json(folder / CONFIG) | {"quantization_config": quantization})
