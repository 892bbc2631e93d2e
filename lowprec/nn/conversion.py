"""Replacing a model's linear layers with ours."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from lowprec import ops
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear
from lowprec.nn.survey import DEFAULT_SKIP, Survey, conv1d_class, matrix
from lowprec.ops.quantization import check_method
from lowprec.recipes import Recipe, parse_recipe

ModelT = TypeVar("ModelT", bound=torch.nn.Module)


def _check_weight(name: str, weight: torch.Tensor) -> None:
    if weight.is_meta:
        raise ArgumentError(f"The weight of {name} is on the meta device; load the model's weights first.")
    if not weight.isfinite().all():
        raise ArgumentError(f"The weight of {name} holds NaN or Inf; mend it, or name the layer in skip.")


def _swap(model: torch.nn.Module, names: list[str], new: dict[Any, Any]) -> None:
    for name in names:
        old = model.get_submodule(name)
        model.set_submodule(name, new.get(old, old).train(old.training))


def _quantize_group(model: torch.nn.Module, names: list[str], recipe: Recipe, method: str) -> None:
    old: list[Any] = [model.get_submodule(name) for name in names]
    weight = ops.quantize(matrix(old[0]), recipe.weights, method=method)
    new = {layer: Linear(weight, layer.bias, recipe.activations) for layer in old}
    for layer in new.values():
        layer.qweight = new[old[0]].qweight
    _swap(model, names, new)


def quantize_model(
    model: ModelT, recipe: str, skip: Iterable[str] = DEFAULT_SKIP, method: str = "nearest"
) -> ModelT:
    """Replace the linear layers of `model` with `lowprec.nn.Linear`, in place, and return it.

    `skip` holds names or glob patterns of layers, or of modules that contain them. Each layer that is
    left as it was is logged with the reason. Layers are replaced one by one, so that memory is freed on
    the way; after a failure each is whole, quantized or not, and another call finishes the work.
    """
    formats = parse_recipe(recipe)
    check_method(method)
    survey = Survey(model, formats.weights, skip)
    for names in survey.groups:
        _check_weight(names[0], matrix(model.get_submodule(names[0])))
    for names in track(survey.groups, f"Quantizing to {recipe}", console=Console(stderr=True)):
        _quantize_group(model, names, formats, method)
    survey.report("quantize_model")
    return model


def prepare_qat(model: ModelT, skip: Iterable[str] = DEFAULT_SKIP) -> ModelT:
    """Put a `QATLinear` in place of each layer that `quantize_model` would replace, and return `model`.

    The parameters stay the same objects, except that the weight of GPT-2's Conv1D is transposed.
    """
    survey = Survey(model, Format.NVFP4, skip)
    for names in survey.groups:
        old: list[Any] = [model.get_submodule(name) for name in names]
        weight = old[0].weight
        if conv1d_class(old[0]):
            weight = torch.nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
        new = {layer: QATLinear(weight.shape[1], weight.shape[0], device="meta") for layer in old}
        for before, after in new.items():
            after.weight, after.bias = weight, before.bias
        _swap(model, names, new)
    survey.report("prepare_qat")
    return model
