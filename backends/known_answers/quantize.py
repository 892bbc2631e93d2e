"""The known answer of a quantizer."""

from collections.abc import Callable
from typing import Any

import torch

from lowprec.accuracy import bounds
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import row_errors, rows_close, same_values
from lowprec.backends import reference
from lowprec.backends.known_answers.operands import SIDE, floats, moved, own_scale
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import (
    NormProblem,
    QuantizeProblem,
)

# A column's quantization error is steady only over many values.
_ROWS = 128
# A row's width chooses the warps and the masks of a norm.
_WIDEST_NORM = 8192
# Large enough to show.
_EPS = 0.5


def small(problem: QuantizeProblem | NormProblem) -> QuantizeProblem | NormProblem:
    if isinstance(problem, NormProblem):
        return problem._replace(quantize=problem.quantize._replace(k=min(problem.quantize.k, _WIDEST_NORM)))
    return problem._replace(k=SIDE)


def _check_quantized(run: Callable[[Any], Any], problem: QuantizeProblem, values: torch.Tensor) -> None:
    """`run(static scale)` quantizes `values`. A vendor may round the other way, so errors are compared."""
    in_linear = problem._replace(result=problem.result._replace(layout=LINEAR), gated=False)
    expected = reference.quantize_plan(in_linear)(values, None)
    actual = run(moved(own_scale(expected), problem.device) if problem.static else None)

    exact = values.double()
    # So that every row counts alike in a column.
    row_norms = exact.norm(dim=-1, keepdim=True)
    ours, theirs, exact = (values / row_norms for values in (floats(actual), floats(expected), exact))
    margin = exact.new_tensor(bounds.QUANTIZE_ERROR)
    rows_close(ours, exact, row_errors(theirs, exact).hypot(margin))
    rows_close(ours.T, exact.T, row_errors(theirs.T, exact.T).hypot(margin), "columns")


def _check_norm(plan: Any, problem: NormProblem) -> None:
    quantize = problem.quantize
    x, added = v.uneven((2, _ROWS, quantize.k)).to(quantize.dtype)
    weight = (0.5 + v.uniform((quantize.k,))).to(problem.weight_dtype)
    summed = x + added if problem.has_residual else x

    def run(scale: torch.Tensor | None) -> Any:
        q, ours = plan(
            *moved((x, weight, added if problem.has_residual else None), problem.device), scale, _EPS
        )
        if problem.has_residual:
            same_values(ours.cpu(), summed)
        return q

    _check_quantized(run, quantize, v.rms_normalized(summed, weight, _EPS))


def check(plan: Any, problem: QuantizeProblem | NormProblem) -> None:
    if isinstance(problem, NormProblem):
        _check_norm(plan, problem)
        return
    x = v.uneven((_ROWS, 2 * problem.k if problem.gated else problem.k)).to(problem.dtype)
    values = v.gated(x, problem.activation) if problem.gated else x
    _check_quantized(lambda scale: plan(moved(x, problem.device), scale), problem, values)
