"""Spending a size budget where it helps most: `choose_recipes`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import Format, part_shapes
from lowprec.formats.recipes import parse_recipe
from lowprec.nn import other_tools
from lowprec.nn.joined import joined_groups, merge_overlapping
from lowprec.nn.patterns import Patterns
from lowprec.nn.selection import DEFAULT_SKIP, LayerSelection, check_model, matrix
from lowprec.ptq.calibration import batches_of, evaluating
from lowprec.ptq.candidates import Candidates
from lowprec.ptq.outputs import with_progress
from lowprec.ptq.own_text import check_can_write, is_self, own_text
from lowprec.ptq.sensitivity import backpropagate

DEFAULT_RECIPES = ("nvfp4_w4a16", "fp8_w8a16")
# Experts that are layers of their own. An engine runs all those of one block in one kernel.
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
_GLOBAL_SCALE_BYTES = 4


class Option(NamedTuple):
    """One recipe for a group of layers."""

    bits: int
    harm: float
    recipe: str


def _stored_bits(format: Format, shape: tuple[int, ...]) -> int:
    data, scale = part_shapes(format, shape)
    nbytes = math.prod(data) + math.prod(scale) * format.spec.scale_dtype.itemsize
    return 8 * (nbytes + _GLOBAL_SCALE_BYTES * format.spec.has_global_scale)


class _Groups:
    """The layers that must have one recipe, and each group's bits in each recipe that fits it."""

    def __init__(self, model: torch.nn.Module, selections: dict[str, LayerSelection]) -> None:
        shapes: dict[str, list[tuple[int, ...]]] = {}
        together: list[list[str]] = []
        by_module = defaultdict(list)
        for selection in selections.values():
            together += selection.tied
            for first, *others in selection.tied:
                shapes |= {first: [tuple(matrix(model.get_submodule(first)).shape)]} | {
                    name: [] for name in others
                }
            for name, (_, form) in selection.experts.items():
                module = model.get_submodule(name)
                by_module[module].append(name)
                one_expert = [tuple(each.shape) for each in form.matrices(module, 0)]
                shapes[name] = one_expert * form.num_experts * (by_module[module][0] == name)
        by_block = defaultdict(list)
        for name in shapes:
            if found := _EXPERT.match(name):
                by_block[found[1]].append(name)
        together += [*by_module.values(), *by_block.values(), *joined_groups(shapes)]
        self.names = sorted(sorted(group) for group in merge_overlapping(together))
        self.values = sum(math.prod(shape) for each in shapes.values() for shape in each)
        self.bits: list[dict[str, int]] = []
        for names in self.names:
            fitting = {
                recipe: parse_recipe(recipe).weights
                for recipe, selection in selections.items()
                if all(name in selection.recipes or name in selection.experts for name in names)
            }
            if not fitting:
                raise ArgumentError(f"No one recipe fits all of {', '.join(names)}; name them in skip.")
            own = [shape for name in names for shape in shapes[name]]
            self.bits.append(
                {recipe: sum(map(partial(_stored_bits, format), own)) for recipe, format in fitting.items()}
            )

    @property
    def fewest_bits(self) -> int:
        return sum(min(sizes.values()) for sizes in self.bits)


def allocate(options: list[list[Option]], budget: float) -> list[Option]:
    """One option of each list. From the smallest, it takes the step that fits and gains most for its bits."""
    chosen = [min(each) for each in options]
    spare = budget - sum(option.bits for option in chosen)
    while True:
        steps = [
            ((now.harm - option.harm) / max(option.bits - now.bits, 1), index, option)
            for index, now in enumerate(chosen)
            for option in options[index]
            if option.harm < now.harm and option.bits - now.bits <= spare
        ]
        if not steps:
            return chosen
        _, index, option = max(steps)
        spare -= option.bits - chosen[index].bits
        chosen[index] = option


def _as_patterns(model: torch.nn.Module, recipes: dict[str, str]) -> dict[str, str]:
    """In the model's order. A name that would also match another module becomes a regular expression."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    plain = Patterns("recipe", [name for name in recipes if re.fullmatch(r"[\w.]+", name)])
    matched = Counter(pattern for name in names for pattern in plain.matching(name))
    return {
        name if matched[name] == 1 else f"re:{re.escape(name.removesuffix('.base_layer'))}$": recipes[name]
        for name in names
        if name in recipes
    }


def check_bits(bits: object) -> None:
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise ArgumentError(f"bits must be a positive number, such as 5.5, not {bits!r:.60}.")


def choose_recipes(
    model: torch.nn.Module,
    batches: Iterable[Any] | str,
    bits: float = 5.5,
    recipes: Iterable[str] = DEFAULT_RECIPES,
    skip: Iterable[str] = DEFAULT_SKIP,
) -> dict[str, str]:
    """A mapping for `quantize_model` that gives each layer one of `recipes`, at a mean of at most `bits`.

    The mean is over the weights that get a recipe, scales included. Each of the `batches` takes a backward
    pass, and needs no labels; "self" lets a language model write them. The model stays as it was.
    """
    check_model(model)
    check_bits(bits)
    if is_self(batches):
        check_can_write(model)
    other_tools.check_not_offloaded(model)
    other_tools.check_not_quantized_elsewhere(model)
    recipes, skip = (
        [each] if isinstance(each, str) or not isinstance(each, Iterable) else list(each)
        for each in (recipes, skip)
    )
    if not recipes:
        raise ArgumentError(f"recipes is empty; the default is {DEFAULT_RECIPES}.")
    for recipe in recipes:
        parse_recipe(recipe)
    selections = {recipe: LayerSelection(model, recipe, skip, with_experts=True) for recipe in recipes}
    groups = _Groups(model, selections)
    if not groups.values:
        raise ArgumentError(f"The model has no layer that {' or '.join(selections)} can quantize.")
    if bits * groups.values < groups.fewest_bits:
        least = math.ceil(1000 * groups.fewest_bits / groups.values) / 1000
        raise ArgumentError(
            f"{bits} bits a weight is too few for {' and '.join(selections)}: the smallest budget that can "
            f"be met is {least}, scales included."
        )
    with evaluating(model):
        given = batches_of(own_text(model) if is_self(batches) else batches, model, "batches")
        candidates = Candidates(model, selections)
        for index in with_progress(range(len(given)), "Weighing the layers"):
            backpropagate(model, candidates.layers, given[index], index, partial(candidates.probe, index))
    harms = candidates.harms()
    options = [
        [Option(size, sum(harms[name, recipe] for name in names), recipe) for recipe, size in sizes.items()]
        for names, sizes in zip(groups.names, groups.bits, strict=True)
    ]
    chosen = zip(groups.names, allocate(options, bits * groups.values), strict=True)
    return _as_patterns(model, {name: option.recipe for names, option in chosen for name in names})
