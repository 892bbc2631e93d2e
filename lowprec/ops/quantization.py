"""`quantize`, and `silu_mul_quantize`, which fuses the activation before it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from lowprec import validation
from lowprec.backends import reference
from lowprec.binding import BindableQuantizer, parts_of
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import (
    Format,
    check_layout,
    check_scale_rule,
    check_width,
    parse_format,
    part_shapes,
    resolve_group_size,
    scale_shape,
)
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import Operand, QuantizeProblem, Quantizer, SiluMulQuantizer
from lowprec.ops import calls, limits
from lowprec.ops.library import needs_operator
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, Operator, example_values
from lowprec.platform import Target, pretended_target, real_target
from lowprec.tensor import QuantizedTensor, assemble
from lowprec.torch_shims import DynamicOutputShapeException

METHODS = ("nearest", "search")


class Request(NamedTuple):
    """How to quantize, checked, in the order of REQUEST_SCHEMA."""

    given: torch.Tensor | None
    format: str
    layout: str
    fp8_dtype: torch.dtype | None  # None: the real device's
    group_size: int | None
    gated: bool
    searches: bool = False
    scale_rule: str | None = None  # None: the format's default

    def shape(self, x: torch.Tensor) -> tuple[int, ...]:
        return _values_shape(x, self.gated)


REQUEST_SCHEMA = (
    "Tensor? scale, str? format, str? layout, ScalarType? fp8_dtype, int? group, bool? gated, "
    "bool? searches=False, str? scale_rule=None"
)


def _values_shape(x: torch.Tensor, gated: bool) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1])


def _check_method(method: str) -> None:
    if method == "gptq":
        raise ArgumentError(
            "method 'gptq' needs a layer's inputs; pass it to quantize_model, with calibration."
        )
    if method not in METHODS:
        raise ArgumentError(f"Unknown method {method!r}: {suggest(method, METHODS)}")


def _static(
    name: str, scale: validation.Scale | None, shape: tuple[int, ...], x: torch.Tensor
) -> torch.Tensor | None:
    return None if scale is None else validation.as_scale(name, scale, shape, x.device)


def _fp8_dtype(format: Format, given: torch.dtype | None, x: torch.Tensor) -> torch.dtype | None:
    if not format.spec.follows_chip:
        if given is not None:
            raise ArgumentError(f"fp8_dtype does not apply to {format.value}; leave it out.")
        return None
    if given is not None:
        validation.check_fp8_dtype("fp8_dtype", given)
        return given
    # A pretence is read here, where torch.compile can guard on it. A real device never changes.
    pretended = pretended_target(x.device)
    return None if pretended is None else pretended.fp8_dtype


def checked_request(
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
    gated: bool = False,
    prefix: str = "",
) -> Request:
    """`prefix` goes before a scale's name in messages."""
    format = parse_format(format)
    validation.check_float_tensor("x", x)
    check_layout(layout, format)
    _check_method(method)
    check_scale_rule(scale_rule, format)
    group_size = resolve_group_size(format, group_size)
    if gated and x.shape[-1] % 2:
        raise ArgumentError(
            f"x holds gate and up side by side, so its width must be even, not {x.shape[-1]}."
        )
    shape = _values_shape(x, gated)
    check_width(format, shape[-1])
    if not format.spec.takes_static_scale and (scale is not None or global_scale is not None):
        name = "global_scale" if scale is None else "scale"
        raise ArgumentError(f"{format.value} computes all its scales; leave {prefix}{name} out.")
    if format.spec.has_global_scale:
        if scale is not None:
            raise ArgumentError(
                f"{prefix}scale is for the FP8 formats; {format.value} takes {prefix}global_scale."
            )
        given = _static(f"{prefix}global_scale", global_scale, (), x)
    else:
        if global_scale is not None:
            raise ArgumentError(f"{prefix}global_scale is for nvfp4; {format.value} takes {prefix}scale.")
        given = _static(f"{prefix}scale", scale, scale_shape(format, shape, group_size), x)
    searches = method == "search" and format.spec.can_search
    fp8_dtype = _fp8_dtype(format, fp8_dtype, x)
    return Request(given, format.value, layout, fp8_dtype, group_size, gated, searches, scale_rule)


def _code_dtype(request: Request, target: Target) -> torch.dtype:
    spec = parse_format(request.format).spec
    return request.fp8_dtype or (target.fp8_dtype if spec.follows_chip else spec.element.dtypes[0])


def quantize_problem(target: Target, x: torch.Tensor, request: Request) -> QuantizeProblem:
    limits.check_matrix("x", request.shape(x), request.layout)
    return QuantizeProblem(
        device=x.device,
        target=target,
        dtype=x.dtype,
        result=Operand(
            parse_format(request.format), _code_dtype(request, target), request.layout, request.group_size
        ),
        k=request.shape(x)[-1],
        static=request.given is not None,
        gated=request.gated,
        searches=request.searches,
        scale_rule=request.scale_rule,
    )


def _bind(options: tuple[Any, ...], x: torch.Tensor, given: torch.Tensor | None) -> Callable[..., Any]:
    problem = quantize_problem(real_target(x.device), x, Request(given, *options))
    plan = plan_for(problem) if x.numel() else reference.quantize_plan(problem)
    bound = plan.bind(x, given) if isinstance(plan, BindableQuantizer) else None
    return bound.run if bound else lambda x, given: parts_of(plan(x, given))


def _parts(x: torch.Tensor, given: torch.Tensor | None, *options: Any) -> tuple[Any, ...]:
    tensors = (x, given)
    signature = (options, x.shape)
    bound = calls.find(signature, tensors) or calls.bind_and_keep(signature, _bind, options, tensors)
    return bound(*tensors)


def _call(x: torch.Tensor, *arguments: Any) -> QuantizedTensor:
    request = Request(*arguments)
    if needs_operator(x, request.given):
        data, scale, *rest = OPERATOR.overload(x, *request)
        global_scale = rest[0] if rest else None
    else:
        data, scale, global_scale = _parts(x, *request)
    format = parse_format(request.format)
    return assemble(
        data, scale, global_scale, format, request.layout, request.group_size, x.dtype, request.shape(x)
    )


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
    return _call(*_arguments(x, format, gated=True, **options))


def quantize_body(x: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    request = Request(*arguments)
    validation.check_scale_values("The given scale", request.given)
    return [part.contiguous() for part in _parts(x, *request) if part is not None]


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
        x.new_empty(data_shape, dtype=_code_dtype(request, real_target(x.device))),
        x.new_empty(scales, dtype=format.spec.scale_dtype),
    ]
    return [*parts, x.new_empty((), dtype=torch.float32)] if format.spec.has_global_scale else parts


def _problem(target: Target, x: torch.Tensor, *arguments: Any) -> QuantizeProblem:
    return quantize_problem(target, x, Request(*arguments))


def _examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    return (Example(format.value, (x, format)) for format in Format)


OPERATOR = Operator("quantize", f"(Tensor x, {REQUEST_SCHEMA}) -> Tensor[]", quantize_body, quantize_fake)
QUANTIZE = Operation(quantize, Quantizer, OPERATOR, _arguments, _problem, _examples)
SILU_MUL_QUANTIZE = Operation(
    silu_mul_quantize, SiluMulQuantizer, OPERATOR, partial(_arguments, gated=True), _problem, _examples
)
