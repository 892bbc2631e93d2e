"""Refusing what PEFT cannot do with a quantized layer. What it can do needs no code of ours.

PEFT takes `layer.weight.data` for the weight's values, and its list of quantizers is closed. So a hook of
torch's sees each quantized layer that PEFT wraps. `import lowprec` installs it; nothing here imports PEFT.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from lowprec.errors import UnsupportedError
from lowprec.nn import other_tools
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.linear import Linear

_LORA_VARIANTS_THAT_READ = {"use_dora": "DoRA", "kasa_config": "KaSA"}
_LORA_INITS_THAT_DO_NOT_READ = (True, False, "gaussian", "eva", "orthogonal", "nora")


def _is_quantized(layer: Any) -> bool:
    return isinstance(layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer, Linear)


def _needs_float_weight(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} needs a layer's float weight, and this layer is quantized. Use plain LoRA, or leave the "
        "adapter's layers unquantized by naming them in skip."
    )


def _refusing_merge(merge: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(merge)
    def checked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_quantized(wrapper):
            raise UnsupportedError(
                "An adapter cannot be merged into a quantized layer: rounding would lose most of a small "
                "update. Keep it unmerged, or call lowprec.dequantize_model(model) and then merge."
            )
        return merge(wrapper, *args, **kwargs)

    return checked


def _checking_lora_options(update_layer: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(update_layer)

    @functools.wraps(update_layer)
    def checked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_quantized(wrapper):
            arguments = signature.bind(wrapper, *args, **kwargs).arguments
            options = vars(arguments["config"]) if "config" in arguments else arguments
            for option, variant in _LORA_VARIANTS_THAT_READ.items():
                if options.get(option):
                    raise _needs_float_weight(variant)
            init = options.get("init_lora_weights", True)
            if (init.lower() if isinstance(init, str) else init) not in _LORA_INITS_THAT_DO_NOT_READ:
                raise _needs_float_weight(f"init_lora_weights={init!r}")
        return update_layer(wrapper, *args, **kwargs)

    return checked


@functools.cache
def _guard(wrapper_class: Any, method: str) -> None:
    """The class behaves as before around any other layer."""
    wrapper_class.merge = _refusing_merge(wrapper_class.merge)
    if method == "lora":
        wrapper_class.update_layer = _checking_lora_options(wrapper_class.update_layer)


def _on_new_child(parent: Any, name: str, child: torch.nn.Module | None) -> None:
    if name == "base_layer" and _is_quantized(child) and (method := other_tools.peft_method(parent)):
        if method not in other_tools.PEFT_METHODS:
            raise _needs_float_weight(f"PEFT's method {method}")
        _guard(parent.__class__, method)
    is_trained_whole = name == "original_module" and hasattr(type(parent), "adapter_layer_names")
    if (
        is_trained_whole
        and child is not None
        and any(isinstance(each, QuantizedLayer) for each in child.modules())
    ):
        raise UnsupportedError(
            "PEFT would train a whole quantized layer, as it does with modules_to_save and with a "
            "classifier's head. Leave that layer unquantized by naming it in skip."
        )


torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)
