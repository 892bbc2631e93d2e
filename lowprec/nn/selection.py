"""Which of a model's layers get which recipe, and why the others get none.

Nothing here reads a weight's values, so a loader can select layers on the meta device.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, Format
from lowprec.formats.recipes import Recipe, parse_recipe
from lowprec.log import log
from lowprec.nn import other_tools
from lowprec.nn.embedding import Embedding
from lowprec.nn.experts import Experts
from lowprec.nn.experts_selection import SelectedExperts, experts_form, routers
from lowprec.nn.linear import Linear
from lowprec.nn.patterns import DEFAULT_SKIP as DEFAULT_SKIP
from lowprec.nn.patterns import Patterns, matches
from lowprec.nn.qat import QATLinear
from lowprec.nn.recognition import Unrecognised, holds_experts
from lowprec.nn.routed_blocks import needs_routing, set_routing

# The attribute in which a layer that was left alone keeps the reason, for `summary`.
SKIP_REASON = "_lowprec_skip_reason"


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


def memory_of(parameter: torch.nn.Parameter) -> object:
    """What tied parameters have in common, also when they are two objects."""
    if type(parameter) is not torch.nn.Parameter or parameter.is_meta or parameter.numel() == 0:
        return id(parameter)
    return parameter.device, parameter.data_ptr()


def obstacle(layer: Any, parent: torch.nn.Module, format: Format) -> str | None:
    if isinstance(parent, torch.nn.MultiheadAttention):
        return "MultiheadAttention reads its weight directly"
    if adapter := other_tools.adapter_that_reads_weight(parent):
        return f"its {adapter} adapter reads its weight directly"
    known = ((conv1d_class(layer) or torch.nn.Linear).forward, QATLinear.forward, torch.nn.Embedding.forward)
    if other_tools.has_own_forward(layer) or type(layer).forward not in known:
        return "it has a forward of its own"
    if other_tools.has_hooks(layer):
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
    if isinstance(model, Experts) or holds_experts(model):
        raise ArgumentError("Lone experts cannot be replaced in place; put them in a torch.nn.ModuleDict.")
    if is_linear(model):
        raise ArgumentError(
            "A lone layer cannot be replaced in place; put it in a torch.nn.Sequential, or use "
            "lowprec.nn.Linear.from_linear."
        )


class LayerSelection:
    """`recipes` has each layer to replace, and `tied` their names again, one list for each weight.

    `experts` has the modules of experts to replace, if the caller takes those. `skipped` gives the reason
    for each other layer, and for each weight outside one.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: str | Mapping[str, str],
        skip: Iterable[str] = DEFAULT_SKIP,
        with_experts: bool = False,
    ) -> None:
        by_pattern = recipe if isinstance(recipe, Mapping) else {"*": recipe}
        if not by_pattern:
            raise ArgumentError("The mapping of recipes is empty; '*' is the pattern for every layer.")
        self._by_pattern = {pattern: parse_recipe(name) for pattern, name in by_pattern.items()}
        self._patterns = Patterns("recipe", by_pattern)
        self._skip = Patterns("skip", skip)
        self.recipes: dict[str, Recipe] = {}
        self.experts: dict[str, SelectedExperts] = {}
        self.skipped: dict[str, str] = {}
        modules = dict(model.named_modules(remove_duplicate=False))
        experts = {
            name: each for name, each in modules.items() if isinstance(each, Experts) or holds_experts(each)
        }
        inside = {part for each in experts.values() for part in each.modules()}
        for name, module in modules.items():
            if not (is_linear(module) or isinstance(module, torch.nn.Embedding) or module in inside):
                for full_name, weight in module.named_parameters(name, recurse=False):
                    if weight.ndim > 1 and weight.is_floating_point():
                        self.skipped[full_name] = "it is not in a linear layer"
        # A pattern may also name what is never quantized, such as a norm.
        targets = [
            name
            for name, module in modules.items()
            if is_linear(module) or isinstance(module, Embedding) or not module._modules
        ]
        targets += [*experts, *self.skipped]
        weights = [
            full_name for name, each in experts.items() for full_name, _ in each.named_parameters(name)
        ]
        self._patterns.check_each_matches(targets)
        self._skip.check_each_matches([*targets, *weights])
        self._select(model, {name: module for name, module in modules.items() if is_linear(module)})
        self.tied = self._group_by_weight(model)
        if with_experts:
            self._select_experts(model, experts, self._skip.used_by(weights) - self._skip.used_by(targets))
        else:
            self.skipped |= dict.fromkeys(experts, "it is not a linear layer")

    def is_in_own_skip(self, name: str) -> bool:
        """Whether a pattern of `skip` fits it, other than the default."""
        return any(pattern not in DEFAULT_SKIP for pattern in self._skip.matching(name))

    def _recipe_of(self, name: str) -> Recipe | None:
        return next((self._by_pattern[pattern] for pattern in self._patterns.matching(name)), None)

    def _select_experts(self, model: Any, experts: dict[str, Any], only_for_weights: set[str]) -> None:
        """A pattern of `skip` that can only mean one of a module's weights keeps the whole module."""
        in_float32 = kept_in_float32(model)
        owners = defaultdict(set)
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                owners[memory_of(parameter)].add(module)
        by_module: dict[torch.nn.Module, set[Recipe | None]] = defaultdict(set)
        for name, module in experts.items():
            weights = dict(module.named_parameters(name))
            if isinstance(module, Experts):
                self.skipped[name] = "it is already quantized"
            elif self._skip.matching(name) or only_for_weights & self._skip.used_by(weights):
                self.skipped[name] = "skip names it"
            elif any(matches(weight, in_float32) for weight in weights):
                self.skipped[name] = "the model keeps it in float32"
            elif (recipe := self._recipe_of(name)) is None:
                self.skipped[name] = "no recipe's pattern matches it"
            elif any(len(owners[memory_of(weight)]) > 1 for weight in weights.values()):
                self.skipped[name] = "its weights are tied, and quantizing would part them"
            else:
                try:
                    self.experts[name] = SelectedExperts(recipe, experts_form(model, name, recipe))
                except Unrecognised as reason:
                    self.skipped[name] = str(reason)
            by_module[module].add(self.experts[name].recipe if name in self.experts else None)
            if len(by_module[module]) > 1:
                raise ArgumentError(f"{name} is in the model more than once; give each the same recipe.")

    def _select(self, model: torch.nn.Module, layers: dict[str, Any]) -> None:
        adapters = other_tools.adapter_modules(model)
        in_float32 = _float32_layers(model, layers)
        routing = routers(model)
        for name, layer in layers.items():
            recipe = self._recipe_of(name)
            if isinstance(layer, Linear):
                self.skipped[name] = "it is already quantized"
            elif self._skip.matching(name):
                self.skipped[name] = "skip names it"
            elif layer in adapters:
                self.skipped[name] = "it belongs to a PEFT adapter"
            elif layer in routing:
                self.skipped[name] = "it is a router"
            elif name in in_float32:
                self.skipped[name] = "the model keeps it in float32"
            elif recipe is None:
                self.skipped[name] = "no recipe's pattern matches it"
            elif reason := obstacle(layer, model.get_submodule(name.rpartition(".")[0]), recipe.weights):
                self.skipped[name] = reason
            else:
                self.recipes[name] = recipe

    def _group_by_weight(self, model: Any) -> list[list[str]]:
        layers = {name: model.get_submodule(name) for name in self.recipes}
        holders = defaultdict(list)
        groups = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[memory_of(parameter)].append(name.removesuffix(".weight"))
        for name, layer in layers.items():
            memory = memory_of(layer.weight)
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
            if name in self.skipped and not isinstance(module, Linear | Experts):
                setattr(module, SKIP_REASON, self.skipped[name])
            elif name in self.recipes and (module is head or matches(name, DEFAULT_SKIP)):
                log.warning("%s replaced the output head, %s; to keep it, add it to skip.", function, name)
        count = len(self.recipes) + len(self.experts)
        log.log(logging.INFO if count else logging.WARNING, "%s replaced %d layers.", function, count)


def swap_layers(model: torch.nn.Module, new: Mapping[str, torch.nn.Module]) -> None:
    for name, layer in new.items():
        old = model.get_submodule(name)
        if old is not layer:
            other_tools.copy_device_hook(old, layer)
            model.set_submodule(name, layer.train(old.training))
            if needs_routing(old) != needs_routing(layer):
                set_routing(model.get_submodule(name.rpartition(".")[0]), needs_routing(layer))
