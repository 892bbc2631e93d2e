"""What PEFT, accelerate and other quantizers have done to a model, seen without importing them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import FP8_MAX
from lowprec.nn.layer import QuantizedLayer

# What compressed-tensors, ModelOpt, transformers' FP8 layers and the GPTQ and AWQ packages put on a layer.
_QUANTIZER_ATTRIBUTES = ("quantization_scheme", "weight_quantizer", "weight_scale_inv", "qweight")
_QUANTIZER_PACKAGES = ("bitsandbytes", "torchao", "optimum", "hqq")
# Those that only call the base layer. Others read its weight, and some would take the codes for values.
PEFT_METHODS = (
    "lora", "adalora", "ia3", "loha", "lokr", "oft", "boft", "road", "vera", "pvera", "vblora", "randlora",
    "gralora", "unilora", "fourierft", "waveft", "c3a", "beft", "lily",
)  # fmt: skip
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Those who keep a host's model in step with its layers. They stand above the code that replaces layers.
LAYER_LISTENERS: list[Callable[[torch.nn.Module], None]] = []


def announce_new_layers(model: torch.nn.Module) -> None:
    for listener in LAYER_LISTENERS:
        listener(model)


def adapter_modules(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules that PEFT has added or trains: all that its wrappers hold but the base layer."""
    adapters: set[torch.nn.Module] = set()
    for module in model.modules():
        for name, child in module.named_children():
            is_wrapped = hasattr(type(module), "adapter_layer_names") and name != "base_layer"
            if is_wrapped or (name == "prompt_encoder" and hasattr(module, "peft_config")):
                adapters.update(child.modules())
    return adapters


def peft_method(module: torch.nn.Module) -> str | None:
    """Such as "lora", if the module is one of PEFT's wrappers of a layer."""
    homes = (kind.__module__.split(".") for kind in type(module).__mro__)
    return next((home[2] for home in homes if home[:2] == ["peft", "tuners"] and home[3:] == ["layer"]), None)


def adapter_that_reads_weight(module: torch.nn.Module) -> str | None:
    if not hasattr(module, "base_layer"):
        return None
    if getattr(module, "lora_magnitude_vector", None):
        return "DoRA"
    method = peft_method(module)
    return None if method in PEFT_METHODS else method


def offloads(module: torch.nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    registry = getattr(module, "_diffusers_hook", None)
    by_accelerate = any(getattr(each, "offload", False) is True for each in getattr(hook, "hooks", [hook]))
    return by_accelerate or (registry is not None and registry.get_hook("group_offloading") is not None)


def check_not_offloaded(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if offloads(module):
            raise UnsupportedError(
                f"A device_map or an offloading hook holds the weights of {name or 'the model'}, so its "
                "layers cannot be replaced. Load the model without offloading, on the CPU if need be, and "
                "offload it afterwards."
            )


def has_hooks(layer: torch.nn.Module) -> bool:
    return any(getattr(layer, hooks) for hooks in _HOOKS)


def has_own_forward(layer: torch.nn.Module) -> bool:
    """Whether `forward` is patched on the instance, other than by the device hook that a new layer gets."""
    if hasattr(layer, "_hf_hook"):
        return getattr(layer._old_forward, "__func__", None) is not type(layer).forward
    return "forward" in vars(layer) and getattr(layer.forward, "__func__", None) is not type(layer).forward


def copy_device_hook(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Under a device_map, accelerate's hook brings a layer's input to its device."""
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


def _declared_method(module: torch.nn.Module) -> str | None:
    declared = getattr(getattr(module, "config", None), "quantization_config", None)
    if not declared:
        return None
    method = (declared if isinstance(declared, dict) else vars(declared)).get("quant_method", "a method")
    return getattr(method, "value", method)


def _holds_fp8_codes(weight: torch.Tensor) -> bool:
    """Scaling puts a weight's largest code at the top of the FP8 range, far above any trained weight."""
    if type(weight) is not torch.nn.Parameter or weight.is_meta or weight.numel() == 0:
        return False
    amax = float(torch.linalg.vector_norm(weight.detach(), torch.inf))
    return any(
        amax == top and weight.to(dtype).to(weight.dtype).equal(weight) for dtype, top in FP8_MAX.items()
    )


def _signs_of_quantization(model: Any) -> Iterator[str]:
    is_from_checkpoint = bool(getattr(model, "name_or_path", None))
    for name, module in model.named_modules():
        if (method := _declared_method(module)) not in (None, "lowprec"):
            yield f"its config's quantization_config names {method}"
        if isinstance(module, QuantizedLayer):
            continue
        for attribute in _QUANTIZER_ATTRIBUTES:
            if getattr(module, attribute, None) is not None and not hasattr(module, "base_layer"):
                yield f"{name} has a {attribute}"
        if not isinstance(module, torch.nn.Linear):
            continue
        weight = module._parameters.get("weight")
        if (package := type(weight).__module__.partition(".")[0]) in _QUANTIZER_PACKAGES:
            yield f"the weight of {name} belongs to {package}"
        elif weight is not None and weight.element_size() == 1:
            yield f"the weight of {name} is {weight.dtype}"
        elif weight is not None and is_from_checkpoint and _holds_fp8_codes(weight):
            # transformers drops the scales of a checkpoint that only hf_quant_config.json describes.
            yield f"the weight of {name} holds FP8 codes without their scales"


def check_not_quantized_elsewhere(model: torch.nn.Module) -> None:
    if sign := next(_signs_of_quantization(model), None):
        raise ArgumentError(
            f"The model is already quantized by another tool: {sign}. Start from the original model, or "
            "open the checkpoint with lowprec.load."
        )
