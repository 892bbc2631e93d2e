"""The quantized layers that a state dict describes, built with no float weight and no calibration."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from lowprec import validation
from lowprec.errors import ArgumentError, LowprecWarning
from lowprec.formats import FN, FNUZ, Format, rescaled
from lowprec.formats.recipes import RECIPES, Recipe
from lowprec.nn.layer import SCALE_IS_FNUZ, STATIC_SCALES
from lowprec.nn.linear import Linear
from lowprec.nn.record import RECORD, Record
from lowprec.nn.selection import LayerSelection, matrix
from lowprec.nn.weight import PARTS, stored_weight
from lowprec.platform import target_of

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


class LayerBuilder:
    def __init__(self, module: torch.nn.Module, recipe: str | Mapping[str, str] | None) -> None:
        self._recipes = {} if recipe is None else LayerSelection(module, recipe, skip=()).recipes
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
        if recipe is not None and recipe != (record.weights, record.activations):
            raise ArgumentError(
                f"it is stored with {record.arithmetic(is_static=False)}, which is not the recipe given."
            )
        return record

    def build(self, name: str, old: Any, entries: Entries, device: torch.device) -> Linear:
        """The layer to put in the place of `old`, without its bias."""
        for own, value in entries.items():
            validation.check_tensor(own, value)
        if "qweight.scale" not in entries:
            raise ArgumentError("it lacks qweight.scale, and codes mean nothing without their scales.")
        record = self._record(name, old, entries)
        parts = {part: entries[f"qweight.{part}"] for part in PARTS if f"qweight.{part}" in entries}
        dtype = record.dtype if old.weight.is_meta else old.weight.dtype
        stored = stored_weight(parts, record.weights, record.group_size, matrix(old).shape, dtype)
        weight = stored.to(device)
        scales = {own: entries[own].to(device) for own in STATIC_SCALES if own in entries}
        if "input_scale" in scales:
            if record.weights.spec.follows_chip:
                change = (stored.data.dtype, weight.data.dtype)
            else:
                change = (FNUZ if record.is_fnuz else FN, target_of(device).fp8_dtype)
            scales["input_scale"] = rescaled(scales["input_scale"], *change)
        return Linear(weight, None, record.activations, **scales)

    def warn_of_unknown_activations(self) -> None:
        if self._weights_only:
            warnings.warn(
                f"This state dict does not record the activations of {len(self._weights_only)} layers, such "
                f"as {self._weights_only[0]}, so only their weights are quantized. Pass the recipe that it "
                "was made with.",
                LowprecWarning,
                stacklevel=3,
            )
