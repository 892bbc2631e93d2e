"""A tiny problem that a kernel must get right before its first use on a device.

Vendor kernels can fail in silence: FlashInfer's FP4 quantizer returns uninitialised memory on Hopper.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.backends import reference
from lowprec.backends.amd.padding import with_gaps
from lowprec.formats import FNUZ, Format, ceil_div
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

_ROWS, _SIDE, _BATCHES = 16, 256, 2
# Vendors may round twice, and their approximate reciprocals may move a rare code by one step.
_PRODUCT_ERROR, _QUANTIZE_ERROR = 2e-2, 5e-2
# A quantizer that reaches 240 in fnuz rounds every value differently, and the two errors add up.
_FUSED_ERROR = 6e-2
_KV_LENS, _QUERY_STARTS = (300, 75), (0, 2, 72)


def small(problem: Problem) -> Problem:
    """The same kind of problem at the size of the check. Sizes aside, its verdict holds for them all."""
    if isinstance(problem, MMProblem):
        quantize = problem.quantize and problem.quantize._replace(k=_SIDE)
        return problem._replace(n=_SIDE, k=_SIDE, row_bucket=_ROWS, quantize=quantize)
    return problem._replace(k=_SIDE) if isinstance(problem, QuantizeProblem) else problem


def _values(generator: torch.Generator, *shape: int) -> torch.Tensor:
    """Magnitudes differ by row and by column, so that a misread scale shows."""
    rows, columns = (torch.linspace(1, 4, size, device="cpu", dtype=torch.float32) for size in shape[-2:])
    return (
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32) * rows[:, None] * columns
    )


def _operand(values: torch.Tensor, operand: Operand) -> Any:
    if operand.format is None:
        return values.to(operand.dtype)
    problem = QuantizeProblem(values.device, Target("cpu"), values.dtype, operand, values.shape[-1], False)
    return reference.quantize_plan(problem)(values, None)


def _moved(value: Any, device: torch.device | str) -> Any:
    """On `device`, with the same bytes whatever FP8 type that prefers."""
    return pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), value)


def _own_scale(q: QuantizedTensor) -> torch.Tensor:
    return q.scale if q.global_scale is None else q.global_scale


def _product(plan: Any, problem: MMProblem, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    batch, quantize = (_BATCHES,) if problem.batched else (), problem.quantize
    x = _values(generator, *batch, _ROWS, _SIDE).to(quantize.dtype if quantize else torch.float32)
    a, w = _operand(x, problem.a), _operand(_values(generator, *batch, _SIDE, _SIDE), problem.w)
    bias = (
        None if problem.bias_dtype is None else (100 * _values(generator, 1, _SIDE)[0]).to(problem.bias_dtype)
    )
    expected = reference.scaled_mm(a, w, bias, torch.float32)
    x, a, w, bias = _moved((x, a, w, bias), problem.device)
    if problem.weight_is_padded and problem.w.format is not Format.NVFP4:
        w = replace(w, data=with_gaps(w.data))
    if quantize is None:
        return plan(a, w, bias).cpu().float(), expected
    result = torch.empty(expected.shape, dtype=problem.out_dtype, device=problem.device)
    plan(x, _own_scale(a) if quantize.static else None, w, bias, result)
    return result.cpu().float(), expected


def _round_trip(
    plan: Any, problem: QuantizeProblem, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    x = _values(generator, _ROWS, 2 * _SIDE if problem.gated else _SIDE).to(problem.dtype)
    expected = reference.quantize_plan(problem._replace(result=problem.result._replace(layout=LINEAR)))(
        x, None
    )
    result = plan(*_moved((x, _own_scale(expected) if problem.static else None), problem.device))
    return (
        reference.dequantize(_moved(result, "cpu"), torch.float32),
        reference.dequantize(expected, torch.float32),
    )


def _attention(
    plan: Any, problem: AttentionProblem, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    kv_lens, starts = (torch.tensor(counts, device="cpu") for counts in (_KV_LENS, _QUERY_STARTS))
    pages, heads = len(kv_lens) * ceil_div(max(_KV_LENS), problem.page_size), problem.kv_heads
    tables = torch.randperm(pages, generator=generator, device="cpu").view(len(kv_lens), -1)
    shape, scale = (
        (pages, problem.page_size, heads, problem.head_size),
        _values(generator, 1, heads)[0].sigmoid(),
    )
    keys, values = (_values(generator, *shape).to(problem.cache_dtype) for _ in range(2))
    tokens = len(kv_lens) if problem.is_decode else _QUERY_STARTS[-1]
    arguments = (
        _values(generator, tokens, problem.heads, problem.head_size).to(problem.dtype),
        Cache(keys, values, scale, 2 - scale),
        Sequences(tables, kv_lens, None if problem.is_decode else starts),
        0.03 / problem.head_size**0.5,
    )
    expected = reference.ReferenceAttention().plan(problem)(*arguments)
    return plan(*_moved(arguments, problem.device)).cpu().float(), expected.float()


_CHECKS: dict[type, tuple[Any, float]] = {
    MMProblem: (_product, _PRODUCT_ERROR),
    QuantizeProblem: (_round_trip, _QUANTIZE_ERROR),
    AttentionProblem: (_attention, _PRODUCT_ERROR),
}


def failure(implementation: Implementation[Any, Any], problem: Any) -> str | None:
    """Why the kernel cannot be trusted with `small(problem)`, or None."""
    run, bound = _CHECKS[type(problem)]
    if isinstance(problem, MMProblem) and problem.quantize and problem.a.dtype == FNUZ:
        bound = _FUSED_ERROR
    try:
        # A generator of its own leaves the program's random numbers as they were.
        actual, expected = run(implementation.plan(problem), problem, torch.Generator().manual_seed(0))
        error = ((actual - expected).norm() / expected.norm()).item()
    except torch.OutOfMemoryError:
        raise
    except Exception as raised:
        cause = str(raised).strip().partition("\n")[0]
        return f"it raised {type(raised).__name__} in its known-answer check ({cause})"
    return None if error < bound else f"it failed its known-answer check (relative error {error:.2g})"
