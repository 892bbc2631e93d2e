"""Replacing a model's linear layers with quantized ones: `quantize_model`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import FN, fp8
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.log import log
from lowprec.nn import other_tools
from lowprec.nn.joined import joined_groups
from lowprec.nn.kv_scales import KVScales, attention_layers
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear
from lowprec.nn.selection import DEFAULT_SKIP, LayerSelection, check_model, matrix, swap_layers
from lowprec.ops.quantization import METHODS
from lowprec.ptq import gptq
from lowprec.ptq.calibration import Batch, InputStatistics, batches_of, evaluating, observe
from lowprec.ptq.experts import ExpertsConversion
from lowprec.ptq.sequential import SequentialRunner, block_of
from lowprec.ptq.weights import (
    backend_instead_of_search,
    check_weight,
    quantize_group,
    quantize_weight,
    shared_global_scale,
    weight_groups,
)
from lowprec.tensor import QuantizedTensor

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
KV_CACHES = ("fp8",)
_METHODS = (*METHODS, "gptq")


def check_method(method: str, is_calibrated: bool) -> None:
    if method not in _METHODS:
        raise ArgumentError(f"Unknown method {method!r}: {suggest(method, _METHODS)}")
    if method == "gptq" and not is_calibrated:
        raise ArgumentError("method 'gptq' needs calibration data; a few thousand tokens will do.")


def check_kv_cache(kv_cache: str | None, is_calibrated: bool) -> None:
    if kv_cache is not None and kv_cache not in KV_CACHES:
        raise ArgumentError(f"Unknown KV cache {kv_cache!r}: {suggest(kv_cache, KV_CACHES)}")
    if kv_cache is not None and not is_calibrated:
        raise ArgumentError("Static KV scales need calibration data; lowprec.fp8_cache works without them.")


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


def _progress(items: list[Any], description: str) -> Iterable[Any]:
    return track(items, description, console=Console(stderr=True))


class _Conversion:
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
            name: layer for name, layer in self._layers(self.tied).items() if isinstance(layer, QATLinear)
        }
        self.trained = frozenset(trained)
        apart = frozenset(name for name, layer in trained.items() if not layer.joined)
        self.groups = weight_groups(selection, apart)
        scaled = [name for name, recipe in self.recipes.items() if recipe.weights.spec.has_global_scale]
        self.earlier_scales = _earlier_global_scales(model, set(scaled) - apart)
        self.experts = ExpertsConversion(model, selection, method)
        self.inputs: dict[str, InputStatistics] = {}
        self.unsearched_on: set[str] = set()

    def _layers(self, weights: Iterable[str]) -> dict[str, Any]:
        return {name: self.model.get_submodule(name) for weight in weights for name in self.tied[weight]}

    def calibrate(self, batches: list[Batch], attention: Mapping[str, torch.nn.Module]) -> None:
        layers = self._layers(self.tied)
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

    def _install(self, first_name: str, weight: QuantizedTensor) -> None:
        old = self._layers([first_name])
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

    def _weights(self, group: list[str]) -> dict[str, torch.Tensor]:
        return {name: matrix(self.model.get_submodule(name)) for name in group}

    def _rounding(self, name: str) -> str:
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
        for step in _progress(steps, description):
            step()

    def _replace(self, group: list[str]) -> None:
        first = group[0]
        format = self.recipes[first].weights
        limit = self.earlier_scales.get(first)
        for name, weight in quantize_group(self._weights(group), format, self._rounding(first), limit):
            self._install(name, weight)

    def _replace_by_gptq(self, name: str, scale: torch.Tensor | None, hessians: list[torch.Tensor]) -> None:
        """`hessians` has one for each of the layers that share the weight, if calibration reached it."""
        values = matrix(self.model.get_submodule(name))
        format = self.recipes[name].weights
        hessian = reduce(torch.add, hessians) if hessians else None
        if hessian is not None and hessian.trace() > 0:
            weight = gptq.refine(values, quantize_weight(values, format, "nearest", scale), hessian)
        else:
            weight = quantize_weight(values, format, self._rounding(name), scale)
        self._install(name, weight)

    def replace_block_by_block(self, batches: list[Batch], description: str) -> None:
        """Each block sees the inputs that the quantized ones before it give."""
        scales: dict[str, torch.Tensor | None] = {}
        for group in self.groups:
            scale = shared_global_scale(self._weights(group).values(), self.earlier_scales.get(group[0]))
            scales |= dict.fromkeys(group, scale)
        blocks = defaultdict(list)
        for name, layers in self.tied.items():
            if self.inputs.keys() & layers:
                blocks[block_of(self.model, name)].append(name)
            else:
                self._replace_by_gptq(name, scales[name], [])
        experts = defaultdict(list)
        for name in self.experts.selected:
            if name in self.experts.statistics:
                experts[block_of(self.model, name)].append(name)
            else:
                self.experts.replace(name)
        runner = SequentialRunner(self.model, list(blocks | experts), batches)
        for block in _progress(runner.order, description):
            recorder = self.experts.recorder(experts[block])
            hessians = runner.hessians(block, self._layers(blocks[block]), self.inputs, recorder)
            for name in blocks[block]:
                own = [hessians.pop(layer) for layer in self.tied[name] if layer in hessians]
                self._replace_by_gptq(name, scales[name], own)
            for name in experts[block]:
                self.experts.replace(name)
            runner.advance(block)


def quantize_model(
    model: ModelT,
    recipe: str | Mapping[str, str],
    skip: Iterable[str] = DEFAULT_SKIP,
    method: str = "search",
    calibration: Iterable[Any] | None = None,
    kv_cache: str | None = None,
) -> ModelT:
    """Replace the linear layers and the experts of `model` with quantized ones, in place, and return it.

    `skip` holds names, globs or `re:` patterns of layers to leave. `recipe` is one for all the others, or a
    mapping from such patterns to recipes, of which a layer gets the first that matches. Each layer that is
    left as it was is logged with the reason. Layers are replaced one by one, so that memory is freed on
    the way; after a failure each is whole, quantized or not, and another call finishes the work.

    `calibration` holds batches to call the model with. It gives static input scales, and with
    `kv_cache="fp8"` static KV scales. `method="gptq"` needs it.
    """
    check_model(model)
    check_method(method, calibration is not None)
    check_kv_cache(kv_cache, calibration is not None)
    other_tools.check_not_offloaded(model)
    other_tools.check_not_quantized_elsewhere(model)
    selection = LayerSelection(model, recipe, skip, with_experts=True)
    has_work = bool(selection.recipes or selection.experts)
    attention = attention_layers(model) if kv_cache else {}
    if kv_cache and not attention:
        raise ArgumentError(f"kv_cache needs a transformers decoder, not a {type(model).__name__}.")
    conversion = _Conversion(model, selection, method)
    description = (
        f"Quantizing to {recipe if isinstance(recipe, str) else ', '.join(sorted({*recipe.values()}))}"
    )
    with ExitStack() as stack:
        stack.callback(other_tools.announce_new_layers, model)
        stack.enter_context(torch.no_grad() if calibration is None else evaluating(model))
        if calibration is not None and (has_work or attention):
            batches = batches_of(calibration, model)
            conversion.calibrate(batches, attention)
        if method == "gptq" and has_work:
            conversion.replace_block_by_block(batches, description)
        else:
            conversion.replace_each(description)
    for backend in conversion.unsearched_on:
        log.warning("quantize_model used the registered backend %s, which does not search.", backend)
    selection.report(model, "quantize_model")
    return model
