"""The quantized layers that a state dict describes, built with no float weight and no calibration."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from lowprec import validation
from lowprec.errors import ArgumentError, LowprecWarning
from lowprec.formats import FN, FNUZ, Format, rescaled
from lowprec.formats.recipes import RECIPES, Recipe
from lowprec.nn.embedding import Embedding, is_plain_table
from lowprec.nn.experts import PROJECTIONS, Experts, experts_for
from lowprec.nn.experts_form import ExpertsForm
from lowprec.nn.layer import SCALE_IS_FNUZ, STATIC_SCALES
from lowprec.nn.linear import Linear
from lowprec.nn.recognition import holds_experts
from lowprec.nn.record import RECORD, Record
from lowprec.nn.selection import LayerSelection, matrix
from lowprec.nn.weight import PARTS, stored_weight
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor

_CODES = ".qweight.data"
# A layer's entries in a state dict, its bias aside.
_ENTRIES = (*(f"qweight.{part}" for part in PARTS), *STATIC_SCALES, RECORD, SCALE_IS_FNUZ)
# The weight formats of the first release's recipes, and the activations that each static scale is for.
_UNRECORDED_WEIGHTS = (Format.FP8_TENSOR, Format.FP8_TOKEN, Format.FP8_BLOCK, Format.NVFP4)
_STATIC_ACTIVATIONS = {"input_scale": Format.FP8_TENSOR, "input_global_scale": Format.NVFP4}

Entries = dict[str, torch.Tensor]


def take_layers(state: dict[str, Any]) -> dict[str, Entries]:
    """Remove each quantized layer's entries from `state`, and return them by the layer's name."""
    names = [key.removesuffix(_CODES) for key in state if key.endswith(_CODES)]
    return {
        name: {own: state.pop(f"{name}.{own}") for own in _ENTRIES if f"{name}.{own}" in state}
        for name in names
    }


def _format_by_shapes(entries: Entries, shape: torch.Size) -> Format:
    found = (entries["qweight.scale"].shape, "qweight.global_scale" in entries)
    for format in _UNRECORDED_WEIGHTS:
        if (format.spec.scale_shape(shape), format.spec.has_global_scale) == found:
            return format
    raise ArgumentError(
        f"it has no record of its format, and scales of shape {tuple(found[0])} fit no recipe for a weight "
        f"of shape {tuple(shape)}. Build the layer as it was saved, and load into that."
    )


def take_experts(
    layers: dict[str, Entries], state: dict[str, Any], modules: Mapping[str, Any]
) -> dict[str, list[Entries]]:
    """Remove the projections of the model's experts from `layers`, and their biases from `state`."""
    found = {}
    for name, module in modules.items():
        names = [f"{name}.{own}" for own in PROJECTIONS]
        if (isinstance(module, Experts) or holds_experts(module)) and any(each in layers for each in names):
            if missing := [each for each in names if each not in layers]:
                raise ArgumentError(f"{missing[0]}{_CODES} is not stored, though the other projection is.")
            biases = [
                {"bias": state.pop(f"{each}.bias")} if f"{each}.bias" in state else {} for each in names
            ]
            found[name] = [layers.pop(each) | bias for each, bias in zip(names, biases, strict=True)]
    return found


def _check_entries(entries: Entries) -> None:
    for own, value in entries.items():
        validation.check_tensor(own, value)
    if "qweight.scale" not in entries:
        raise ArgumentError("it lacks qweight.scale, and codes mean nothing without their scales.")


def _check_recipe(recipe: Recipe | None, record: Record) -> None:
    if recipe is not None and recipe != (record.weights, record.activations):
        raise ArgumentError(
            f"it is stored with {record.arithmetic(is_static=False)}, which is not the recipe given."
        )


class LayerBuilder:
    def __init__(self, module: torch.nn.Module, recipe: str | Mapping[str, str] | None) -> None:
        self._recipes: dict[str, Recipe] = {}
        if recipe is not None:
            selection = LayerSelection(module, recipe, skip=(), with_experts=True)
            self._recipes = selection.recipes | {
                name: each.recipe for name, each in selection.experts.items()
            }
        self._recipe_of_all = RECIPES.get(recipe) if isinstance(recipe, str) else None
        self._weights_only: list[str] = []

    def _unrecorded(self, name: str, old: Any, entries: Entries, recipe: Recipe | None) -> Record:
        """The first release recorded nothing. Scales show the format, and a static one the activations."""
        static = [format for scale, format in _STATIC_ACTIVATIONS.items() if scale in entries]
        if isinstance(old, Linear):
            weights = old.qweight.format
            activations = old.activations
        else:
            weights = _format_by_shapes(entries, matrix(old).shape)
            activations = None
        if static:
            activations = static[0]
        elif recipe is not None:
            activations = recipe.activations
        elif not isinstance(old, Linear):
            self._weights_only.append(name)
        return Record(
            weights=weights,
            group_size=old.qweight.group_size if isinstance(old, Linear) else None,
            activations=activations,
            dtype=old.weight.dtype,
            is_fnuz=bool(entries.get(SCALE_IS_FNUZ, False)),
        )

    def _record(self, name: str, old: Any, entries: Entries) -> Record:
        recipe = self._recipe_of_all or self._recipes.get(name)
        if RECORD in entries:
            record = Record.read(RECORD, entries[RECORD])
        else:
            record = self._unrecorded(name, old, entries, recipe)
        _check_recipe(recipe, record)
        return record

    def _parts(
        self, entries: Entries, record: Record, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> tuple[QuantizedTensor, Entries]:
        """The weight and the static scales."""
        parts = {part: entries[f"qweight.{part}"] for part in PARTS if f"qweight.{part}" in entries}
        stored = stored_weight(parts, record.weights, record.group_size, shape, dtype)
        weight = stored.to(device)
        scales = {own: entries[own].to(device) for own in STATIC_SCALES if own in entries}
        if "input_scale" in scales:
            if record.weights.spec.follows_chip:
                change = (stored.data.dtype, weight.data.dtype)
            else:
                change = (FNUZ if record.is_fnuz else FN, target_of(device).fp8_dtype)
            scales["input_scale"] = rescaled(scales["input_scale"], *change)
        return weight, scales

    def build(self, name: str, old: Any, entries: Entries, device: torch.device) -> Linear | Embedding:
        """The layer to put in the place of `old`, without its bias."""
        _check_entries(entries)
        is_table = is_plain_table(old)
        record = Record.read(RECORD, entries.get(RECORD)) if is_table else self._record(name, old, entries)
        dtype = record.dtype if old.weight.is_meta else old.weight.dtype
        weight, scales = self._parts(entries, record, matrix(old).shape, dtype, device)
        return (
            Embedding(weight, old.padding_idx)
            if is_table
            else Linear(weight, None, record.activations, **scales)
        )

    def build_experts(
        self, name: str, form: ExpertsForm, like: Any, stored: list[Entries], device: torch.device
    ) -> Experts:
        """`stored` has the entries of gate_up and of down, with their biases. `like` is an old weight."""
        weights, scales, activations = [], [], set()
        for entries, shape in zip(stored, form.matrix_shapes, strict=True):
            _check_entries(entries)
            record = Record.read(RECORD, entries.get(RECORD))
            if ("bias" in entries) != form.has_bias:
                raise ArgumentError(f"it has {'a' if form.has_bias else 'no'} bias, unlike what is stored.")
            dtype = record.dtype if like.is_meta else like.dtype
            weight, static = self._parts(
                entries, record, torch.Size((form.num_experts, *shape)), dtype, device
            )
            weights.append(weight)
            scales.append(next(iter(static.values()), None))
            activations.add(record.activations)
        _check_recipe(self._recipe_of_all or self._recipes.get(name), record)
        if len(activations) > 1:
            raise ArgumentError("its two projections are stored with different activations.")
        biases = [
            torch.nn.Parameter(each["bias"].detach().to(device, dtype, copy=True)) if form.has_bias else None
            for each in stored
        ]
        return experts_for(form, weights, biases, record.activations, scales)

    def warn_of_unknown_activations(self) -> None:
        if self._weights_only:
            warnings.warn(
                f"This state dict does not record the activations of {len(self._weights_only)} layers, such "
                f"as {self._weights_only[0]}, so only their weights are quantized. Pass the recipe that it "
                "was made with.",
                LowprecWarning,
                stacklevel=3,
            )
