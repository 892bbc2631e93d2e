"""`quantize`, alone or fused with the gated activation before it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from lowprec import validation
from lowprec.activations import GELUS
from lowprec.backends import reference
from lowprec.binding import BindableQuantizer, parts_of
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import (
    Format,
    parse_format,
    part_shapes,
)
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import GeluMulQuantizer, QuantizeProblem, Quantizer, SiluMulQuantizer
from lowprec.ops import calls
from lowprec.ops.library import as_results, needs_operator
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, Operator, example_values
from lowprec.ops.quantize_requests import (
    GIVEN_SCALE,
    REQUEST_SCHEMA,
    Request,
    checked_request,
    code_dtype_for,
    quantize_problem,
)
from lowprec.platform import Target, real_target
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import DynamicOutputShapeException


def _bind(options: tuple[Any, ...], x: torch.Tensor, given: torch.Tensor | None) -> Callable[..., Any]:
    problem = quantize_problem(real_target(x.device), x, Request(given, *options))
    plan = plan_for(problem) if x.numel() else reference.quantize_plan(problem)
    bound = plan.bind(x, given) if isinstance(plan, BindableQuantizer) else None
    run = bound.run if bound else lambda x, given: parts_of(plan(x, given))
    return calls.with_scales_checked(run, GIVEN_SCALE, given)


def _call(x: torch.Tensor, *arguments: Any) -> QuantizedTensor:
    request = Request(*arguments)
    if needs_operator(x, request.given):
        data, scale, *rest = OPERATOR.overload(x, *request)
        global_scale = rest[0] if rest else None
    else:
        data, scale, global_scale = calls.run(_bind, request[1:], (x, request.given))
    return request.result(x, data, scale, global_scale)


def _arguments(x: torch.Tensor, format: Format | str, **options: Any) -> tuple[Any, ...]:
    request = checked_request(x, format, prefix="", **options)
    return x.detach(), *request


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    global_scale: validation.Scale | None = None,
    scale: validation.Scale | None = None,
    layout: str = LINEAR,
    fp8_dtype: torch.dtype | None = None,
    group_size: int | None = None,
    method: str = "nearest",
    scale_rule: str | None = None,
) -> QuantizedTensor:
    """Quantize `x` along its last dimension. The result is detached, and shares no memory with the arguments.

    Scales are computed from `x` unless given: `global_scale` for NVFP4, `scale` for FP8. With
    `method="search"`, each NVFP4 or MX block gets the nearby scale with the least squared error.
    `scale_rule` rounds an MX scale: "floor", "even" (MXFP4's default) or "rceil" (MXFP8's).
    """
    arguments = _arguments(
        x,
        format,
        global_scale=global_scale,
        scale=scale,
        layout=layout,
        fp8_dtype=fp8_dtype,
        group_size=group_size,
        method=method,
        scale_rule=scale_rule,
    )
    return _call(*arguments)


def silu_mul_quantize(x: torch.Tensor, format: Format | str, **options: Any) -> QuantizedTensor:
    """`quantize(silu(x[..., :K]) * x[..., K:], format, **options)`, with no tensor in between.

    The product is computed in float32 and rounded once to x's dtype.
    """
    return _call(*_arguments(x, format, gated=True, activation="silu", **options))


def _gelu_arguments(
    x: torch.Tensor, format: Format | str, *, approximate: str, **options: Any
) -> tuple[Any, ...]:
    if not isinstance(approximate, str) or approximate not in GELUS:
        raise ArgumentError(f"Unknown approximate {approximate!r}: {suggest(approximate, GELUS)}")
    return _arguments(x, format, gated=True, activation=GELUS[approximate], **options)


def gelu_mul_quantize(
    x: torch.Tensor, format: Format | str, *, approximate: str = "none", **options: Any
) -> QuantizedTensor:
    """As `silu_mul_quantize`, with torch's GELU. `approximate` is "none" or "tanh"."""
    return _call(*_gelu_arguments(x, format, approximate=approximate, **options))


def quantize_body(x: torch.Tensor, given: torch.Tensor | None, *options: Any) -> list[torch.Tensor]:
    return as_results(calls.run(_bind, options, (x, given)))


_without_dispatcher = calls.shortcut(_bind)


def _shortcut(x: torch.Tensor, given: torch.Tensor | None, *options: Any) -> list[torch.Tensor] | None:
    parts = _without_dispatcher(options, x, given)
    return parts and as_results(parts)


def quantize_fake(x: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    request = Request(*arguments)
    format = parse_format(request.format)
    data_shape, scales = part_shapes(format, request.shape(x), request.layout, request.group_size)
    if (format.spec.block_rows or 1) > 1 and not isinstance(scales[-2], int):
        # torch would compile once for one block of rows and again for several. It asks nothing of an
        # opaque size, which it allows under fullgraph.
        with suppress(DynamicOutputShapeException):
            scales = (*scales[:-2], torch.library.get_ctx().new_dynamic_size(), scales[-1])
    parts = [
        x.new_empty(data_shape, dtype=code_dtype_for(request, real_target(x.device))),
        x.new_empty(scales, dtype=format.spec.scale_dtype),
    ]
    return [*parts, x.new_empty((), dtype=torch.float32)] if format.spec.has_global_scale else parts


def _problem(target: Target, x: torch.Tensor, *arguments: Any) -> QuantizeProblem:
    return quantize_problem(target, x, Request(*arguments))


def _examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    return (Example(format.value, (x, format)) for format in Format)


OPERATOR = Operator(
    "quantize", f"(Tensor x, {REQUEST_SCHEMA}) -> Tensor[]", quantize_body, quantize_fake, _shortcut
)
QUANTIZE = Operation(quantize, Quantizer, OPERATOR, _arguments, _problem, _examples)
SILU_MUL_QUANTIZE = Operation(
    silu_mul_quantize, SiluMulQuantizer, OPERATOR, partial(_arguments, gated=True), _problem, _examples
)
GELU_MUL_QUANTIZE = Operation(
    gelu_mul_quantize, GeluMulQuantizer, OPERATOR, _gelu_arguments, _problem, _examples
)
