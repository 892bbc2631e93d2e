"""Replacing a model's linear layers with quantized ones."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from lowprec import ops
from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, NVFP4_BLOCK, Format
from lowprec.nn.linear import Linear
from lowprec.ops.quantization import check_method
from lowprec.recipes import Recipe, parse_recipe

_log = logging.getLogger("lowprec")
_DEFAULT_SKIP = ("lm_head",)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

ModelT = TypeVar("ModelT", bound=torch.nn.Module)


def _conv1d_class(module: torch.nn.Module) -> Any:
    """GPT-2's linear layer, which stores its weight transposed. Known by name, to import no transformers."""
    classes = type(module).__mro__
    return next(
        (c for c in classes if c.__name__ == "Conv1D" and c.__module__.startswith("transformers.")), None
    )


def _matrix(layer: Any) -> torch.Tensor:
    return layer.weight.t() if _conv1d_class(layer) else layer.weight


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits some run of whole parts of the dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _obstacle(layer: Any, parent: torch.nn.Module, recipe: Recipe) -> str | None:
    if isinstance(layer, Linear):
        return "it is already quantized"
    if isinstance(parent, torch.nn.MultiheadAttention):
        return "MultiheadAttention reads its weight directly"
    if (
        "forward" in vars(layer)
        or type(layer).forward is not (_conv1d_class(layer) or torch.nn.Linear).forward
    ):
        return "it has a forward of its own"
    if any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks, which a new layer would lose"
    if type(layer.weight) is not torch.nn.Parameter or "parametrizations" in layer._modules:
        return "its weight is not a plain parameter"
    if layer.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {layer.weight.dtype}"
    if recipe.weights is Format.NVFP4 and (width := _matrix(layer).shape[1]) % NVFP4_BLOCK:
        return f"its input width, {width}, is not a multiple of {NVFP4_BLOCK}"
    return None


def _survey(
    model: torch.nn.Module, recipe: Recipe, skip: tuple[str, ...]
) -> tuple[list[list[str]], dict[str, str]]:
    """The names of the layers to replace, grouped by the weight that they share, and why others stay."""
    layers: dict[str, Any] = {}
    skipped: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear | Linear) or _conv1d_class(module):
            parent = model.get_submodule(name.rpartition(".")[0])
            asked = any(_matches(name, pattern) for pattern in skip)
            if reason := "skip names it" if asked else _obstacle(module, parent, recipe):
                skipped[name] = reason
            else:
                layers[name] = module

    holders = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[_memory(parameter)].append(name.removesuffix(".weight"))
    groups = defaultdict(list)
    for name, layer in layers.items():
        memory, matrix = _memory(layer.weight), _matrix(layer)
        readings = {other: _matrix(layers[other]) for other in holders[memory] if other in layers}
        alike = {other for other, seen in readings.items() if seen.is_meta or seen.is_set_to(matrix)}
        if others := [other for other in holders[memory] if other not in alike]:
            skipped[name] = f"its weight is tied to {others[0]}, and quantizing would part them"
        else:
            groups[memory].append(name)
    return list(groups.values()), skipped


def _memory(parameter: torch.nn.Parameter) -> object:
    """What tied parameters have in common, also when they are two objects."""
    if type(parameter) is not torch.nn.Parameter or parameter.is_meta or parameter.numel() == 0:
        return id(parameter)
    return parameter.device, parameter.data_ptr()


def _check_weight(name: str, weight: torch.Tensor) -> None:
    if weight.is_meta:
        raise ArgumentError(f"The weight of {name} is on the meta device; load the model's weights first.")
    if not weight.isfinite().all():
        raise ArgumentError(f"The weight of {name} holds NaN or Inf; mend it, or name the layer in skip.")


def _replace(model: torch.nn.Module, names: list[str], recipe: Recipe, method: str) -> None:
    old: dict[str, Any] = {name: model.get_submodule(name) for name in names}
    weight = ops.prepare(ops.quantize(_matrix(old[names[0]]), recipe.weights, method=method))
    new = {
        layer: Linear(weight, layer.bias, recipe.activations).train(layer.training) for layer in old.values()
    }
    for name, layer in old.items():
        new[layer].qweight = new[old[names[0]]].qweight
        model.set_submodule(name, new[layer])


def _report(
    model: torch.nn.Module, recipe: str, count: int, skipped: dict[str, str], skip: tuple[str, ...]
) -> None:
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        _log.warning("quantize_model skipped %s: %s.", ", ".join(names), reason)
    for pattern in skip:
        if pattern not in _DEFAULT_SKIP and not any(_matches(name, pattern) for name in skipped):
            _log.warning("quantize_model: %r in skip matches no linear layer.", pattern)
    level = logging.INFO if count else logging.WARNING
    _log.log(level, "quantize_model changed %d layers of %s to %s.", count, type(model).__name__, recipe)


def quantize_model(
    model: ModelT, recipe: str, skip: Iterable[str] = _DEFAULT_SKIP, method: str = "nearest"
) -> ModelT:
    """Replace the linear layers of `model` with `lowprec.nn.Linear`, in place, and return it.

    `skip` holds names or glob patterns of layers, or of modules that contain them. Each layer that is
    left as it was is logged with the reason. Layers are replaced one by one, so that memory is freed on
    the way; after a failure each is whole, quantized or not, and another call finishes the work.
    """
    formats = parse_recipe(recipe)
    check_method(method)
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.nn.Linear) or _conv1d_class(model):
        raise ArgumentError("A lone layer cannot be replaced in place; use lowprec.nn.Linear.from_linear.")
    patterns = (skip,) if isinstance(skip, str) else tuple(skip) if isinstance(skip, Iterable) else (skip,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(f"skip must hold layer names or patterns, not {skip!r}.")

    groups, skipped = _survey(model, formats, patterns)
    for names in groups:
        _check_weight(names[0], _matrix(model.get_submodule(names[0])))
    console = Console(stderr=True)
    for names in track(groups, f"Quantizing to {recipe}", console=console):
        _replace(model, names, formats, method)
    _report(model, recipe, sum(map(len, groups)), skipped, patterns)
    return model
