"""quantize and silu_mul_quantize."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from lowprec import validation
from lowprec.backends import reference
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import (
    FN,
    Format,
    check_layout,
    check_width,
    parse_format,
    part_shapes,
    resolve_group_size,
    scale_shape,
)
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import Operand, QuantizeProblem
from lowprec.ops import limits
from lowprec.ops.library import define, is_traced
from lowprec.platform import Target, pretended_target, real_target
from lowprec.tensor import QuantizedTensor, nvfp4_tensor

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

    def shape(self, x: torch.Tensor) -> tuple[int, ...]:
        return _values_shape(x, self.gated)


REQUEST_SCHEMA = (
    "Tensor? scale, str? format, str? layout, ScalarType? fp8_dtype, int? group, bool? gated, "
    "bool? searches=False"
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
    gated: bool = False,
    prefix: str = "",
) -> Request:
    """`prefix` goes before a scale's name in messages."""
    format = parse_format(format)
    validation.check_float_tensor("x", x)
    check_layout(layout, format)
    _check_method(method)
    group_size = resolve_group_size(format, group_size)
    if gated and x.shape[-1] % 2:
        raise ArgumentError(
            f"x holds gate and up side by side, so its width must be even, not {x.shape[-1]}."
        )
    shape, given = _values_shape(x, gated), None
    if format is Format.NVFP4:
        check_width(format, shape[-1])
        if scale is not None:
            raise ArgumentError(f"{prefix}scale is for the FP8 formats; nvfp4 takes {prefix}global_scale.")
        if fp8_dtype is not None:
            raise ArgumentError("fp8_dtype does not apply to nvfp4; leave it out.")
        if global_scale is not None:
            given = validation.as_scale(f"{prefix}global_scale", global_scale, (), x.device)
    else:
        if global_scale is not None:
            raise ArgumentError(f"{prefix}global_scale is for nvfp4; {format.value} takes {prefix}scale.")
        if scale is not None:
            given = validation.as_scale(
                f"{prefix}scale", scale, scale_shape(format, shape, group_size), x.device
            )
        # A pretence is read here, where torch.compile can guard on it. A real device never changes.
        if fp8_dtype is not None:
            validation.check_fp8_dtype("fp8_dtype", fp8_dtype)
        elif (pretended := pretended_target(x.device)) is not None:
            fp8_dtype = pretended.fp8_dtype
    return Request(
        given,
        format.value,
        layout,
        fp8_dtype,
        group_size,
        gated,
        method == "search" and format is Format.NVFP4,
    )


def quantize_problem(target: Target, x: torch.Tensor, request: Request) -> QuantizeProblem:
    given, format, layout, fp8_dtype, group_size, gated, searches = request
    if x.numel() > limits.WIDEST_TILED:
        limits.check_matrix("x", request.shape(x), layout)
    stored = torch.uint8 if format == Format.NVFP4 else fp8_dtype or target.fp8_dtype
    result = Operand(parse_format(format), stored, layout, group_size)
    return QuantizeProblem(
        x.device, target, x.dtype, result, request.shape(x)[-1], given is not None, gated, searches=searches
    )


def run_quantize(x: torch.Tensor, request: Request) -> QuantizedTensor:
    problem = quantize_problem(real_target(x.device), x, request)
    plan = plan_for(problem) if x.numel() else reference.quantize_plan(problem)
    return plan(x, request.given)


def _call(x: torch.Tensor, request: Request) -> QuantizedTensor:
    x = x.detach()
    if not is_traced(x):
        return run_quantize(x, request)
    data, scale, *rest = torch.ops.lowprec.quantize(x, *request)
    if request.format == "nvfp4":
        return nvfp4_tensor(data, scale, rest[0], request.layout, request.shape(x), x.dtype)
    return QuantizedTensor(
        data, scale, None, parse_format(request.format), LINEAR, request.group_size, x.dtype
    )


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
) -> QuantizedTensor:
    """Quantize `x` along its last dimension. The result is detached, and shares no memory with the arguments.

    Scales are computed from `x` unless given: `global_scale` for NVFP4, `scale` for FP8. With
    `method="search"`, each NVFP4 block gets the nearby scale with the least squared error.
    """
    options: dict[str, Any] = {
        "layout": layout,
        "fp8_dtype": fp8_dtype,
        "group_size": group_size,
        "method": method,
    }
    return _call(x, checked_request(x, format, global_scale=global_scale, scale=scale, **options))


def silu_mul_quantize(x: torch.Tensor, format: Format | str, **options: Any) -> QuantizedTensor:
    """`quantize(silu(x[..., :K]) * x[..., K:], format, **options)`, with no tensor in between.

    The product is computed in float32 and rounded once to x's dtype.
    """
    return _call(x, checked_request(x, format, gated=True, prefix="", **options))


def quantize_body(x: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    request = Request(*arguments)
    validation.check_scale_values("The given scale", request.given)
    q = run_quantize(x, request)
    return [part.contiguous() for part in (q.data, q.scale, q.global_scale) if part is not None]


def quantize_fake(x: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    request = Request(*arguments)
    format, shape = parse_format(request.format), request.shape(x)
    if format is Format.NVFP4:
        shapes = (*part_shapes(format, shape, request.layout), ())
        return [
            x.new_empty(size, dtype=dtype)
            for size, dtype in zip(shapes, (torch.uint8, FN, torch.float32), strict=True)
        ]
    scales = scale_shape(format, shape, request.group_size)
    if format is Format.FP8_BLOCK and not isinstance(scales[-2], int):
        # torch would compile once for one block of rows and again for several. It asks nothing of an
        # opaque size, which it allows under fullgraph.
        with suppress(DynamicOutputShapeException):
            scales = (*scales[:-2], torch.library.get_ctx().new_dynamic_size(), scales[-1])
    stored = request.fp8_dtype or real_target(x.device).fp8_dtype
    return [x.new_empty(shape, dtype=stored), x.new_empty(scales, dtype=torch.float32)]


define("quantize", f"(Tensor x, {REQUEST_SCHEMA}) -> Tensor[]", quantize_body, quantize_fake)
