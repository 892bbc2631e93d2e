"""transformers renames, joins and splits some tensors as it loads them. These follow its rules."""

from collections.abc import Iterable
from typing import Any

from lowprec.checkpoints.files import require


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
        found[stored] = next((option for option in options if option.rpartition(".")[0] in modules), name)
    return found


def model_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each stored tensor, the name of the model's tensor that it becomes, or becomes a part of."""
    return _renamed(model, names, _rules(model, "WeightRenaming") + _rules(model, "WeightConverter"))


def stored_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each tensor and module of the checkpoint, its name in the model and its name there."""
    found = {}
    for stored, name in _renamed(model, names, _rules(model, "WeightRenaming")).items():
        found[name] = stored
        for _ in range(2):  # its layer, and the module that holds the layer
            name = name.rpartition(".")[0]
            stored = stored.rpartition(".")[0]
            found.setdefault(name, stored)
    return found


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
