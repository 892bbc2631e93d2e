"""How much a model's result depends on each layer's output, from a backward pass that needs no labels.

The result gets a random gradient whose covariance is the Hessian of the KL, or of the squared error where
there are no logits. For a layer's gradient g, an error e in its output then costs the mean of (g . e)^2.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.ptq.calibration import Batch
from lowprec.ptq.outputs import Outputs, run_batch

# It is shown a layer's name, inputs and output, and returns the function that is to get the gradient.
Probe = Callable[[str, tuple[Any, ...], torch.Tensor], Callable[[torch.Tensor], None]]


def _random_gradient(rows: torch.Tensor, are_logits: bool, generator: torch.Generator) -> torch.Tensor:
    signs = torch.empty_like(rows, dtype=torch.float32).bernoulli_(generator=generator).mul_(2).sub_(1)
    if are_logits:
        # Its covariance is diag(p) - p p^T, as for a sampled label, but no rare label makes it huge.
        probabilities = rows.detach().float().softmax(-1)
        signs *= probabilities.sqrt()
        signs -= probabilities.mul_(signs.sum(-1, keepdim=True))
    return signs.to(rows.dtype)


def _backward(outputs: Outputs, anchor: torch.Tensor, index: int) -> None:
    reached = [rows for rows in outputs.rows if rows.requires_grad]
    if not reached:
        raise ArgumentError("The model's result has no gradient; its forward must not detach or use no_grad.")
    gradients = [
        _random_gradient(
            rows, outputs.are_logits, torch.Generator(rows.device).manual_seed(index + 2**20 * at)
        )
        for at, rows in enumerate(reached)
    ]
    try:
        torch.autograd.grad(reached, anchor, gradients, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ArgumentError(f"The model has no backward pass for batch {index}: {error!r}") from error


def backpropagate(
    model: torch.nn.Module, layers: Mapping[str, torch.nn.Module], batch: Batch, index: int, probe: Probe
) -> None:
    """Run batch number `index` both ways. No parameter gets a gradient, and torch's seed is not used."""

    def watch(name: str, layer: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            receive = probe(name, (*args, *kwargs.values()), output)
        # Asking for the anchor's gradient runs the backward pass to every layer, frozen or not.
        output = output + anchor
        if output.requires_grad:
            output.register_hook(lambda gradient: None if gradient is None else receive(gradient))
        return output

    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
        anchor = torch.zeros((), device="cpu", requires_grad=True)
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, name), with_kwargs=True))
        _backward(run_batch(model, batch, index), anchor, index)
