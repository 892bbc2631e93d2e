"""Checking a GEMM's operands, and describing them to dispatch."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import Format, parse_format
from lowprec.formats.layouts import AITER_TILES, LINEAR, SWIZZLED
from lowprec.interfaces import MMProblem, Operand, row_bucket
from lowprec.ops import limits
from lowprec.ops.quantize_requests import Request, checked_request, quantize_problem
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor, check_weight, rearranged, with_row_scales


class Gemm(NamedTuple):
    """A call, checked."""

    a: Any  # a float tensor or a QuantizedTensor
    request: Request | None  # how to quantize a float `a`
    w: QuantizedTensor
    bias: torch.Tensor | None
    out_dtype: torch.dtype
    gate: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return (*self.a.shape[:-1], self.w.shape[-2] // (2 if self.gate else 1))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape or self.w.shape[-1] == 0

    def problem(self, target: Target) -> MMProblem:
        if self.request is None:
            return mm_problem(target, self.a, self.w, self.bias, self.out_dtype)._replace(gate=self.gate)
        return linear_problem(target, self.a, self.request, self.w, self.bias, self.out_dtype)


def check_operands(
    name: str, a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None
) -> None:
    check_weight(w)
    if not isinstance(a, QuantizedTensor):
        validation.check_float_tensor(name, a)
    a_shape = a.shape
    w_shape = w.shape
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


def check_gate_and_up(w: QuantizedTensor) -> None:
    if len(w.shape) != 2 or w.shape[0] % 2:
        raise ArgumentError(
            f"w must have shape [2N, K], the gate's rows and then up's, not {tuple(w.shape)}."
        )


def resolve_out_dtype(a: torch.Tensor | QuantizedTensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        validation.check_float_dtype("out_dtype", out_dtype)
    return out_dtype or a.dtype


def activation_request(
    x: torch.Tensor,
    w: QuantizedTensor,
    activations: Format | str | None,
    input_scale: validation.Scale | None,
    input_global_scale: validation.Scale | None,
    group_size: int | None = None,
) -> Request | None:
    """How `linear` quantizes x: in w's FP8 type, groups and layout."""
    if activations is None:
        if input_scale is not None or input_global_scale is not None:
            raise ArgumentError(
                "input_scale and input_global_scale need a format in activations, which is None."
            )
        return None
    format = parse_format(activations)
    both_fp8 = format.spec.follows_chip and w.format.spec.follows_chip
    if group_size is None and both_fp8 and format.spec.takes_group_size:
        group_size = w.group_size
    return checked_request(
        x,
        format,
        global_scale=input_global_scale,
        scale=input_scale,
        fp8_dtype=w.data.dtype if both_fp8 else None,
        group_size=group_size,
        layout=SWIZZLED if w.layout == SWIZZLED and SWIZZLED in format.spec.layouts else LINEAR,
        prefix="input_",
    )


def _spans_some_rows(format: Format | None) -> bool:
    return format is not None and (format.spec.block_rows or 1) > 1


def as_matrix(a: Any, w: QuantizedTensor) -> Any:
    """`a` with w's rank, and with scales that never span rows unless they span all."""
    if isinstance(a, QuantizedTensor) and _spans_some_rows(a.format):
        a = with_row_scales(a)
    if isinstance(a, QuantizedTensor) and a.layout == AITER_TILES:
        a = rearranged(a, LINEAR)
    if len(a.shape) == len(w.shape):
        return a
    if isinstance(a, torch.Tensor):
        return a.reshape(-1, a.shape[-1])

    def rows(part: Any) -> Any:
        return part if part is None or part.ndim == 0 else part.reshape(-1, part.shape[-1])

    scale = a.scale if a.format.spec.block_rows is None else rows(a.scale)
    shape = a._shape and (math.prod(a.shape[:-1]), a.shape[-1])
    return replace(a, data=rows(a.data), scale=scale, global_scale=rows(a.global_scale), _shape=shape)


def as_operand(a: Operand) -> Operand:
    """`a` as `as_matrix` will present it."""
    if a.layout == AITER_TILES:
        a = a._replace(layout=LINEAR)
    return a._replace(format=parse_format(str(a.spec.by_rows))) if _spans_some_rows(a.format) else a


def _per_row(q: object) -> bool:
    return isinstance(q, QuantizedTensor) and q.global_scale is not None and q.global_scale.ndim > 0


def mm_problem(
    target: Target,
    a: torch.Tensor | QuantizedTensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> MMProblem:
    *leading, n, k = w.shape
    batched = bool(leading)
    batches = math.prod(leading)
    rows = math.prod(a.shape[batched:-1])
    limits.check_matrix("The input", a.shape, Operand.of(a).layout)
    limits.check_matrix("w", w.shape, w.layout)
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
        batch_bucket=row_bucket(batches),
        weight_is_padded=w.data.stride(-2) > k,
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
        # cuBLASLt's block GEMM reads the scales column by column. Writing them so saves a copy.
        quantize = quantize._replace(prefers_column_major=True)
    return mm_problem(target, x, w, bias, out_dtype)._replace(
        a=as_operand(quantize.result), quantize=quantize
    )
