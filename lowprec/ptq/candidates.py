"""Each layer in each recipe that `choose_recipes` may give it, and the harm that it would do there."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lowprec import ops
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.joining import stack
from lowprec.log import log
from lowprec.nn.experts import experts_for
from lowprec.nn.experts_form import ExpertsForm
from lowprec.nn.selection import LayerSelection, matrix
from lowprec.ptq.outputs import with_progress
from lowprec.ptq.weights import check_weight, quantize_weight
from lowprec.tensor import QuantizedTensor


def _on_host(name: str, weight: torch.Tensor, format: Format) -> QuantizedTensor:
    """The candidates together are nearly as large as the model, so they wait on the CPU."""
    check_weight(name, weight)
    return quantize_weight(weight, format, "search", None).to("cpu")


class Candidates:
    """`layers` has each module once, by the first of its names."""

    def __init__(self, model: torch.nn.Module, selections: dict[str, LayerSelection]) -> None:
        self.layers = {
            name: module
            for name, module in model.named_modules()
            if any(name in each.recipes or name in each.experts for each in selections.values())
        }
        self._weights: dict[tuple[str, Format], list[QuantizedTensor]] = {}
        self._calls: dict[str, dict[str, Callable[..., torch.Tensor]]] = defaultdict(dict)
        self._harms: Counter[tuple[str, str]] = Counter()
        for name in with_progress(list(self.layers), "Trying each recipe"):
            for recipe, selection in selections.items():
                if name in selection.recipes:
                    self._add(name, recipe, *selection.recipes[name], None)
                elif name in selection.experts:
                    self._add(name, recipe, *selection.experts[name].recipe, selection.experts[name].form)

    def _quantized(self, name: str, format: Format, form: ExpertsForm | None) -> list[QuantizedTensor]:
        module = self.layers[name]
        if form is None:
            return [_on_host(name, matrix(module), format)]
        pairs = (form.matrices(module, expert) for expert in range(form.num_experts))
        experts = [[_on_host(name, each, format) for each in pair] for pair in pairs]
        return [stack(each) for each in zip(*experts, strict=True)]

    def _add(
        self, name: str, recipe: str, format: Format, activations: Format | None, form: ExpertsForm | None
    ) -> None:
        if (name, format) not in self._weights:
            self._weights[name, format] = self._quantized(name, format, form)
        self._calls[name][recipe] = partial(
            _call, self.layers[name], self._weights[name, format], activations, form
        )

    def probe(
        self, index: int, name: str, inputs: tuple[Any, ...], output: torch.Tensor
    ) -> Callable[[torch.Tensor], None]:
        """For `backpropagate`, once it is given the batch's index."""
        errors = {
            recipe: call(*inputs).to(output.dtype) - output for recipe, call in self._calls[name].items()
        }

        def add(gradient: torch.Tensor) -> None:
            for recipe in list(errors):
                harm = (gradient.float() * errors.pop(recipe)).sum(-1).double().square().sum()
                if not harm.isfinite():
                    raise ArgumentError(
                        f"Batch {index} gives {name} a gradient with NaN or Inf; check the model's dtype."
                    )
                self._harms[name, recipe] += float(harm)  # type: ignore[assignment]

        return add

    def harms(self) -> Counter[tuple[str, str]]:
        """By a layer's name and a recipe: the sum over the tokens of (gradient . error)^2."""
        reached = {name for name, _ in self._harms}
        if unreached := [name for name in self.layers if name not in reached]:
            log.warning(
                "No batch's result depends on %s, so it gets the smallest recipe.", ", ".join(unreached)
            )
        return self._harms


def _call(
    module: Any,
    weights: list[QuantizedTensor],
    activations: Format | None,
    form: ExpertsForm | None,
    x: torch.Tensor,
    *routing: Any,
) -> torch.Tensor:
    weights = [weight.to(x.device) for weight in weights]
    if form is not None:
        return experts_for(form, weights, form.biases(module), activations, [None, None])(x, *routing)
    bias = None if module.bias is None else module.bias.to(x.dtype)
    return ops.linear(x, weights[0], bias, activations)
