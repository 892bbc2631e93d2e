"""Replacing a model's linear layers with ours."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from lowprec.backends.reference import fp8
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import FN, Format
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.formats.recipes import Recipe, parse_recipe
from lowprec.log import log
from lowprec.nn.kv_scales import KVScales, attention_layers
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear
from lowprec.nn.selection import DEFAULT_SKIP, Survey, matrix, swap_layers
from lowprec.ops.quantization import METHODS
from lowprec.ptq import gptq
from lowprec.ptq.calibration import Batch, Ranges, batches_of, evaluating
from lowprec.ptq.sequential import Walk, block_of
from lowprec.ptq.shared_scales import shared_global_scales
from lowprec.ptq.weight_quantizer import quantize_weight
from lowprec.tensor import QuantizedTensor

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
_METHODS = (*METHODS, "gptq")
KV_CACHES = ("fp8",)


def _check_weight(name: str, weight: torch.Tensor) -> None:
    if weight.is_meta:
        raise ArgumentError(f"The weight of {name} is on the meta device; load the model's weights first.")
    if not weight.isfinite().all():
        raise ArgumentError(f"The weight of {name} holds NaN or Inf; mend it, or name the layer in skip.")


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


def _settled_scales(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, Linear))
    scales = {name: layer.weight.global_scale for name, layer in layers}
    return {name: scale for name, scale in scales.items() if scale is not None and scale.ndim == 0}


def _progress(items: list[Any], description: str) -> Iterable[Any]:
    return track(items, description, console=Console(stderr=True))


class _Conversion:
    """One call of `quantize_model`. A group is the names of the layers that share one weight."""

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: Recipe,
        method: str,
        groups: list[list[str]],
    ) -> None:
        self.model, self.recipe, self.method, self.groups = model, recipe, method, groups
        self.input_amax: dict[str, torch.Tensor] = {}
        self.unsearched_on: set[str] = set()
        weights = {names[0]: matrix(model.get_submodule(names[0])) for names in groups}
        for name, weight in weights.items():
            _check_weight(name, weight)
        shares = recipe.weights is Format.NVFP4
        # A QATLinear has learned to live with the nearest rounding, under its own global scale.
        self.trained = {name for name in weights if isinstance(model.get_submodule(name), QATLinear)}
        others = {name: weight for name, weight in weights.items() if name not in self.trained}
        self.global_scales = shared_global_scales(others, _settled_scales(model)) if shares else {}

    def _layers(self, groups: list[list[str]]) -> dict[str, torch.nn.Module]:
        return {name: self.model.get_submodule(name) for names in groups for name in names}

    def calibrate(self, batches: list[Batch], attention: dict[str, Any]) -> None:
        ranges = Ranges(self.model, self._layers(self.groups), attention, batches)
        if unreached := [names[0] for names in self.groups if not ranges.inputs.keys() & set(names)]:
            log.warning("No calibration batch reached %s, so it is quantized without.", ", ".join(unreached))
        self.input_amax = ranges.inputs
        for name, amax in ranges.kv.items():
            scales = fp8.scale_for(amax, FN)
            self.model.get_submodule(name).kv_scales = KVScales(scales[0], scales[1])

    def _static_scale(self, name: str, weight: QuantizedTensor) -> dict[str, torch.Tensor]:
        amax = self.input_amax.get(name)
        if amax is not None and self.recipe.activations is Format.NVFP4:
            return {"input_global_scale": global_scale_for(amax)}
        if amax is not None and self.recipe.activations is Format.FP8_TENSOR:
            return {"input_scale": fp8.scale_for(amax, weight.data.dtype)}
        return {}

    def replace(self, names: list[str], hessian: torch.Tensor | None = None) -> None:
        old: dict[Any, str] = {self.model.get_submodule(name): name for name in names}
        values, refines = matrix(next(iter(old))), hessian is not None and bool(hessian.trace() > 0)
        searches = not (refines or self.method == "nearest" or names[0] in self.trained)
        weight, backend = quantize_weight(
            values, self.recipe.weights, self.global_scales.get(names[0]), searches
        )
        if backend:
            self.unsearched_on.add(backend)
        if refines and hessian is not None:
            weight = gptq.refine(values, weight, hessian)
        new = {
            layer: Linear(weight, layer.bias, self.recipe.activations, **self._static_scale(name, weight))
            for layer, name in old.items()
        }
        for layer in new.values():
            layer.qweight = new[next(iter(old))].qweight
        swap_layers(self.model, names, new)

    def replace_block_by_block(self, batches: list[Batch], description: str) -> None:
        """Each block sees the inputs that the quantized ones before it give."""
        blocks = defaultdict(list)
        for names in self.groups:
            blocks[block_of(self.model, names[0])].append(names)
        walk = Walk(self.model, list(blocks), batches)
        for block in _progress(walk.order, description):
            hessians = walk.hessians(block, self._layers(blocks[block]))
            for names in blocks[block]:
                parts = [hessians.pop(name) for name in names if name in hessians]
                self.replace(names, reduce(torch.add, parts) if parts else None)
            walk.advance(block)


def quantize_model(
    model: ModelT,
    recipe: str,
    skip: Iterable[str] = DEFAULT_SKIP,
    method: str = "search",
    calibration: Iterable[Any] | None = None,
    kv_cache: str | None = None,
) -> ModelT:
    """Replace the linear layers of `model` with `lowprec.nn.Linear`, in place, and return it.

    `skip` holds names or glob patterns of layers, or of modules that contain them. Each layer that is
    left as it was is logged with the reason. Layers are replaced one by one, so that memory is freed on
    the way; after a failure each is whole, quantized or not, and another call finishes the work.

    `calibration` holds batches to call the model with. It gives static input scales, and with
    `kv_cache="fp8"` static KV scales. `method="gptq"` needs it.
    """
    formats, description = parse_recipe(recipe), f"Quantizing to {recipe}"
    check_method(method, calibration is not None)
    check_kv_cache(kv_cache, calibration is not None)
    survey = Survey(model, formats.weights, skip)
    attention = attention_layers(model) if kv_cache else {}
    if kv_cache and not attention:
        raise ArgumentError(f"kv_cache needs a transformers decoder, not a {type(model).__name__}.")
    conversion = _Conversion(model, formats, method, survey.groups)
    with torch.no_grad() if calibration is None else evaluating(model):
        if calibration is not None and (survey.groups or attention):
            batches = batches_of(calibration, model)
            conversion.calibrate(batches, attention)
        if method == "gptq" and survey.groups:
            conversion.replace_block_by_block(batches, description)
        else:
            for names in _progress(survey.groups, description):
                conversion.replace(names)
    for backend in conversion.unsearched_on:
        log.warning("quantize_model used the registered backend %s, which does not search.", backend)
    survey.report("quantize_model")
    return model
