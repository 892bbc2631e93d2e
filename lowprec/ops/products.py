"""scaled_mm and linear."""

import math
from typing import Any

import torch

from lowprec import checks
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError
from lowprec.formats import FP8_BLOCK, Format, parse_format
from lowprec.interfaces import MMProblem, Operand, row_bucket
from lowprec.layouts import LINEAR
from lowprec.ops import gradients
from lowprec.ops.library import define, is_traced
from lowprec.ops.quantization import checked_request, run_quantize
from lowprec.platform import Target, real_target
from lowprec.tensor import PARTS, SCHEMA, QuantizedTensor, flatten, unflatten

_UNQUANTIZED = (None, None, None, None, None)


def check_operands(
    name: str, a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None
) -> None:
    if not isinstance(w, QuantizedTensor):
        raise ArgumentError(
            f"w must be a QuantizedTensor, not {type(w).__name__}; call lowprec.quantize first."
        )
    if not isinstance(a, QuantizedTensor):
        checks.check_float_tensor(name, a)
    a_shape, w_shape = a.shape, w.shape
    if len(w_shape) not in (2, 3):
        raise ArgumentError(f"w must have shape [N, K] or [B, N, K], not {tuple(w_shape)}.")
    batched = len(w_shape) == 3
    if a_shape[-1] != w_shape[-1] or (batched and (len(a_shape) != 3 or a_shape[0] != w_shape[0])):
        rule = "[B, M, K] and [B, N, K]" if batched else "[..., K] and [N, K]"
        raise ArgumentError(f"{name} has shape {tuple(a_shape)} and w {tuple(w_shape)}; they must be {rule}.")
    checks.check_device(name, a.device, "w", w.device)
    if bias is not None:
        checks.check_float_tensor("bias", bias)
        checks.check_device("bias", bias.device, "w", w.device)
        if bias.shape != w_shape[-2:-1] and not (batched and bias.shape == (w_shape[0], 1, w_shape[1])):
            allowed = f"({w_shape[-2]},)" + (f" or {(w_shape[0], 1, w_shape[1])}" if batched else "")
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, but w needs {allowed}.")


def as_matrix(a: torch.Tensor | QuantizedTensor, w: QuantizedTensor) -> torch.Tensor | QuantizedTensor:
    """`a` with w's rank, and with scales that never span rows unless they span all."""
    flat = w.data.ndim == 2
    if isinstance(a, torch.Tensor):
        return a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) if flat and a.ndim != 2 else a
    data, scale, global_scale, format = a.data, a.scale, a.global_scale, a.format
    if format is Format.FP8_BLOCK:
        rows = math.prod(data.shape[-2:-1])
        scale, format = scale.repeat_interleave(FP8_BLOCK, -2)[..., :rows, :], Format.FP8_GROUP
    if flat and data.ndim != 2:
        rows = math.prod(data.shape[:-1])
        data = data.reshape(rows, data.shape[-1])
        if format is not Format.FP8_TENSOR and a.layout == LINEAR:
            scale = scale.reshape(rows, scale.shape[-1])
        if global_scale is not None and global_scale.ndim:
            global_scale = global_scale.reshape(rows, 1)
    return QuantizedTensor(data, scale, global_scale, format, a.layout, a.group_size, a.dtype)


def mm_problem(
    target: Target,
    a: Operand,
    rows: int,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> MMProblem:
    shape = w.shape
    sizes = (shape[-2], shape[-1], None if bias is None else bias.dtype, out_dtype, len(shape) == 3)
    return MMProblem(w.device, target, a, Operand.of(w), *sizes, row_bucket(rows))


def _run_product(
    a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    shape = (*a.shape[:-1], w.shape[-2])
    if 0 in shape or w.data.shape[-1] == 0:
        out = w.data.new_zeros(shape, dtype=out_dtype)
        return out if bias is None else out.copy_(bias)
    a = as_matrix(a, w)
    out = plan_for(mm_problem(real_target(w.device), Operand.of(a), a.shape[-2], w, bias, out_dtype))(
        a, w, bias
    )
    return out if out.ndim == len(shape) else out.view(shape)


def _needs_operator(values: torch.Tensor, bias: torch.Tensor | None) -> bool:
    trains = torch.is_grad_enabled() and (values.requires_grad or (bias is not None and bias.requires_grad))
    return trains or is_traced(values)


def resolve_out_dtype(a: torch.Tensor | QuantizedTensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        checks.check_float_dtype("out_dtype", out_dtype)
    return out_dtype or a.dtype


def scaled_mm(
    a: torch.Tensor | QuantizedTensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`a @ w.T + bias`, summed in float32 and rounded to `out_dtype` (by default, what `a` has or had)."""
    check_operands("a", a, w, bias)
    out_dtype = resolve_out_dtype(a, out_dtype)
    if isinstance(a, QuantizedTensor):
        if _needs_operator(a.data, bias):
            return torch.ops.lowprec.scaled_mm(bias, out_dtype, *flatten(w), *flatten(a))
    elif _needs_operator(a, bias):
        return torch.ops.lowprec.linear(bias, out_dtype, *flatten(w), a, *_UNQUANTIZED)
    return _run_product(a, w, bias, out_dtype)


def activation_request(
    x: torch.Tensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    activations: Format | str | None,
    input_scale: checks.Scale | None,
    input_global_scale: checks.Scale | None,
) -> tuple[Any, ...] | None:
    """Check the arguments of `linear`, and say how it quantizes x: in w's FP8 type and groups."""
    checks.check_float_tensor("x", x)
    check_operands("x", x, w, bias)
    if activations is None:
        if input_scale is not None or input_global_scale is not None:
            raise ArgumentError(
                "input_scale and input_global_scale need a format in activations, which is None."
            )
        return None
    format = parse_format(activations)
    both_fp8 = format is not Format.NVFP4 and w.format is not Format.NVFP4
    return checked_request(
        x,
        format,
        global_scale=input_global_scale,
        scale=input_scale,
        fp8_dtype=w.data.dtype if both_fp8 else None,
        group_size=w.group_size if both_fp8 and format is Format.FP8_GROUP else None,
        prefix="input_",
    )


def linear(
    x: torch.Tensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    activations: Format | str | None = None,
    input_scale: checks.Scale | None = None,
    input_global_scale: checks.Scale | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias` in x's dtype, after quantizing x to the format `activations` unless that is None."""
    request = activation_request(x, w, bias, activations, input_scale, input_global_scale)
    if _needs_operator(x, bias):
        return torch.ops.lowprec.linear(bias, x.dtype, *flatten(w), x, *(request or _UNQUANTIZED))
    return _run_product(x if request is None else run_quantize(x, *request), w, bias, x.dtype)


def _scaled_mm_body(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    return _run_product(
        unflatten(rest[PARTS:], out_dtype), unflatten(rest[:PARTS], out_dtype), bias, out_dtype
    )


def _linear_body(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    x, given, format, *options = rest[PARTS:]
    checks.check_scale_values("The input's scale", given)
    a = x if format is None else run_quantize(x, given, format, *options)
    return _run_product(a, unflatten(rest[:PARTS], out_dtype), bias, out_dtype)


def _product_fake(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    w, a = unflatten(rest[:PARTS], out_dtype), rest[PARTS]
    return a.new_empty((*a.shape[:-1], w.shape[-2]), dtype=out_dtype)


_SHARED = f"Tensor? bias, ScalarType out_dtype, {SCHEMA.format('w')}"
_REQUEST = "Tensor? scale, str? format, str? layout, ScalarType? fp8_dtype, int? group"
define("scaled_mm", f"({_SHARED}, {SCHEMA.format('a')}) -> Tensor", _scaled_mm_body, _product_fake)
define("linear", f"({_SHARED}, Tensor x, {_REQUEST}) -> Tensor", _linear_body, _product_fake)
gradients.register("lowprec::scaled_mm")
gradients.register("lowprec::linear")
