"""A backward pass that raises, for an operator that has none."""

from typing import Any

import torch

from lowprec.errors import UnsupportedError
from lowprec.ops.library import define


def refuse(operator: str, message: str) -> None:
    """The operator's forward pass runs with gradients enabled, and its backward pass raises."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.shapes = [each.shape if isinstance(each, torch.Tensor) else None for each in inputs]

    def backward(ctx: Any, gradient: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            torch.ops.lowprec.refuse_gradient(gradient, shape, message) if needed else None
            for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(operator, backward, setup_context=remember)


def _raise(gradient: torch.Tensor, shape: list[int], message: str) -> torch.Tensor:
    raise UnsupportedError(message)


# torch.compile traces the backward pass with the forward one. As an operator, this raises only if it runs.
define(
    "refuse_gradient",
    "(Tensor gradient, SymInt[] shape, str message) -> Tensor",
    _raise,
    lambda gradient, shape, message: gradient.new_empty(shape),
)
