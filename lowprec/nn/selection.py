"""Which of a model's layers get which recipe, and why the others get none.

Nothing here reads a weight's values, so a loader can select layers on the meta device.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, Format
from lowprec.formats.recipes import Recipe, parse_recipe
from lowprec.log import log
from lowprec.nn import other_tools
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear

DEFAULT_SKIP = ("lm_head",)
# The attribute in which a layer that was left alone keeps the reason, for `summary`.
SKIP_REASON = "_lowprec_skip_reason"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def conv1d_class(module: torch.nn.Module) -> Any:
    """GPT-2's linear layer, which stores its weight transposed. Known by name, to import no transformers."""
    classes = type(module).__mro__
    return next(
        (c for c in classes if c.__name__ == "Conv1D" and c.__module__.startswith("transformers.")), None
    )


def is_linear(module: torch.nn.Module) -> bool:
    """Whether it is a linear layer of any kind, quantized or not."""
    return isinstance(module, torch.nn.Linear) or conv1d_class(module) is not None


def matrix(layer: Any) -> torch.Tensor:
    """The weight as [out, in]."""
    return layer.weight.t() if conv1d_class(layer) else layer.weight


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name or glob fits some run of whole parts of the dotted name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


class _Patterns:
    """A user's names, globs and `re:` patterns. Names are looked up, since there may be one a layer."""

    def __init__(self, argument: str, patterns: Any) -> None:
        is_single = isinstance(patterns, str) or not isinstance(patterns, Iterable)
        self._argument = argument
        self._order: dict[str, int] = {}
        self._globs: list[str] = []
        self._regexes: dict[str, re.Pattern[str]] = {}
        for index, pattern in enumerate([patterns] if is_single else patterns):
            if not isinstance(pattern, str):
                raise ArgumentError(f"{argument} must hold layer names or patterns, not {pattern!r:.60}.")
            self._order.setdefault(pattern, index)
            if pattern.startswith("re:"):
                try:
                    self._regexes[pattern] = re.compile(pattern.removeprefix("re:"))
                except re.error as error:
                    raise ArgumentError(f"{pattern!r} in {argument} is not valid: {error}.") from None
            elif set(pattern) & set("*?["):
                self._globs.append(pattern)

    def matching(self, name: str) -> list[str]:
        """The patterns that fit, in the order given."""
        parts = name.split(".")
        runs = {".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2)}
        found = [run for run in runs if run in self._order]
        found += [glob for glob in self._globs if matches(name, [glob])]
        unwrapped = name.removesuffix(".base_layer")
        found += [pattern for pattern, regex in self._regexes.items() if regex.match(unwrapped)]
        return sorted(found, key=self._order.__getitem__)

    def check_each_matches(self, names: Iterable[str]) -> None:
        used = {pattern for name in names for pattern in self.matching(name)}
        for pattern in self._order:
            if pattern not in used and pattern not in DEFAULT_SKIP:
                raise ArgumentError(
                    f"{pattern!r} in {self._argument} matches no layer. A name or glob must fit whole parts "
                    "of a name in model.named_modules(), and a re: pattern a layer's name from its start."
                )


def _memory(parameter: torch.nn.Parameter) -> object:
    """What tied parameters have in common, also when they are two objects."""
    if type(parameter) is not torch.nn.Parameter or parameter.is_meta or parameter.numel() == 0:
        return id(parameter)
    return parameter.device, parameter.data_ptr()


def has_hooks(layer: torch.nn.Module) -> bool:
    return any(getattr(layer, hooks) for hooks in _HOOKS)


def _obstacle(layer: Any, parent: torch.nn.Module, format: Format) -> str | None:
    if isinstance(parent, torch.nn.MultiheadAttention):
        return "MultiheadAttention reads its weight directly"
    if adapter := other_tools.adapter_that_reads_weight(parent):
        return f"its {adapter} adapter reads its weight directly"
    known = ((conv1d_class(layer) or torch.nn.Linear).forward, QATLinear.forward)
    if other_tools.has_own_forward(layer) or type(layer).forward not in known:
        return "it has a forward of its own"
    if has_hooks(layer):
        return "it has hooks, which a new layer would lose"
    if type(layer.weight) is not torch.nn.Parameter or "parametrizations" in layer._modules:
        return "its weight is not a plain parameter"
    if layer.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {layer.weight.dtype}"
    width = matrix(layer).shape[1]
    if format.spec.needs_whole_blocks and width % (block := format.spec.block_columns or 1):
        return f"its input width, {width}, is not a multiple of {block}"
    return None


def kept_in_float32(model: Any) -> list[str]:
    """Patterns of what a transformers model must hold in float32: always, or only when it is float16."""
    patterns: list[str] = []
    for module in model.modules():
        patterns += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
        if getattr(module, "_keep_in_fp32_modules", None) and module.dtype == torch.float16:
            patterns += module._keep_in_fp32_modules
    return patterns


def _float32_layers(model: Any, layers: Mapping[str, Any]) -> set[str]:
    """Those that the model lists, and those that its loader has widened, by a looser match of its lists."""
    required = set(kept_in_float32(model))
    listed = required.union(*(getattr(each, "_keep_in_fp32_modules", None) or () for each in model.modules()))
    is_16_bit = any(each.dtype in (torch.float16, torch.bfloat16) for each in model.parameters())

    def was_widened(name: str) -> bool:
        is_listed = any(re.search(pattern.replace("*", ".*"), f"{name}.weight") for pattern in listed)
        return is_16_bit and is_listed and layers[name].weight.dtype == torch.float32

    return {name for name in layers if matches(f"{name}.weight", required) or was_widened(name)}


def check_model(model: torch.nn.Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if is_linear(model):
        raise ArgumentError(
            "A lone layer cannot be replaced in place; put it in a torch.nn.Sequential, or use "
            "lowprec.nn.Linear.from_linear."
        )


class LayerSelection:
    """`recipes` has each layer to replace, and `tied` their names again, one list for each weight.

    `skipped` gives the reason for each other linear layer, and for each weight outside one.
    """

    def __init__(
        self, model: torch.nn.Module, recipe: str | Mapping[str, str], skip: Iterable[str] = DEFAULT_SKIP
    ) -> None:
        by_pattern = recipe if isinstance(recipe, Mapping) else {"*": recipe}
        if not by_pattern:
            raise ArgumentError("The mapping of recipes is empty; '*' is the pattern for every layer.")
        self._by_pattern = {pattern: parse_recipe(name) for pattern, name in by_pattern.items()}
        self._patterns = _Patterns("recipe", by_pattern)
        self._skip = _Patterns("skip", skip)
        self.recipes: dict[str, Recipe] = {}
        self.skipped: dict[str, str] = {}
        modules = dict(model.named_modules(remove_duplicate=False))
        # A pattern may also name what is never quantized, such as a norm or fused experts.
        targets = [name for name, module in modules.items() if is_linear(module) or not module._modules]
        for name, module in modules.items():
            if not is_linear(module) and not isinstance(module, torch.nn.Embedding):
                for full_name, weight in module.named_parameters(name, recurse=False):
                    if weight.ndim > 1 and weight.is_floating_point():
                        self.skipped[full_name] = "it is not in a linear layer"
        for patterns in (self._skip, self._patterns):
            patterns.check_each_matches([*targets, *self.skipped])
        self._select(model, {name: module for name, module in modules.items() if is_linear(module)})
        self.tied = self._group_by_weight(model)

    def _select(self, model: torch.nn.Module, layers: dict[str, Any]) -> None:
        adapters = other_tools.adapter_modules(model)
        in_float32 = _float32_layers(model, layers)
        for name, layer in layers.items():
            recipe = next((self._by_pattern[pattern] for pattern in self._patterns.matching(name)), None)
            if isinstance(layer, Linear):
                self.skipped[name] = "it is already quantized"
            elif self._skip.matching(name):
                self.skipped[name] = "skip names it"
            elif layer in adapters:
                self.skipped[name] = "it belongs to a PEFT adapter"
            elif name in in_float32:
                self.skipped[name] = "the model keeps it in float32"
            elif recipe is None:
                self.skipped[name] = "no recipe's pattern matches it"
            elif reason := _obstacle(layer, model.get_submodule(name.rpartition(".")[0]), recipe.weights):
                self.skipped[name] = reason
            else:
                self.recipes[name] = recipe

    def _group_by_weight(self, model: Any) -> list[list[str]]:
        layers = {name: model.get_submodule(name) for name in self.recipes}
        holders = defaultdict(list)
        groups = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[_memory(parameter)].append(name.removesuffix(".weight"))
        for name, layer in layers.items():
            memory = _memory(layer.weight)
            readings = {other: matrix(layers[other]) for other in holders[memory] if other in layers}
            alike = {
                other for other, read in readings.items() if read.is_meta or read.is_set_to(matrix(layer))
            }
            if others := [other for other in holders[memory] if other not in alike]:
                self.skipped[name] = f"its weight is tied to {others[0]}, and quantizing would part them"
                del self.recipes[name]
            else:
                groups[memory].append(name)
        for first, *others in groups.values():
            for other in others:
                if self.recipes[other] != self.recipes[first]:
                    raise ArgumentError(f"{first} and {other} share a weight; give them the same recipe.")
        return list(groups.values())

    def report(self, model: Any, function: str) -> None:
        """Log what was left alone, and leave each reason on its layer."""
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            log.warning("%s skipped %s: %s.", function, ", ".join(names), reason)
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        for name, module in model.named_modules(remove_duplicate=False):
            if name in self.skipped and not isinstance(module, Linear):
                setattr(module, SKIP_REASON, self.skipped[name])
            elif name in self.recipes and (module is head or matches(name, DEFAULT_SKIP)):
                log.warning("%s replaced the output head, %s; to keep it, add it to skip.", function, name)
        count = len(self.recipes)
        log.log(logging.INFO if count else logging.WARNING, "%s replaced %d layers.", function, count)


def swap_layers(model: torch.nn.Module, new: Mapping[str, torch.nn.Module]) -> None:
    for name, layer in new.items():
        old = model.get_submodule(name)
        if old is not layer:
            other_tools.copy_device_hook(old, layer)
            model.set_submodule(name, layer.train(old.training))
