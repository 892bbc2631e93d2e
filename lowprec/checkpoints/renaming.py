"""transformers renames, joins and splits some tensors as it loads them. These follow its rules."""

import re
from collections.abc import Iterable
from typing import Any

from lowprec.checkpoints.experts import SPELLINGS
from lowprec.checkpoints.files import require
from lowprec.nn.experts_form import DOWN, GATE_UP

_PROJECTIONS = "|".join({GATE_UP, *(name for spelling in SPELLINGS for name in spelling)})
_IN_AN_EXPERT = re.compile(rf"\.\d+\.({_PROJECTIONS})\.[^.]+$")


def experts_module(name: str) -> str:
    """For a tensor of one expert, or a fused one, the module of experts that it belongs to."""
    return _IN_AN_EXPERT.sub(".", name).rpartition(".")[0]


def _rules(model: Any, kind: str) -> list[Any]:
    rules = require("transformers.conversion_mapping").get_model_conversion_mapping(model)
    rule_class = getattr(require("transformers.core_model_loading"), kind)
    return [rule for rule in rules if isinstance(rule, rule_class)]


def _apply(rules: list[Any], name: str) -> str:
    for rule in rules:
        name = rule.rename_source_key(name)[0]
    return name


def _renamed(model: Any, names: Iterable[str], rules: list[Any]) -> dict[str, str]:
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    base = model.base_model_prefix
    found = {}
    for stored in names:
        name = _apply(rules, stored)
        options = (name, f"{base}.{name}", name.removeprefix(f"{base}."), stored)
        fitting = (option for option in options if option.rpartition(".")[0] in modules)
        in_experts = (option for option in options if experts_module(option) in modules)
        found[stored] = next(fitting, None) or next(in_experts, name)
    return found


def model_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each stored tensor, the name of the model's tensor that it becomes, or becomes a part of."""
    return _renamed(model, names, _rules(model, "WeightRenaming") + _rules(model, "WeightConverter"))


def stored_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each tensor and module of the checkpoint, its name in the model and its name there."""
    found = {}
    for stored, name in _renamed(model, names, _rules(model, "WeightRenaming")).items():
        found[name] = stored
        if _IN_AN_EXPERT.search(name):
            found.setdefault(experts_module(name), experts_module(stored))
        for _ in range(2):  # its layer, and the module that holds the layer
            name = name.rpartition(".")[0]
            stored = stored.rpartition(".")[0]
            found.setdefault(name, stored)
    return found


def expert_spellings(model: Any, modules: Iterable[str]) -> dict[str, tuple[str, str, str]]:
    """The projections' names, for each of these modules that transformers stacks from separate experts."""
    kinds = require("transformers.core_model_loading")
    stacking = (kinds.MergeModulelist, kinds.Concatenate)
    converters = [
        rule
        for rule in _rules(model, "WeightConverter")
        if all(type(each) in stacking for each in rule.operations)
    ]
    return {
        name: spelling
        for name in modules
        for spelling in SPELLINGS
        if _apply(converters, f"{name}.0.{spelling[-1]}.weight") == f"{name}.{DOWN}"
    }


def rearranged_on_save(model: Any, names: Iterable[str]) -> list[str]:
    """Those of the model's tensors that transformers joins, splits or permutes as it saves them."""
    converters = [rule.reverse_transform() for rule in _rules(model, "WeightConverter")]
    return [name for name in names if any(rule.rename_source_key(name)[1] for rule in converters)]


def rearranged(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The stored tensors that transformers joins, splits or permutes, and what they become."""
    renamings = _rules(model, "WeightRenaming")
    converters = _rules(model, "WeightConverter")
    if not converters:
        return {}
    return {
        stored: target
        for stored, target in _renamed(model, names, renamings + converters).items()
        if any(rule.rename_source_key(_apply(renamings, stored))[1] for rule in converters)
    }
