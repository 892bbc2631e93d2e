"""A tiny problem that a kernel must get right, in each row and each column, before its first use on a device.

Vendor kernels can fail in silence: FlashInfer's FP4 quantizer returns uninitialised memory on Hopper.
The inputs, comparisons and bounds are those of `lowprec check`. Here they go to a plan, below dispatch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.accuracy import bounds, paged
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import Mismatch, columns_close, row_errors, rows_close
from lowprec.backends import reference
from lowprec.backends.common.padding import with_gaps
from lowprec.formats import FNUZ, FP8_DTYPES
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import (
    AttentionProblem,
    Cache,
    Implementation,
    MMProblem,
    Operand,
    Problem,
    QuantizeProblem,
    Sequences,
)
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_ROWS = 16
_SIDE = 256
_BATCHES = 2
# A column's quantization error is steady only over many values.
_QUANTIZED_ROWS = 128
_KV_LENS = (300, 75)
_QUERY_LENS = (2, 70)


def small(problem: Problem) -> Problem:
    """The same kind of problem at the size of the check."""
    if isinstance(problem, MMProblem):
        quantize = problem.quantize and problem.quantize._replace(k=_SIDE)
        return problem._replace(n=_SIDE, k=_SIDE, row_bucket=_ROWS, quantize=quantize)
    return problem._replace(k=_SIDE) if isinstance(problem, QuantizeProblem) else problem


def _operand(values: torch.Tensor, operand: Operand) -> Any:
    if operand.format is None:
        return values.to(operand.dtype)
    problem = QuantizeProblem(values.device, Target("cpu"), values.dtype, operand, values.shape[-1], False)
    return reference.quantize_plan(problem)(values, None)


def _moved(value: Any, device: torch.device | str) -> Any:
    """On `device`, with the same bytes whatever FP8 type that prefers."""
    return pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), value)


def _floats(value: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    value = _moved(value, "cpu")
    return (value if isinstance(value, torch.Tensor) else reference.dequantize(value, torch.float32)).double()


def _own_scale(q: QuantizedTensor) -> torch.Tensor | None:
    return q.global_scale if q.format.spec.has_global_scale else q.scale


def _run_gemm(plan: Any, problem: MMProblem, x: torch.Tensor, a: Any, w: Any, bias: Any) -> torch.Tensor:
    x, a, w, bias = _moved((x, a, w, bias), problem.device)
    if problem.weight_is_padded and problem.w.dtype in FP8_DTYPES:
        w = replace(w, data=with_gaps(w.data))
    if problem.quantize is None:
        return plan(a, w, bias)
    # With NaN, so that what the kernel leaves unwritten shows.
    out = x.new_full((*x.shape[:-1], problem.n), torch.nan, dtype=problem.out_dtype)
    plan(x, _own_scale(a) if problem.quantize.static else None, w, bias, out)
    return out


def _gemm(plan: Any, problem: MMProblem) -> None:
    batch = (_BATCHES,) if problem.batched else ()
    x_dtype = problem.quantize.dtype if problem.quantize else torch.float32
    x = v.uneven((*batch, problem.row_bucket, problem.k)).to(x_dtype)
    a = _operand(x, problem.a)
    w = _operand(v.uneven((*batch, problem.n, problem.k)), problem.w)
    bias = None if problem.bias_dtype is None else v.bias(problem.n, problem.k).to(problem.bias_dtype)
    actual = _floats(_run_gemm(plan, problem, x, a, w, bias))

    rows = _floats(a)
    channels = _floats(w).mT
    added = 0 if bias is None else bias.double()
    expected = rows @ channels + added
    usual_sizes = (rows.square() @ channels.square() + added**2).sqrt()
    may_requantize = problem.quantize is not None and problem.a.dtype == FNUZ
    bound = bounds.REQUANTIZED_ERROR if may_requantize else bounds.KNOWN_ANSWER_ERROR
    rows_close(actual, expected, bound)
    columns_close(actual, expected, bound, usual_sizes)


def _quantize(plan: Any, problem: QuantizeProblem) -> None:
    """A vendor may round a value the other way, so it is the error against the input that is compared."""
    x = v.uneven((_QUANTIZED_ROWS, 2 * problem.k if problem.gated else problem.k)).to(problem.dtype)
    in_linear = problem._replace(result=problem.result._replace(layout=LINEAR))
    expected = reference.quantize_plan(in_linear)(x, None)
    actual = plan(*_moved((x, _own_scale(expected) if problem.static else None), problem.device))

    exact = (v.silu_mul(x) if problem.gated else x).double()
    # So that every row counts alike in a column.
    row_norms = exact.norm(dim=-1, keepdim=True)
    ours, theirs, exact = (values / row_norms for values in (_floats(actual), _floats(expected), exact))
    margin = exact.new_tensor(bounds.QUANTIZE_ERROR)
    rows_close(ours, exact, row_errors(theirs, exact).hypot(margin))
    rows_close(ours.T, exact.T, row_errors(theirs.T, exact.T).hypot(margin), "columns")


def _attention(plan: Any, problem: AttentionProblem) -> None:
    pages = paged.Pages(problem.cache_dtype, problem.page_size, problem.kv_heads, problem.head_size)
    query_lens = None if problem.is_decode else _QUERY_LENS
    # This runs in the user's process, where a read of a poisoned page would cost the GPU context.
    batch = paged.paged_batch(pages, _KV_LENS, query_lens, problem.heads, problem.dtype, poisoned=False)
    cache = Cache(batch["key_cache"], batch["value_cache"], batch["k_scale"], batch["v_scale"])
    sequences = Sequences(batch["block_tables"], batch["kv_lens"], batch["cu_query_lens"])
    arguments = _moved((batch["query"], cache, sequences), problem.device)
    actual = _floats(plan(*arguments, problem.head_size**-0.5))

    expected = paged.attend_batch(batch, causal=problem.causal, window=problem.window)
    bound = bounds.FP8_ATTENTION_ERROR if problem.fp8_products else bounds.KNOWN_ANSWER_ERROR
    rows_close(actual, expected, bound)
    columns_close(actual, expected, bound, expected.square().mean(-1, keepdim=True).sqrt())


_CHECKS: dict[type, Callable[[Any, Any], None]] = {
    MMProblem: _gemm,
    QuantizeProblem: _quantize,
    AttentionProblem: _attention,
}


def failure(implementation: Implementation[Any, Any], problem: Any) -> str | None:
    """Why the kernel cannot be trusted with `problem`, or None. It runs at that problem's sizes."""
    check = _CHECKS[type(problem)]
    try:
        plan = implementation.plan(problem)
        with v.seeded():
            check(plan, problem)
    except torch.OutOfMemoryError:
        raise
    except Mismatch as mismatch:
        return f"it failed its known-answer check ({mismatch})"
    except Exception as raised:
        cause = str(raised).strip().partition("\n")[0]
        return f"it raised {type(raised).__name__} in its known-answer check ({cause})"
    return None
