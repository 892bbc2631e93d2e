"""Writing a quantized transformers model as a checkpoint in the compressed-tensors format."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints import carry_over, other_readers, own_modules, packing, renaming
from lowprec.checkpoints.files import (
    CARRIED,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    read_config,
    read_json,
    require,
)
from lowprec.checkpoints.skeleton import architecture_of, skeleton
from lowprec.checkpoints.staging import staged
from lowprec.errors import ArgumentError
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ParallelLinear
from lowprec.nn.selection import conv1d_class, matches

_SHARD_SIZE = "5GB"


def _quantized_layers(model: Any) -> dict[str, Linear]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(module, ParallelLinear) for module in modules.values()):
        raise ArgumentError("model is one rank's shard; save the whole model, and load that in shards.")
    layers = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    if not layers:
        raise ArgumentError("model has no quantized layer; call lowprec.quantize_model first.")
    return layers


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _dtype(model: Any) -> torch.dtype:
    """`model.dtype` is the first parameter's, which may be one that always stays in float32."""
    in_float32 = model._keep_in_fp32_modules_strict or ()
    others = (each for name, each in model.named_parameters() if not matches(name, in_float32))
    return next((each.dtype for each in others if each.is_floating_point()), model.dtype)


def _is_tied(model: Any, head: Any) -> bool:
    holders = (module for module in model.modules() if module is not head)
    return any(each is head.weight for module in holders for each in module.parameters(recurse=False))


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = _dtype(model)
    config.architectures = [architecture_of(model)]
    head = model.get_output_embeddings()
    is_decoder = head is not None and model.can_generate() and not config.is_encoder_decoder
    # vLLM would drop a head that the config calls tied. T5 takes the field for something else.
    if is_decoder and getattr(config, "tie_word_embeddings", False) and not _is_tied(model, head):
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses what many published models have, such as an unused temperature.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    if model._auto_class is not None:
        require("transformers.dynamic_module_utils").custom_object_save(model, folder)


def _check_against_config(
    model: Any, layers: dict[str, Linear], plain: dict[str, torch.Tensor], folder: Path
) -> None:
    """Every reader builds the model from its config, so the tensors must be the ones that this asks for."""
    if model._auto_class is not None:  # remote code, which lowprec never runs
        return
    built = skeleton(folder, read_config(folder), None, len(plain) + len(layers))
    expected = {name: tuple(tensor.shape) for name, tensor in built.state_dict().items()}
    modules = dict(built.named_modules(remove_duplicate=False))
    other_readers.check_no_conv1d(
        [name for name in layers if name in modules and conv1d_class(modules[name])]
    )
    found = {name: tuple(tensor.shape) for name, tensor in plain.items()}
    found |= {f"{name}.weight": tuple(layer.weight.shape) for name, layer in layers.items()}
    for name in found | expected:
        if found.get(name) != expected.get(name):
            raise ArgumentError(
                f"Cannot save {name}: it is {found.get(name, 'absent')} in the model, and "
                f"{expected.get(name, 'absent')} by its config. Make the config describe the model, and "
                f"merge or unload any adapter. {other_readers.STATE_DICT}"
            )


def _stored_state(
    model: Any, layers: dict[str, Linear], plain: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Under the names, and with the experts apart, as in the published model: vLLM skips others unsaid."""
    if empty := [name for name, tensor in plain.items() if tensor.is_meta]:
        raise ArgumentError(f"{empty[0]} is on the meta device; load the model without offloading.")
    quantized = packing.quantized_tensors(model)
    state = require("transformers.modeling_utils").remove_tied_weights_from_state_dict(dict(plain), model)
    # On the CPU, since taking experts apart copies them.
    state = {name: tensor.cpu() for name, tensor in state.items()} | quantized
    if not renaming.rearranged_on_save(model, (f"{name}.weight" for name in layers)):
        return require("transformers.core_model_loading").revert_weight_conversion(model, state)
    # Quantized layers cannot be joined or permuted as plain ones are, so the model's own names are stored.
    if again := renaming.rearrangements(model, state):
        raise ArgumentError(
            f"Cannot save {again[0].target}: transformers would rearrange it as it loads. Name such layers "
            f"in skip. {other_readers.STATE_DICT}"
        )
    return state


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
    layers = _quantized_layers(model)
    if not own_modules.is_from_transformers(model):
        return _save_own_module(model, path, overwrite, tokenizer)
    schemes = {name: packing.scheme_of(name, layer) for name, layer in layers.items()}
    other_readers.check_layers(model, layers, schemes)
    plain = packing.plain_tensors(model)
    with staged(path, overwrite) as folder:
        _write_configs(model, folder)
        _check_against_config(model, layers, plain, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        carried = {}
        if source := carry_over.source_of(model):
            carry_over.copy_files(source, folder)
            carried = carry_over.unused_tensors(
                source, model, {*plain, *(f"{name}.weight" for name in layers)}
            )
        state = _stored_state(model, layers, plain)
        _write_weights(state, carried, folder)
        stored = renaming.stored_names(model, state)
        quantization = other_readers.quantization_config(model, schemes, stored, carried)
        _write_json(folder / CONFIG, read_json(folder / CONFIG) | {"quantization_config": quantization})
