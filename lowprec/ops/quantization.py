"""quantize and dequantize."""

from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from lowprec import checks
from lowprec.backends import reference
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import FN, Format, parse_format, resolve_group_size, scale_shape
from lowprec.interfaces import DequantizeProblem, Operand, QuantizeProblem
from lowprec.layouts import LINEAR, check_layout
from lowprec.ops.library import define, is_traced
from lowprec.platform import Target, pretended_target, real_target
from lowprec.tensor import SCHEMA, QuantizedTensor, check_nvfp4_width, unflatten

METHODS = ("nearest",)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ArgumentError(f"Unknown method {method!r}: {suggest(method, METHODS)}")


def checked_request(
    x: torch.Tensor,
    format: Format | str,
    *,
    global_scale: checks.Scale | None = None,
    scale: checks.Scale | None = None,
    layout: str = LINEAR,
    fp8_dtype: torch.dtype | None = None,
    group_size: int | None = None,
    method: str = "nearest",
    prefix: str = "",
) -> tuple[Any, ...]:
    """The arguments of `run_quantize` after x. `prefix` goes before a scale's name in messages."""
    format = parse_format(format)
    checks.check_float_tensor("x", x)
    check_layout(layout, format)
    check_method(method)
    group_size = resolve_group_size(format, group_size)
    given = None
    if format is Format.NVFP4:
        check_nvfp4_width(x.shape[-1])
        if scale is not None:
            raise ArgumentError(f"{prefix}scale is for the FP8 formats; nvfp4 takes {prefix}global_scale.")
        if fp8_dtype is not None:
            raise ArgumentError("fp8_dtype does not apply to nvfp4; leave it out.")
        if global_scale is not None:
            given = checks.as_scale(f"{prefix}global_scale", global_scale, (), x.device)
    else:
        if global_scale is not None:
            raise ArgumentError(f"{prefix}global_scale is for nvfp4; {format.value} takes {prefix}scale.")
        if scale is not None:
            given = checks.as_scale(
                f"{prefix}scale", scale, scale_shape(format, x.shape, group_size), x.device
            )
        # A pretence is read here, where torch.compile can guard on it. A real device never changes.
        if fp8_dtype is not None:
            checks.check_fp8_dtype("fp8_dtype", fp8_dtype)
        elif (pretended := pretended_target(x.device)) is not None:
            fp8_dtype = pretended.fp8_dtype
    return given, format.value, layout, fp8_dtype, group_size


def quantize_problem(
    target: Target,
    x: torch.Tensor,
    given: torch.Tensor | None,
    format: str,
    layout: str,
    fp8_dtype: torch.dtype | None,
    group_size: int | None,
) -> QuantizeProblem:
    stored = torch.uint8 if format == Format.NVFP4 else fp8_dtype or target.fp8_dtype
    result = Operand(parse_format(format), stored, layout, group_size)
    return QuantizeProblem(x.device, target, x.dtype, result, x.shape[-1], given is not None)


def run_quantize(x: torch.Tensor, given: torch.Tensor | None, *request: Any) -> QuantizedTensor:
    problem = quantize_problem(real_target(x.device), x, given, *request)
    plan = plan_for(problem) if x.numel() else reference.ReferenceQuantizer().plan(problem)
    return plan(x, given)


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    global_scale: checks.Scale | None = None,
    scale: checks.Scale | None = None,
    layout: str = LINEAR,
    fp8_dtype: torch.dtype | None = None,
    group_size: int | None = None,
    method: str = "nearest",
) -> QuantizedTensor:
    """Quantize `x` along its last dimension. The result is detached, and shares no memory with the arguments.

    Scales are computed from `x` unless given: `global_scale` for NVFP4, `scale` for FP8.
    """
    request = checked_request(
        x,
        format,
        global_scale=global_scale,
        scale=scale,
        layout=layout,
        fp8_dtype=fp8_dtype,
        group_size=group_size,
        method=method,
    )
    x = x.detach()
    if not is_traced(x):
        return run_quantize(x, *request)
    parts = torch.ops.lowprec.quantize(x, *request)
    _, format, layout, _, group_size = request
    return unflatten(
        (parts[0], parts[1], parts[2] if len(parts) > 2 else None, format, layout, group_size), x.dtype
    )


def _quantize_body(x: torch.Tensor, given: torch.Tensor | None, *request: Any) -> list[torch.Tensor]:
    checks.check_scale_values("The given scale", given)
    q = run_quantize(x, given, *request)
    return [part.contiguous() for part in (q.data, q.scale, q.global_scale) if part is not None]


def _quantize_fake(x: torch.Tensor, *request: Any) -> list[torch.Tensor]:
    format, stored, _, group_size = quantize_problem(real_target(x.device), x, *request).result
    assert format is not None
    scales = scale_shape(format, x.shape, group_size)
    if format is Format.FP8_BLOCK and not isinstance(scales[-2], int):
        # torch would compile once for one block of rows and again for several. It asks nothing of an
        # opaque size, which it allows under fullgraph.
        with suppress(DynamicOutputShapeException):
            scales = (*scales[:-2], torch.library.get_ctx().new_dynamic_size(), scales[-1])
    if format is not Format.NVFP4:
        return [x.new_empty(x.shape, dtype=stored), x.new_empty(scales, dtype=torch.float32)]
    data = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=stored)
    return [data, x.new_empty(scales, dtype=FN), x.new_empty((), dtype=torch.float32)]


def dequantize_problem(target: Target, q: QuantizedTensor, dtype: torch.dtype) -> DequantizeProblem:
    return DequantizeProblem(q.device, target, Operand.of(q), dtype)


def _dequantize_body(*arguments: Any) -> torch.Tensor:
    q = unflatten(arguments[:-1], dtype=arguments[-1])
    if q.data.numel() == 0:
        return _dequantize_fake(*arguments)
    return plan_for(dequantize_problem(real_target(q.device), q, q.dtype))(q).contiguous()


def _dequantize_fake(*arguments: Any) -> torch.Tensor:
    q = unflatten(arguments[:-1], dtype=arguments[-1])
    return q.data.new_empty(q.shape, dtype=q.dtype)


define(
    "quantize",
    "(Tensor x, Tensor? scale, str format, str layout, ScalarType? fp8_dtype, int? group) -> Tensor[]",
    _quantize_body,
    _quantize_fake,
)
define(
    "dequantize", f"({SCHEMA.format('q')}, ScalarType dtype) -> Tensor", _dequantize_body, _dequantize_fake
)
