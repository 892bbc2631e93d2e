"""scaled_mm and linear."""

import math
from dataclasses import replace
from typing import Any

import torch

from lowprec import validation
from lowprec.dispatch import UNFUSED, plan_for
from lowprec.errors import ArgumentError
from lowprec.formats import Format, parse_format
from lowprec.formats.layouts import AITER_TILES, LINEAR, SWIZZLED
from lowprec.interfaces import MMProblem, Operand, row_bucket
from lowprec.ops import autograd, limits
from lowprec.ops.library import define, needs_operator
from lowprec.ops.quantization import REQUEST_SCHEMA, Request, checked_request, quantize_problem
from lowprec.platform import Target, real_target
from lowprec.tensor import (
    PARTS,
    SCHEMA,
    QuantizedTensor,
    check_weight,
    flatten,
    rearranged,
    unflatten,
    with_row_scales,
)

_UNQUANTIZED = (None,) * len(Request._fields)


def check_operands(
    name: str, a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None
) -> None:
    check_weight(w)
    if not isinstance(a, QuantizedTensor):
        validation.check_float_tensor(name, a)
    a_shape, w_shape = a.shape, w.shape
    if len(w_shape) not in (2, 3):
        raise ArgumentError(f"w must have shape [N, K] or [B, N, K], not {tuple(w_shape)}.")
    batched = len(w_shape) == 3
    if a_shape[-1] != w_shape[-1] or (batched and (len(a_shape) != 3 or a_shape[0] != w_shape[0])):
        rule = "[B, M, K] and [B, N, K]" if batched else "[..., K] and [N, K]"
        raise ArgumentError(f"{name} has shape {tuple(a_shape)} and w {tuple(w_shape)}; they must be {rule}.")
    validation.check_device(name, a.device, "w", w.device)
    if bias is not None:
        validation.check_float_tensor("bias", bias)
        validation.check_device("bias", bias.device, "w", w.device)
        if bias.shape != w_shape[-2:-1] and not (batched and bias.shape == (w_shape[0], 1, w_shape[1])):
            allowed = f"({w_shape[-2]},)" + (f" or {(w_shape[0], 1, w_shape[1])}" if batched else "")
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, but w needs {allowed}.")


def as_matrix(a: Any, w: QuantizedTensor) -> Any:
    """`a` with w's rank, and with scales that never span rows unless they span all."""
    if isinstance(a, QuantizedTensor) and a.format is Format.FP8_BLOCK:
        a = with_row_scales(a)
    if isinstance(a, QuantizedTensor) and a.layout == AITER_TILES:
        a = rearranged(a, LINEAR)
    if len(a.shape) == len(w.shape):
        return a
    if isinstance(a, torch.Tensor):
        return a.reshape(-1, a.shape[-1])

    def rows(part: Any) -> Any:
        return part if part is None or part.ndim == 0 else part.reshape(-1, part.shape[-1])

    scale = a.scale if a.format is Format.FP8_TENSOR else rows(a.scale)
    shape = a._shape and (math.prod(a.shape[:-1]), a.shape[-1])
    return replace(a, data=rows(a.data), scale=scale, global_scale=rows(a.global_scale), _shape=shape)


def as_operand(a: Operand) -> Operand:
    """`a` as `as_matrix` will present it."""
    a = a._replace(layout=LINEAR) if a.layout == AITER_TILES else a
    return a._replace(format=Format.FP8_GROUP) if a.format is Format.FP8_BLOCK else a


def _per_row(q: object) -> bool:
    return isinstance(q, QuantizedTensor) and q.global_scale is not None and q.global_scale.ndim > 0


def mm_problem(
    target: Target,
    a: torch.Tensor | QuantizedTensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> MMProblem:
    shape = w.shape
    batched, n, k = len(shape) == 3, shape[-2], shape[-1]
    batches, rows = shape[0] if batched else 1, math.prod(a.shape[batched:-1])
    if (rows + n + k) * batches > limits.WIDEST_TILED:
        limits.check_matrix("The input", a.shape, Operand.of(a).layout)
        limits.check_matrix("w", shape, w.layout)
    return MMProblem(
        device=w.device,
        target=target,
        a=as_operand(Operand.of(a)),
        w=Operand.of(w),
        n=n,
        k=k,
        bias_dtype=None if bias is None else bias.dtype,
        out_dtype=out_dtype,
        batched=batched,
        per_row_global_scale=_per_row(a) or _per_row(w),
        row_bucket=row_bucket(rows),
        batch_bucket=row_bucket(batches) if batched else 1,
        weight_is_padded=w.data.stride(-2) > k,
    )


def _run_product(
    a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    shape = (*a.shape[:-1], w.shape[-2])
    if 0 in shape or w.data.shape[-1] == 0:
        out = w.data.new_zeros(shape, dtype=out_dtype)
        return out if bias is None else out.copy_(bias)
    out = plan_for(mm_problem(real_target(w.device), a, w, bias, out_dtype))(as_matrix(a, w), w, bias)
    return out if out.ndim == len(shape) else out.view(shape)


def resolve_out_dtype(a: torch.Tensor | QuantizedTensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        validation.check_float_dtype("out_dtype", out_dtype)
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
    if not isinstance(a, QuantizedTensor):
        return linear_as(a, None, w, bias, out_dtype)
    if needs_operator(a.data, bias):
        return torch.ops.lowprec.scaled_mm(bias, out_dtype, *flatten(w), *flatten(a))
    return _run_product(a, w, bias, out_dtype)


def activation_request(
    x: torch.Tensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    activations: Format | str | None,
    input_scale: validation.Scale | None,
    input_global_scale: validation.Scale | None,
) -> Request | None:
    """Check the arguments of `linear`, and say how it quantizes x: in w's FP8 type, groups and layout."""
    validation.check_float_tensor("x", x)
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
        layout=SWIZZLED if format is Format.NVFP4 and w.layout == SWIZZLED else LINEAR,
        prefix="input_",
    )


def linear_problem(
    target: Target,
    x: torch.Tensor,
    request: Request,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> MMProblem:
    quantize = quantize_problem(target, x, request)
    if w.format is Format.FP8_BLOCK and target.vendor != "amd":
        # cuBLASLt's block product reads the scales column by column. Writing them so saves a copy.
        quantize = quantize._replace(prefers_column_major=True)
    return mm_problem(target, x, w, bias, out_dtype)._replace(
        a=as_operand(quantize.result), quantize=quantize
    )


def _run_linear(
    x: torch.Tensor,
    request: Request | None,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A fused kernel writes into `out`, if there is one. Others return a tensor of their own."""
    if request is None or x.numel() == 0 or w.data.numel() == 0:
        return _run_product(x, w, bias, out_dtype)
    problem = linear_problem(real_target(w.device), x, request, w, bias, out_dtype)
    assert problem.quantize is not None
    shape, fused = (*x.shape[:-1], problem.n), plan_for(problem)
    if fused is UNFUSED:
        a = as_matrix(plan_for(problem.quantize)(x, request.given), w)
        return plan_for(problem.unfused)(a, w, bias).view(shape)
    out = x.new_empty(shape, dtype=out_dtype) if out is None else out
    fused(as_matrix(x, w), request.given, w, bias, as_matrix(out, w))
    return out


def linear_as(
    x: torch.Tensor,
    request: Request | None,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear` on checked arguments, with any output type, and into `out` if that is given."""
    if needs_operator(x, bias):
        result = torch.ops.lowprec.linear(bias, out_dtype, *flatten(w), x, *(request or _UNQUANTIZED))
    else:
        writable = out if out is not None and len(w.shape) == 3 and out.stride(-1) == 1 else None
        result = _run_linear(x, request, w, bias, out_dtype, writable)
    return result if out is None or result is out else out.copy_(result)


def linear(
    x: torch.Tensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    activations: Format | str | None = None,
    input_scale: validation.Scale | None = None,
    input_global_scale: validation.Scale | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias` in x's dtype, after quantizing x to the format `activations` unless that is None."""
    request = activation_request(x, w, bias, activations, input_scale, input_global_scale)
    return linear_as(x, request, w, bias, x.dtype)


def _scaled_mm_body(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    return _run_product(
        unflatten(rest[PARTS:], out_dtype), unflatten(rest[:PARTS], out_dtype), bias, out_dtype
    )


def _linear_body(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    x, request = rest[PARTS], Request(*rest[PARTS + 1 :])
    validation.check_scale_values("The input's scale", request.given)
    w = unflatten(rest[:PARTS], out_dtype)
    return _run_linear(x, request if request.format else None, w, bias, out_dtype)


def _linear_fake(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    w, a = unflatten(rest[:PARTS], out_dtype), rest[PARTS]
    return w.data.new_empty((*a.shape[:-1], w.shape[-2]), dtype=out_dtype)


def _scaled_mm_fake(bias: torch.Tensor | None, out_dtype: torch.dtype, *rest: Any) -> torch.Tensor:
    return _linear_fake(bias, out_dtype, *rest[:PARTS], unflatten(rest[PARTS:], out_dtype))


_SHARED = f"Tensor? bias, ScalarType out_dtype, {SCHEMA.format('w')}"
define("scaled_mm", f"({_SHARED}, {SCHEMA.format('a')}) -> Tensor", _scaled_mm_body, _scaled_mm_fake)
define("linear", f"({_SHARED}, Tensor x, {REQUEST_SCHEMA}) -> Tensor", _linear_body, _linear_fake)
autograd.register("lowprec::scaled_mm")
autograd.register("lowprec::linear")
