"""Checking how a tensor is to be quantized, and describing that to dispatch."""

from typing import NamedTuple

import torch

from lowprec import validation
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import (
    Format,
    check_layout,
    check_scale_rule,
    check_width,
    parse_format,
    resolve_group_size,
    scale_shape,
)
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import Operand, QuantizeProblem
from lowprec.ops import limits
from lowprec.platform import Target, pretended_target
from lowprec.tensor import QuantizedTensor, assemble

METHODS = ("nearest", "search")
# A quantizer's bound call takes it last.
GIVEN_SCALE = {-1: "The given scale"}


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
    activation: str = "silu"

    def shape(self, x: torch.Tensor) -> tuple[int, ...]:
        return _values_shape(x, self.gated)

    def result(
        self,
        x: torch.Tensor,
        data: torch.Tensor,
        scale: torch.Tensor,
        global_scale: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        format = parse_format(self.format)
        return assemble(
            data, scale, global_scale, format, self.layout, self.group_size, x.dtype, self.shape(x)
        )


REQUEST_SCHEMA = (
    "Tensor? scale, str? format, str? layout, ScalarType? fp8_dtype, int? group, bool? gated, "
    "bool? searches=False, str? scale_rule=None, str activation='silu'"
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
    activation: str = "silu",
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
    return Request(
        given, format.value, layout, fp8_dtype, group_size, gated, searches, scale_rule, activation
    )


def code_dtype_for(request: Request, target: Target) -> torch.dtype:
    spec = parse_format(request.format).spec
    return request.fp8_dtype or (target.fp8_dtype if spec.follows_chip else spec.element.dtypes[0])


def quantize_problem(target: Target, x: torch.Tensor, request: Request) -> QuantizeProblem:
    limits.check_matrix("x", request.shape(x), request.layout)
    return QuantizeProblem(
        device=x.device,
        target=target,
        dtype=x.dtype,
        result=Operand(
            parse_format(request.format), code_dtype_for(request, target), request.layout, request.group_size
        ),
        k=request.shape(x)[-1],
        static=request.given is not None,
        gated=request.gated,
        searches=request.searches,
        scale_rule=request.scale_rule,
        activation=request.activation,
    )
