"""The known answer of a GEMM."""

from dataclasses import replace
from typing import Any

import torch

from lowprec.accuracy import bounds
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import columns_close, rows_close
from lowprec.activations import Activation
from lowprec.backends.common.padding import with_gaps
from lowprec.backends.known_answers.operands import SIDE, floats, moved, operand_of, own_scale
from lowprec.backends.reference.activations import activate
from lowprec.formats import FNUZ, FP8_DTYPES
from lowprec.interfaces import (
    MMProblem,
)

_ROWS = 16
_BATCHES = 2


def small(problem: MMProblem) -> MMProblem:
    quantize = problem.quantize and problem.quantize._replace(k=SIDE)
    return problem._replace(n=SIDE, k=SIDE, row_bucket=_ROWS, quantize=quantize)


def _run_gemm(plan: Any, problem: MMProblem, x: torch.Tensor, a: Any, w: Any, bias: Any) -> torch.Tensor:
    x, a, w, bias = moved((x, a, w, bias), problem.device)
    if problem.weight_is_padded and problem.w.dtype in FP8_DTYPES:
        w = replace(w, data=with_gaps(w.data))
    if problem.quantize is None:
        return plan(a, w, bias)
    # With NaN, so that what the kernel leaves unwritten shows.
    out = x.new_full((*x.shape[:-1], problem.n), torch.nan, dtype=problem.out_dtype)
    plan(x, own_scale(a) if problem.quantize.static else None, w, bias, out)
    return out


def check(plan: Any, problem: MMProblem) -> None:
    batch = (_BATCHES,) if problem.batched else ()
    x_dtype = problem.quantize.dtype if problem.quantize else torch.float32
    x = v.uneven((*batch, problem.row_bucket, problem.k)).to(x_dtype)
    if problem.gate:
        x /= problem.k**0.5  # so that float16 holds the product of two sums
    a = operand_of(x, problem.a)
    weight = v.uneven((*batch, problem.n, problem.k))
    if problem.w.family == "mx":
        # No one scale holds such a row in FP8, so a kernel may have another path for it.
        weight[..., -1, : problem.w.spec.block_columns] *= 2.0**-20
    w = operand_of(weight, problem.w)
    bias = None if problem.bias_dtype is None else v.bias(problem.n, problem.k).to(problem.bias_dtype)
    actual = floats(_run_gemm(plan, problem, x, a, w, bias))

    rows = floats(a)
    channels = floats(w).mT
    added = 0 if bias is None else bias.double()
    expected = rows @ channels + added
    usual_sizes = (rows.square() @ channels.square() + added**2).sqrt()
    if problem.gate:
        expected = activate(expected, Activation(problem.gate))
        usual_sizes = usual_sizes.unflatten(-1, (2, -1)).prod(-2)
    may_requantize = problem.quantize is not None and problem.a.dtype == FNUZ
    bound = bounds.REQUANTIZED_ERROR if may_requantize else bounds.KNOWN_ANSWER_ERROR
    rows_close(actual, expected, bound)
    columns_close(actual, expected, bound, usual_sizes)
