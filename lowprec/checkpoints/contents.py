"""What a checkpoint of a quantized transformers model holds, for `save` and for `save_pretrained`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints import experts_packing, other_readers, packing, renaming, tables
from lowprec.checkpoints.dialects import mxfp4
from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.dialects.compressed_tensors import OURS_ALONE
from lowprec.checkpoints.files import require
from lowprec.checkpoints.skeleton import architecture_of, skeleton
from lowprec.errors import ArgumentError
from lowprec.log import log
from lowprec.nn.embedding import Embedding
from lowprec.nn.experts import Experts
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ParallelLinear
from lowprec.nn.parallel_experts import ParallelExperts
from lowprec.nn.recognition import Unrecognised, holds_experts, recognise
from lowprec.nn.selection import conv1d_class

State = dict[str, torch.Tensor]


def quantized_layers(model: Any) -> dict[str, Linear | Embedding]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(module, ParallelLinear | ParallelExperts) for module in modules.values()):
        raise ArgumentError("model is one rank's shard; save the whole model, and load that in shards.")
    layers = {name: module for name, module in modules.items() if isinstance(module, Linear | Embedding)}
    if not (layers or experts_packing.quantized_experts(model)):
        raise ArgumentError("model has no quantized layer; call lowprec.quantize_model first.")
    return layers


def _is_tied(model: Any, head: Any) -> bool:
    if isinstance(head, Linear):
        return any(isinstance(each, Embedding) and each.qweight is head.qweight for each in model.modules())
    holders = (module for module in model.modules() if module is not head)
    return any(each is head.weight for module in holders for each in module.parameters(recurse=False))


def untie_own_head(model: Any, config: Any) -> None:
    head = model.get_output_embeddings()
    is_decoder = head is not None and model.can_generate() and not config.is_encoder_decoder
    # vLLM would drop a head that the config calls tied. T5 takes the field for something else.
    if is_decoder and getattr(config, "tie_word_embeddings", False) and not _is_tied(model, head):
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False


def _check_experts(built: Any, name: str, experts: Experts) -> None:
    module = dict(built.named_modules(remove_duplicate=False)).get(name)
    form = None
    if module is not None and holds_experts(module):
        with suppress(Unrecognised):
            form = recognise(module, built.get_submodule(name.rpartition(".")[0]))
    if form is None or form._replace(is_transposed=False, is_interleaved=False) != experts.form:
        raise ArgumentError(
            f"Cannot save {name}: the config describes other experts there than the model's {experts.form}. "
            f"{other_readers.STATE_DICT}"
        )


def check_against_config(
    model: Any, layers: dict[str, Linear | Embedding], plain: State, config: dict[str, Any]
) -> list[str]:
    """Every reader builds the model from its config, so the tensors must be the ones that this asks for.

    Returns the quantized layers that the config builds as Conv1D.
    """
    if model._auto_class is not None:  # remote code, which lowprec never runs
        return []
    experts = experts_packing.quantized_experts(model)
    built = skeleton(Path(), config, None, len(plain) + len(layers) + 2 * len(experts))
    for name, module in experts.items():
        _check_experts(built, name, module)
    state = built.state_dict().items()
    expected = {name: tuple(tensor.shape) for name, tensor in state if name.rpartition(".")[0] not in experts}
    modules = dict(built.named_modules(remove_duplicate=False))
    conv1d = [name for name in layers if name in modules and conv1d_class(modules[name])]
    found = {name: tuple(tensor.shape) for name, tensor in plain.items()}
    found |= {f"{name}.weight": tuple(layer.weight.shape) for name, layer in layers.items()}
    found |= {f"{name}.weight": found[f"{name}.weight"][::-1] for name in conv1d}
    for name in found | expected:
        if found.get(name) != expected.get(name):
            raise ArgumentError(
                f"Cannot save {name}: it is {found.get(name, 'absent')} in the model, and "
                f"{expected.get(name, 'absent')} by its config. Make the config describe the model, and "
                f"merge or unload any adapter. {other_readers.STATE_DICT}"
            )
    sharers = tables.sharers(model)
    tied = tables.tied_by_config(built, sharers.values())
    for name, table in sharers.items():
        if name not in tied.get(table, ()):
            raise ArgumentError(
                f"Cannot save {name}: it shares the table {table}, but the config does not tie them. "
                f"{other_readers.STATE_DICT}"
            )
    return conv1d


def state_of(model: Any, plain: State) -> tuple[State, dict[str, Scheme]]:
    """The tensors, and the experts' schemes. A tied tensor is there once.

    They are on the CPU, since taking 16-bit experts apart copies them.
    """
    if empty := [name for name, tensor in model.named_parameters() if tensor.is_meta]:
        raise ArgumentError(f"{empty[0]} is on the meta device; load the model without offloading.")
    state = require("transformers.modeling_utils").remove_tied_weights_from_state_dict(dict(plain), model)
    state = {name: tensor.cpu() for name, tensor in state.items()} | packing.quantized_tensors(model)
    if experts_packing.fits_mxfp4_method(model):
        return state | experts_packing.stored_fused(experts_packing.quantized_experts(model)), {}
    apart, schemes = experts_packing.stored_apart(model)
    return state | apart, schemes


def takes_published_names(model: Any, layers: dict[str, Linear | Embedding], state: State) -> bool:
    """Not if quantized layers would have to be joined or permuted. Then the model's own are stored."""
    if not renaming.rearranged_on_save(model, (f"{name}.weight" for name in layers)):
        return True
    experts = experts_packing.quantized_experts(model)
    others = (name for name in state if renaming.experts_module(name) not in experts)
    for target in renaming.rearranged(model, others).values():
        raise ArgumentError(
            f"Cannot save {target}: transformers would rearrange it as it loads. Name such layers in skip. "
            f"{other_readers.STATE_DICT}"
        )
    return False


def as_published(model: Any, state: State) -> State:
    """Under the names, and with the experts apart, as in the published model: vLLM skips others unsaid."""
    return require("transformers.core_model_loading").revert_weight_conversion(model, state)


def description(
    model: Any, schemes: dict[str, Scheme], stored: dict[str, str], carried: State, misread: str | None = None
) -> dict[str, Any]:
    """The `quantization_config`. `misread` is a cause for which it must be one that only lowprec reads."""
    if experts_packing.fits_mxfp4_method(model):
        return mxfp4.describe()
    section = other_readers.quantization_config(model, schemes, stored, carried)
    if cause := misread or other_readers.biased_experts(model) or tables.unreadable_by_others(model):
        log.warning("Only lowprec will read this checkpoint, because of %s", cause)
        for group in section["config_groups"].values():
            group["weights"]["type"] = OURS_ALONE
    return section


def for_save_pretrained(model: Any) -> tuple[State, dict[str, Any]]:
    """The state and its `quantization_config`. What others would misread is spelled for them to refuse."""
    layers = quantized_layers(model)
    schemes = {name: packing.scheme_of(name, layer) for name, layer in layers.items()}
    plain = packing.plain_tensors(model)
    state, experts_schemes = state_of(model, plain)
    config = json.loads(model.config.to_json_string()) | {"architectures": [architecture_of(model)]}
    conv1d = check_against_config(model, layers, plain, config)
    if not takes_published_names(model, layers, state):
        model._weight_conversions = []  # the rules by which save_pretrained goes on to rename the state
    published = as_published(model, {name: tensor.to("meta") for name, tensor in state.items()})
    misread = None
    try:
        other_readers.check_layers(model, layers, schemes)
        other_readers.check_no_conv1d(conv1d)
    except other_readers.Misread as error:
        misread = error.cause
    section = description(
        model, schemes | experts_schemes, renaming.stored_names(model, published), {}, misread
    )
    untie_own_head(model, model.config)
    return state, section
