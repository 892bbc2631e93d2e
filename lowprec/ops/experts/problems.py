"""Checking the operands of a grouped GEMM, and describing them to dispatch."""

import math
from typing import Any

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import Format, ceil_div, next_power_of_2
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import GroupedProblem, Operand, QuantizeProblem, row_bucket
from lowprec.ops import limits
from lowprec.ops.gemm_problems import activation_request, as_operand
from lowprec.ops.quantize_requests import quantize_problem
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor


def check_stack(name: str, w: Any) -> None:
    if not isinstance(w, QuantizedTensor) or len(w.shape) != 3:
        raise ArgumentError(
            f"{name} must be a QuantizedTensor of shape [E, N, K], as lowprec.stack makes, not {w!r:.100}."
        )


def check_bias(name: str, bias: torch.Tensor | None, w: QuantizedTensor) -> None:
    if bias is None:
        return
    validation.check_float_tensor(name, bias)
    validation.check_device(name, bias.device, "its weight", w.device)
    if bias.shape != w.shape[:2]:
        raise ArgumentError(
            f"{name} has shape {tuple(bias.shape)}, but its weight needs {tuple(w.shape[:2])}."
        )


def input_quantize(
    target: Target, dtype: torch.dtype, w: QuantizedTensor, activations: Format | str | None
) -> QuantizeProblem | None:
    """How an input of `w` is quantized, with dynamic scales."""
    no_rows = w.data.new_empty(0, w.shape[-1], dtype=dtype)
    request = activation_request(no_rows, w, activations, None, None)
    return None if request is None else quantize_problem(target, no_rows, request._replace(layout=LINEAR))


def _usual_group(rows: int, experts: int, most: int) -> int:
    """Under even routing a group's size is about Poisson. This is its mean, and two standard deviations."""
    mean = ceil_div(rows, max(experts, 1))
    return min(mean + math.isqrt(4 * rows // max(experts, 1)), most)


def grouped_problem(
    target: Target,
    a: Operand,
    rows: int,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    top_k: int | None = None,
) -> GroupedProblem:
    """With `top_k`, the rows are tokens' slots, and the problem depends on the tokens' bucket alone."""
    experts, n, k = w.shape
    limits.check_matrix("The input", (rows, k), a.layout)
    limits.check_matrix("The stack", w.shape, w.layout)
    tokens = next_power_of_2(max(rows, 1)) if top_k is None else row_bucket(rows // max(top_k, 1))
    rows = tokens * (top_k or 1)
    return GroupedProblem(
        device=w.device,
        target=target,
        a=as_operand(a),
        w=Operand.of(w),
        experts=experts,
        n=n,
        k=k,
        bias_dtype=None if bias is None else bias.dtype,
        out_dtype=out_dtype,
        row_bucket=row_bucket(rows),
        group_bucket=row_bucket(_usual_group(rows, experts, tokens)),
    )
