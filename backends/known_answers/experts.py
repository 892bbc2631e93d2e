"""The known answers of a grouped GEMM and of a layer of experts. The reference backend gives them."""

from dataclasses import replace
from typing import Any

import torch

from lowprec.accuracy import bounds, experts
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import most_rows_close, rows_close
from lowprec.backends.known_answers.operands import SIDE, floats, moved, operand_of
from lowprec.backends.reference import experts as reference
from lowprec.formats.layouts import AITER_TILES, LINEAR, UP_FIRST
from lowprec.interfaces import GroupedProblem, MoEProblem, Projection, QuantizeProblem, Routing
from lowprec.tensor import QuantizedTensor, rearranged

_EXPERTS = 4
_TOKENS = 150
# An empty group, one of several tiles, one of a single row, and rows past the last.
_OFFSETS = (0, 139, 140, 147)
# A vendor's fused experts quantize the input and the activation by their own rules, and those errors add up.
_VENDORS_USUAL_ERROR = 0.1


def _small_gemm(problem: GroupedProblem, n: int = SIDE) -> GroupedProblem:
    return problem._replace(experts=_EXPERTS, n=n, k=SIDE, row_bucket=SIDE, group_bucket=SIDE // _EXPERTS)


def _small_quantize(problem: QuantizeProblem | None) -> QuantizeProblem | None:
    return problem and problem._replace(k=SIDE)


def small(problem: GroupedProblem | MoEProblem) -> GroupedProblem | MoEProblem:
    if isinstance(problem, GroupedProblem):
        return _small_gemm(problem)
    return problem._replace(
        gate_up=_small_gemm(problem.gate_up, 2 * SIDE if problem.activation.is_gated else SIDE),
        down=_small_gemm(problem.down),
        gate_up_quantize=_small_quantize(problem.gate_up_quantize),
        down_quantize=_small_quantize(problem.down_quantize),
    )


def _stack(problem: GroupedProblem) -> QuantizedTensor:
    """Of results about as large as their inputs. Where a tensor has one scale, each expert has its own."""
    w = operand_of(
        v.uneven((_EXPERTS, problem.n, problem.k)) / (3 * problem.k**0.5), problem.w._replace(layout=LINEAR)
    )
    factors = 0.5 + v.uniform((_EXPERTS, 1, 1))
    if w.global_scale is not None:
        w = replace(w, global_scale=w.global_scale * factors)
    elif w.format.spec.has_tensor_scale:
        w = replace(w, scale=w.scale * factors)
    return rearranged(w, problem.w.layout or LINEAR)


def _bias(problem: GroupedProblem) -> torch.Tensor | None:
    return None if problem.bias_dtype is None else v.gaussian((_EXPERTS, problem.n)).to(problem.bias_dtype)


def _check_grouped(plan: Any, problem: GroupedProblem) -> None:
    a = operand_of(v.uneven((_TOKENS, SIDE)), problem.a)
    arguments = (a, _stack(problem), torch.tensor(_OFFSETS, dtype=torch.int32, device="cpu"), _bias(problem))
    actual = floats(plan(*moved(arguments, problem.device)))
    rows_close(actual, reference.grouped_mm(problem, *arguments), bounds.KNOWN_ANSWER_ERROR)


def _projection(
    problem: GroupedProblem, quantize: QuantizeProblem | None, shape: tuple[int, ...]
) -> Projection:
    scale = None
    if quantize is not None and quantize.static:
        scale = (30.0 if quantize.result.spec.has_global_scale else 0.2) * (1 + v.uniform(shape))
    return Projection(_stack(problem), _bias(problem), scale)


def _check_layer(plan: Any, problem: MoEProblem) -> None:
    tokens = max(_TOKENS // problem.top_k, 2)
    ids = experts.skewed(tokens, problem.top_k, _EXPERTS).int()
    ids[0, 0] = -1
    arguments = (
        v.gaussian((tokens, SIDE)).to(problem.dtype),
        Routing(ids, 0.5 + v.uniform(tuple(ids.shape))),
        _projection(problem.gate_up, problem.gate_up_quantize, ()),
        _projection(problem.down, problem.down_quantize, (_EXPERTS,) if problem.has_expert_scales else ()),
    )
    actual = floats(plan(*moved(arguments, problem.device)))
    expected = reference.ComposedMoE(problem)(*arguments)
    if problem.down_quantize is None:
        rows_close(actual, expected, bounds.KNOWN_ANSWER_ERROR)
        return
    recoded = bounds.RECODED_ERROR[problem.down.a.spec.element.bits]
    usual = 2 * bounds.USUAL_RECODED_ERROR
    if problem.down.w.layout in (AITER_TILES, UP_FIRST):
        usual = _VENDORS_USUAL_ERROR
    elif problem.down.a.spec.has_tensor_scale and not problem.down_quantize.static:
        # One rounding of the largest activation can move that scale, which recodes all rows at once.
        usual *= 2
    rows_close(actual, expected, max(recoded, 2 * usual))
    most_rows_close(actual, expected, usual)


def check(plan: Any, problem: GroupedProblem | MoEProblem) -> None:
    if isinstance(problem, GroupedProblem):
        _check_grouped(plan, problem)
    else:
        _check_layer(plan, problem)
