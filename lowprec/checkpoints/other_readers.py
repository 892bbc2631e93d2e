"""Describing a model so that transformers and vLLM read it rightly or raise, and refusing where none does.

Neither reader checks that a quantized checkpoint fills every parameter, so most mistakes would be silent.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lowprec.checkpoints import experts_packing, renaming
from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.dialects.compressed_tensors import (
    NOT_FOR_TRANSFORMERS,
    CompressedTensors,
    describe,
    describe_group,
)
from lowprec.checkpoints.files import require
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.nn.joined import joined_groups
from lowprec.nn.kv_scales import attention_layers
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.recognition import holds_experts

STATE_DICT = "For lowprec alone, store model.state_dict(), and read it with load_into."
# vLLM asks for the scheme of expert 0's layers, under names of its own.
_EXPERTS = r"re:.*experts\.\d+\."
_NO_EXPERTS = "re:no_experts_are_quantized$"
# transformers expands experts as it stacks them, and drops NVFP4's global scale.
_EXPANDED_RIGHTLY = (Format.FP8_TENSOR, Format.FP8_TOKEN)
_CROSS_ATTENTION = re.compile(r"cross|encoder_attn|EncDec")


class Misread(ArgumentError):
    """Another reader would load the checkpoint and compute something else."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Cannot save {cause} For lowprec alone, use model.save_pretrained, or store model.state_dict()."
        )
        self.cause = cause


def _and_more(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def check_no_conv1d(names: list[str]) -> None:
    """`names` are quantized layers that transformers builds as Conv1D."""
    if names:
        raise Misread(
            f"{_and_more(names)}: compressed-tensors has no quantized Conv1D, and transformers "
            f"would load random weights in its place. Name such layers in skip."
        )


def _differ(scales: Iterable[torch.Tensor | None]) -> bool:
    return len({float(scale) for scale in scales if scale is not None}) > 1


def _check_joined(model: Any, layers: Mapping[str, QuantizedLayer], schemes: Mapping[str, Scheme]) -> None:
    for group in joined_groups(layers):
        has_one_input = model.can_generate() and not _CROSS_ATTENTION.search(group[0])
        # vLLM takes the first layer's scheme, and notices only if the others' tensors have other names.
        namings = {schemes[name].weights.spec.values_per_byte for name in group}
        if len({schemes[name] for name in group}) > len(namings):
            fault = "recipes"
        elif _differ(layers[name].weight.global_scale for name in group):
            fault = "global scales"
        elif has_one_input and _differ(layers[name].input_global_scale for name in group):
            fault = "input scales"
        else:
            continue
        raise Misread(
            f"{', '.join(group)}: vLLM joins them into one layer, and would misread their "
            f"different {fault}. Quantize them from the original, in one call of quantize_model."
        )


def _check_none_is_swapped(model: Any) -> None:
    """For a compressed-tensors checkpoint, transformers builds Llama 4's experts as another class."""
    swaps = require("transformers.quantizers.base").MODULES_TO_PATCH_FOR_QUANTIZATION
    for name, module in model.named_modules():
        if CompressedTensors.title in swaps.get(type(module).__name__, {}).get("quantization_methods", ()):
            raise Misread(
                f"{name}: transformers would load random weights in place of a {type(module).__name__}."
            )


def check_layers(model: Any, layers: Mapping[str, QuantizedLayer], schemes: Mapping[str, Scheme]) -> None:
    unscaled = [
        name
        for name, scheme in schemes.items()
        if scheme.activations and scheme.activations.spec.has_global_scale and not scheme.static
    ]
    for name, experts in experts_packing.quantized_experts(model).items():
        if (
            experts.activations
            and experts.activations.spec.has_global_scale
            and experts.down.static_scale is None
        ):
            unscaled.append(name)
        if experts_packing.has_gate_and_up_apart(experts):
            raise Misread(
                f"{name}: vLLM would give an expert's up the global scale of its gate, and they differ."
            )
    if unscaled:
        raise Misread(
            f"{_and_more(unscaled)}: other readers misread NVFP4 activations that have no static "
            "scale. Quantize with calibration that reaches each layer, name the rest in skip, or use "
            f"nvfp4_w4a16."
        )
    _check_joined(model, layers, schemes)
    _check_none_is_swapped(model)


def biased_experts(model: Any) -> str | None:
    """The cause, if vLLM would drop the biases of these experts in the compressed-tensors format."""
    names = [name for name, each in experts_packing.quantized_experts(model).items() if each.form.has_bias]
    if not names:
        return None
    return (
        f"{_and_more(names)}: vLLM would drop their biases. For gpt-oss, it and transformers read the recipe "
        "{'experts': 'mxfp4_w4a16'}."
    )


def _transformers_reads_experts(model: Any, schemes: Mapping[str, Scheme]) -> bool:
    """It has one scheme for all of a model's experts, and gives random weights to those it does not stack."""
    experts = experts_packing.quantized_experts(model)
    if not experts:
        return True
    found = {schemes[name] for name in experts}
    are_alike = len(found) == 1 and not any(map(holds_experts, model.modules()))
    are_stacked = len(renaming.expert_spellings(model, experts)) == len(experts)
    return are_alike and are_stacked and found.pop().weights in _EXPANDED_RIGHTLY


def _holds_a_matrix(module: torch.nn.Module) -> bool:
    """A linear layer, or what vLLM may build as one: a router, experts, or a convolution over patches."""
    if isinstance(module, QuantizedLayer | torch.nn.Embedding):
        return False
    return any(each.ndim > 1 and each.is_floating_point() for each in module.parameters(recurse=False))


def _cache_strategy(model: Any) -> str | None:
    """None where compressed-tensors would fail or lack a scale. Other readers then keep a 16-bit cache."""
    caches: list[Any] = [getattr(module, "kv_scales", None) for module in attention_layers(model).values()]
    if not (caches and all(caches) and hasattr(model.config.get_text_config(), "num_key_value_heads")):
        return None
    return "attn_head" if any(len(scales.k_scale) > 1 for scales in caches) else "tensor"


def _each_expert(module: str) -> str:
    return rf"re:{re.escape(module)}\.\d+\."


def quantization_config(
    model: Any, schemes: Mapping[str, Scheme], stored: Mapping[str, str], carried: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    def spellings(name: str) -> list[str]:
        """transformers matches a layer by its name in the model, and vLLM by that in the file."""
        return list(dict.fromkeys((name, stored.get(name, name))))

    targets: dict[Scheme, list[str]] = defaultdict(list)
    fused = experts_packing.quantized_experts(model)
    for name, scheme in schemes.items():
        targets[scheme] += [_each_expert(each) if name in fused else each for each in spellings(name)]
    modules = model.named_modules(remove_duplicate=False)
    plain = [each for name, module in modules if name and _holds_a_matrix(module) for each in spellings(name)]
    plain += [name.rpartition(".")[0] for name, tensor in carried.items() if tensor.ndim > 1 and "." in name]

    has_quantized_experts = any(re.match(_EXPERTS[3:], name) for names in targets.values() for name in names)
    experts = [name for name in plain if name.endswith("experts")]
    if has_quantized_experts or fused:
        plain += [_each_expert(name) for name in experts]
    elif experts or any(re.match(_EXPERTS[3:], name) for name in plain):
        plain = [name for name in plain if not re.match(_EXPERTS[3:], name)] + [_EXPERTS]

    if len(targets) == 1:
        targets[next(iter(targets))] = ["Linear"]
    config = describe(targets, list(dict.fromkeys(plain)), _cache_strategy(model))
    if not _transformers_reads_experts(model, schemes):
        config["quantization_status"] = NOT_FOR_TRANSFORMERS
    if experts and not fused and any(scheme.weights.spec.values_per_byte > 1 for scheme in targets):
        # transformers passes 16-bit experts through only if the group that mentions experts is an FP8 one.
        # This group fits no layer.
        config["config_groups"]["plain_experts"] = describe_group(Scheme(Format.FP8_TOKEN), [_NO_EXPERTS])
    return config
