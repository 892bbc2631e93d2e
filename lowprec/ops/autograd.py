"""Backward passes. A product's reaches the bias, and an input that was not quantized; the rest raise."""

from typing import Any

import torch

from lowprec.errors import UnsupportedError
from lowprec.ops.library import define
from lowprec.tensor import PARTS, unflatten

# Both product operators take (bias, out_dtype, *w, *a). For `linear`, *a is x, its scale, its format, ...
_INPUT = 2 + PARTS
_WEIGHT_TENSORS = 3


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    bias, w, x = inputs[0], inputs[2:_INPUT], inputs[_INPUT]
    if x.requires_grad:
        ctx.save_for_backward(*w[:_WEIGHT_TENSORS])
    ctx.weight_facts, ctx.input_dtype, ctx.input_format = w[_WEIGHT_TENSORS:], x.dtype, inputs[_INPUT + 2]
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    results: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        shape, dtype = ctx.bias
        results[0] = gradient.float().sum_to_size(shape).to(dtype)
    if ctx.needs_input_grad[_INPUT]:
        dtype = ctx.input_dtype
        w = unflatten((*ctx.saved_tensors, *ctx.weight_facts), dtype)
        if ctx.input_format is None:
            results[_INPUT] = gradient.to(dtype) @ w.dequantize(dtype)
        else:
            results[_INPUT] = torch.ops.lowprec.refuse_gradient(
                gradient,
                (*gradient.shape[:-1], w.shape[-1]),
                f"No gradient passes through activations quantized to {ctx.input_format}. To train through "
                "this layer, use a recipe with 16-bit activations, such as nvfp4_w4a16 or fp8_w8a16.",
            )
    return tuple(results)


def register(operator: str) -> None:
    torch.library.register_autograd(operator, _backward, setup_context=_remember)


def refuse(operator: str, message: str) -> None:
    """The operator's forward pass runs with gradients enabled, and its backward pass raises."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.shapes = [each.shape if isinstance(each, torch.Tensor) else None for each in inputs]

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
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
