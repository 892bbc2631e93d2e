"""`rms_norm_quantize`: an RMS norm, its residual and the quantize after it, in one pass."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, overload

import torch

from lowprec import validation
from lowprec.backends import reference
from lowprec.binding import BindableNorm, are_views, parts_of
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.interfaces import NormProblem, NormQuantizer
from lowprec.ops import calls
from lowprec.ops.library import as_results, needs_operator
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, Operator, example_values
from lowprec.ops.quantization import quantize_fake
from lowprec.ops.quantize_requests import (
    GIVEN_SCALE,
    REQUEST_SCHEMA,
    Request,
    checked_request,
    quantize_problem,
)
from lowprec.platform import Target, real_target
from lowprec.tensor import QuantizedTensor


def _check_residual(x: torch.Tensor, residual: torch.Tensor) -> None:
    validation.check_float_tensor("residual", residual)
    validation.check_device("residual", residual.device, "x", x.device)
    if residual.shape != x.shape or residual.dtype != x.dtype:
        raise ArgumentError(
            f"residual is {residual.dtype} {tuple(residual.shape)}, but x is {x.dtype} {tuple(x.shape)}."
        )


def _arguments(
    x: Any, weight: Any, format: Any, *, eps: Any, residual: Any, **options: Any
) -> tuple[Any, ...]:
    request = checked_request(x, format, gated=False, activation="silu", prefix="", **options)
    validation.check_float_tensor("weight", weight)
    validation.check_device("weight", weight.device, "x", x.device)
    if weight.shape != x.shape[-1:]:
        raise ArgumentError(f"weight has shape {tuple(weight.shape)}, but x needs {tuple(x.shape[-1:])}.")
    if isinstance(eps, bool) or not isinstance(eps, (int, float, Real)) or eps < 0 or not eps < math.inf:
        raise ArgumentError(f"eps must be a finite number that is not negative, not {eps!r}.")
    if residual is not None:
        _check_residual(x, residual)
    return x.detach(), weight.detach(), None if residual is None else residual.detach(), float(eps), *request


def _problem(target: Target, x: Any, weight: Any, residual: Any, eps: float, *request: Any) -> NormProblem:
    return NormProblem(quantize_problem(target, x, Request(*request)), weight.dtype, residual is not None)


def _bind(options: tuple[Any, ...], *tensors: Any) -> Callable[..., tuple[Any, ...]]:
    """A bound call gives the result's three parts, and the sum."""
    x, weight, residual, given = tensors
    eps, *request = options
    problem = _problem(real_target(x.device), x, weight, residual, eps, given, *request)
    plan = plan_for(problem) if x.numel() else reference.norm_plan(problem)
    if isinstance(plan, BindableNorm) and are_views(readable := plan.readable(*tensors), tensors):
        return calls.with_scales_checked(plan.bind_readable(*readable, eps)[0], GIVEN_SCALE, given)

    def run(x: Any, weight: Any, residual: Any, given: Any) -> tuple[Any, ...]:
        q, summed = plan(x, weight, residual, given, eps)
        return *parts_of(q), summed

    return calls.with_scales_checked(run, GIVEN_SCALE, given)


def _body(x: Any, weight: Any, residual: Any, eps: float, given: Any, *request: Any) -> list[torch.Tensor]:
    return as_results(calls.run(_bind, (eps, *request), (x, weight, residual, given)))


_without_dispatcher = calls.shortcut(_bind)


def _shortcut(x: Any, weight: Any, residual: Any, eps: float, given: Any, *request: Any) -> Any:
    parts = _without_dispatcher((eps, *request), x, weight, residual, given)
    return parts and as_results(parts)


def _fake(x: Any, weight: Any, residual: Any, eps: float, *request: Any) -> list[torch.Tensor]:
    parts = quantize_fake(x, *request)
    return parts if residual is None else [*parts, x.new_empty(x.shape)]


@overload
def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: Format | str,
    *,
    eps: float,
    residual: None = None,
    **options: Any,
) -> QuantizedTensor: ...


@overload
def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: Format | str,
    *,
    eps: float,
    residual: torch.Tensor,
    **options: Any,
) -> tuple[QuantizedTensor, torch.Tensor]: ...


def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: Format | str,
    *,
    eps: float,
    residual: torch.Tensor | None = None,
    **options: Any,
) -> QuantizedTensor | tuple[QuantizedTensor, torch.Tensor]:
    """`quantize(rms_norm(x) * weight, format, **options)`, rounded to x's dtype before and after the weight.

    With `residual`, it normalizes `x + residual`, and returns that sum too. No argument is written to.
    """
    arguments = _arguments(x, weight, format, eps=eps, residual=residual, **options)
    if residual is not None and torch.is_grad_enabled() and (x.requires_grad or residual.requires_grad):
        # The sum is the model's residual stream, so it must not lose its gradient.
        summed = x + residual
        return rms_norm_quantize(summed, weight, format, eps=eps, **options), summed
    parts = _OPERATOR.overload(*arguments) if needs_operator(*arguments[:5]) else _body(*arguments)
    request = Request(*arguments[4:])
    return request.result(x, *parts) if residual is None else (request.result(x, *parts[:-1]), parts[-1])


def _examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    weight = example_values(device, EXAMPLE_SIDE)
    return (Example(format.value, (x, weight, format), {"eps": 1e-6}) for format in Format)


_OPERATOR = Operator(
    "rms_norm_quantize",
    f"(Tensor x, Tensor weight, Tensor? residual, float eps, {REQUEST_SCHEMA}) -> Tensor[]",
    _body,
    _fake,
    _shortcut,
)
RMS_NORM_QUANTIZE = Operation(rms_norm_quantize, NormQuantizer, _OPERATOR, _arguments, _problem, _examples)
