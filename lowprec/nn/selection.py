"""Which of a model's layers can be replaced, and why the others cannot."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, NVFP4_BLOCK, Format
from lowprec.log import log
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear

DEFAULT_SKIP = ("lm_head",)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def conv1d_class(module: torch.nn.Module) -> Any:
    """GPT-2's linear layer, which stores its weight transposed. Known by name, to import no transformers."""
    classes = type(module).__mro__
    return next(
        (c for c in classes if c.__name__ == "Conv1D" and c.__module__.startswith("transformers.")), None
    )


def matrix(layer: Any) -> torch.Tensor:
    """The weight as [out, in]."""
    return layer.weight.t() if conv1d_class(layer) else layer.weight


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern fits some run of whole parts of the dotted name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _memory(parameter: torch.nn.Parameter) -> object:
    """What tied parameters have in common, also when they are two objects."""
    if type(parameter) is not torch.nn.Parameter or parameter.is_meta or parameter.numel() == 0:
        return id(parameter)
    return parameter.device, parameter.data_ptr()


def _obstacle(layer: Any, parent: torch.nn.Module, format: Format) -> str | None:
    if isinstance(layer, Linear):
        return "it is already quantized"
    if isinstance(parent, torch.nn.MultiheadAttention):
        return "MultiheadAttention reads its weight directly"
    known = ((conv1d_class(layer) or torch.nn.Linear).forward, QATLinear.forward)
    if "forward" in vars(layer) or type(layer).forward not in known:
        return "it has a forward of its own"
    if any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks, which a new layer would lose"
    if type(layer.weight) is not torch.nn.Parameter or "parametrizations" in layer._modules:
        return "its weight is not a plain parameter"
    if layer.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {layer.weight.dtype}"
    if format is Format.NVFP4 and (width := matrix(layer).shape[1]) % NVFP4_BLOCK:
        return f"its input width, {width}, is not a multiple of {NVFP4_BLOCK}"
    return None


def kept_in_float32(model: torch.nn.Module) -> list[str]:
    """Layers that overflow in a float16 transformers model. It widens their input only for a plain weight."""
    return [
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keep_in_fp32_modules", None) or ()
        if getattr(module, "dtype", None) == torch.float16
    ]


class Survey:
    """`groups` names the layers to replace, one list for each weight. `skipped` gives the others' reasons."""

    def __init__(self, model: torch.nn.Module, format: Format, skip: Iterable[str]) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(model, torch.nn.Linear) or conv1d_class(model):
            raise ArgumentError(
                "A lone layer cannot be replaced in place; use lowprec.nn.Linear.from_linear."
            )
        self.patterns = (skip,) if isinstance(skip, str) or not isinstance(skip, Iterable) else tuple(skip)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise ArgumentError(f"skip must hold layer names or patterns, not {skip!r}.")
        self.skipped: dict[str, str] = {}
        self.groups = self._by_weight(model, self._candidates(model, format))

    def _candidates(self, model: torch.nn.Module, format: Format) -> dict[str, Any]:
        layers, in_float32 = {}, kept_in_float32(model)
        for name, module in model.named_modules(remove_duplicate=False):
            if not (isinstance(module, torch.nn.Linear | Linear) or conv1d_class(module)):
                # Fused experts, for one, can be most of a model.
                others = (
                    () if isinstance(module, torch.nn.Embedding) else module.named_parameters(name, False)
                )
                self.skipped |= {
                    full: "it is not in a linear layer" for full, weight in others if weight.ndim > 1
                }
            elif matches(name, self.patterns):
                self.skipped[name] = "skip names it"
            elif matches(name, in_float32):
                self.skipped[name] = "the model keeps it in float32"
            elif reason := _obstacle(module, model.get_submodule(name.rpartition(".")[0]), format):
                self.skipped[name] = reason
            else:
                layers[name] = module
        return layers

    def _by_weight(self, model: torch.nn.Module, layers: dict[str, Any]) -> list[list[str]]:
        holders, groups = defaultdict(list), defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[_memory(parameter)].append(name.removesuffix(".weight"))
        for name, layer in layers.items():
            memory, ours = _memory(layer.weight), matrix(layer)
            readings = {other: matrix(layers[other]) for other in holders[memory] if other in layers}
            alike = {other for other, theirs in readings.items() if theirs.is_meta or theirs.is_set_to(ours)}
            if others := [other for other in holders[memory] if other not in alike]:
                self.skipped[name] = f"its weight is tied to {others[0]}, and quantizing would part them"
            else:
                groups[memory].append(name)
        return list(groups.values())

    def report(self, function: str) -> None:
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            log.warning("%s skipped %s: %s.", function, ", ".join(names), reason)
        for pattern in self.patterns:
            if pattern not in DEFAULT_SKIP and not any(matches(name, [pattern]) for name in self.skipped):
                log.warning("%s: %r in skip matches no linear layer.", function, pattern)
        count = sum(map(len, self.groups))
        log.log(logging.INFO if count else logging.WARNING, "%s replaced %d layers.", function, count)


def swap_layers(model: torch.nn.Module, names: list[str], new: dict[Any, Any]) -> None:
    for name in names:
        old = model.get_submodule(name)
        model.set_submodule(name, new.get(old, old).train(old.training))
