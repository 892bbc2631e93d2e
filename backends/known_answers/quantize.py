"""The known answer of a quantizer."""

from typing import Any

from lowprec.accuracy import bounds
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import row_errors, rows_close
from lowprec.backends import reference
from lowprec.backends.known_answers.operands import SIDE, floats, moved, own_scale
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import (
    QuantizeProblem,
)

# A column's quantization error is steady only over many values.
_ROWS = 128


def small(problem: QuantizeProblem) -> QuantizeProblem:
    return problem._replace(k=SIDE)


def check(plan: Any, problem: QuantizeProblem) -> None:
    """A vendor may round a value the other way, so it is the error against the input that is compared."""
    x = v.uneven((_ROWS, 2 * problem.k if problem.gated else problem.k)).to(problem.dtype)
    in_linear = problem._replace(result=problem.result._replace(layout=LINEAR))
    expected = reference.quantize_plan(in_linear)(x, None)
    actual = plan(*moved((x, own_scale(expected) if problem.static else None), problem.device))

    exact = (v.silu_mul(x) if problem.gated else x).double()
    # So that every row counts alike in a column.
    row_norms = exact.norm(dim=-1, keepdim=True)
    ours, theirs, exact = (values / row_norms for values in (floats(actual), floats(expected), exact))
    margin = exact.new_tensor(bounds.QUANTIZE_ERROR)
    rows_close(ours, exact, row_errors(theirs, exact).hypot(margin))
    rows_close(ours.T, exact.T, row_errors(theirs.T, exact.T).hypot(margin), "columns")
