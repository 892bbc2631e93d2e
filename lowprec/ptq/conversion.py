"""The state of one call of `quantize_model`, and putting each new layer in its place."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from lowprec.errors import ArgumentError
from lowprec.formats import FN, fp8
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.log import log
from lowprec.nn.joined import joined_groups
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear
from lowprec.nn.selection import LayerSelection, matrix, swap_layers
from lowprec.ptq.calibration import Batch, InputStatistics, observe
from lowprec.ptq.experts import ExpertsConversion
from lowprec.ptq.weights import (
    backend_instead_of_search,
    check_weight,
    quantize_group,
    weight_groups,
)
from lowprec.tensor import QuantizedTensor


def _earlier_global_scales(model: torch.nn.Module, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """For each of these layers, the global scale of those joined to it that an earlier call has quantized."""
    weights = {name: layer.weight for name, layer in model.named_modules() if isinstance(layer, Linear)}
    scales = {name: w.global_scale.min().cpu() for name, w in weights.items() if w.global_scale is not None}
    found: dict[str, torch.Tensor] = {}
    for group in joined_groups([*names, *scales]):
        if earlier := [scales[name] for name in group if name in scales]:
            found |= dict.fromkeys(group, torch.stack(earlier).min())
    return found


def _kv_scales(keys: InputStatistics, values: InputStatistics, name: str) -> KVScales:
    if not (keys.gives_scale and values.gives_scale):
        raise ArgumentError(
            f"Calibration gave {name} only zeros or a single token, which is too little for static KV "
            "scales; give it a few thousand tokens."
        )
    return KVScales(fp8.scale_for(keys.amax, FN), fp8.scale_for(values.amax, FN))


def progress(items: list[Any], description: str) -> Iterable[Any]:
    return track(items, description, console=Console(stderr=True))


class Conversion:
    """One call of `quantize_model`. It holds names, not layers, so that each float weight is freed."""

    def __init__(self, model: torch.nn.Module, selection: LayerSelection, method: str) -> None:
        self.model = model
        self.recipes = selection.recipes
        self.method = method
        self.tied = {names[0]: names for names in selection.tied}
        for name in self.tied:
            check_weight(name, matrix(model.get_submodule(name)))
        # A QATLinear has learned the nearest rounding, under the global scale that it was trained with.
        trained = {
            name: layer for name, layer in self.layers(self.tied).items() if isinstance(layer, QATLinear)
        }
        self.trained = frozenset(trained)
        apart = frozenset(name for name, layer in trained.items() if not layer.joined)
        self.groups = weight_groups(selection, apart)
        scaled = [name for name, recipe in self.recipes.items() if recipe.weights.spec.has_global_scale]
        self.earlier_scales = _earlier_global_scales(model, set(scaled) - apart)
        self.experts = ExpertsConversion(model, selection, method)
        self.inputs: dict[str, InputStatistics] = {}
        self.unsearched_on: set[str] = set()

    def layers(self, weights: Iterable[str]) -> dict[str, Any]:
        return {name: self.model.get_submodule(name) for weight in weights for name in self.tied[weight]}

    def calibrate(self, batches: list[Batch], attention: Mapping[str, torch.nn.Module]) -> None:
        layers = self.layers(self.tied)
        self.inputs, cached = observe(self.model, layers, attention, batches, self.experts.observer())
        self.experts.report_calibration()
        if attention and not cached:
            raise ArgumentError("kv_cache is set, but the model cached no key of the calibration data.")
        kv_scales = {name: _kv_scales(keys, values, name) for name, (keys, values) in cached.items()}
        for name, scales in kv_scales.items():
            attention[name].kv_scales = scales
        if unreached := [first for first, names in self.tied.items() if not self.inputs.keys() & names]:
            log.warning("No calibration batch reached %s, so it is quantized without.", ", ".join(unreached))
        formats = {name: self.recipes[name].activations for name in self.inputs}
        static = [name for name, format in formats.items() if format and format.spec.has_tensor_scale]
        if starved := [name for name in static if not self.inputs[name].gives_scale]:
            log.warning(
                "Calibration gave %s only zeros or a single token, so its input scale stays dynamic.",
                ", ".join(starved),
            )

    def _static_scale(self, name: str, weight: QuantizedTensor) -> dict[str, torch.Tensor]:
        seen = self.inputs.get(name)
        activations = self.recipes[name].activations
        if seen is None or not seen.gives_scale or not (activations and activations.spec.has_tensor_scale):
            return {}
        amax = seen.amax.to(weight.device)  # under a device_map, the input came from elsewhere
        if activations.spec.has_global_scale:
            return {"input_global_scale": global_scale_for(amax)}
        return {"input_scale": fp8.scale_for(amax, weight.data.dtype)}

    def install(self, first_name: str, weight: QuantizedTensor) -> None:
        old = self.layers([first_name])
        new = {
            layer: Linear(
                weight, layer.bias, self.recipes[name].activations, **self._static_scale(name, weight)
            )
            for name, layer in old.items()
        }
        for layer in new.values():
            layer.qweight = new[old[first_name]].qweight
        swap_layers(self.model, {name: new[layer] for name, layer in old.items()})
        for name in self.trained.intersection(old):
            old[name].joined = ()  # a cycle, which would keep the float weights until a garbage collection

    def weights(self, group: list[str]) -> dict[str, torch.Tensor]:
        return {name: matrix(self.model.get_submodule(name)) for name in group}

    def rounding(self, name: str) -> str:
        """The method for a weight that has no Hessian."""
        if self.method == "nearest" or name in self.trained:
            return "nearest"
        weight = matrix(self.model.get_submodule(name))
        if backend := backend_instead_of_search(weight, self.recipes[name].weights):
            self.unsearched_on.add(backend)
        return "search"

    def replace_each(self, description: str) -> None:
        steps = [partial(self._replace, group) for group in self.groups]
        steps += [partial(self.experts.replace, name) for name in self.experts.selected]
        for step in progress(steps, description):
            step()

    def _replace(self, group: list[str]) -> None:
        first = group[0]
        format = self.recipes[first].weights
        limit = self.earlier_scales.get(first)
        for name, weight in quantize_group(self.weights(group), format, self.rounding(first), limit):
            self.install(name, weight)
