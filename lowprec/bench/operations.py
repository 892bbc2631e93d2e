"""Every operation on its own examples, beside a device copy of the bytes that it reads and writes."""

from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.bench import experts
from lowprec.bench.results import OTHER_ROUNDING, OURS, Comparison, checked_error
from lowprec.bench.timing import copies_past_cache, copy_bytes_per_microsecond, median_microseconds
from lowprec.envconfig.state import override
from lowprec.ops import explain, moe
from lowprec.ops.operation import Example, Operation
from lowprec.tensor import QuantizedTensor


def _values(tree: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(tree, is_leaf=lambda each: isinstance(each, QuantizedTensor))
    values = [each.dequantize() if isinstance(each, QuantizedTensor) else each for each in leaves]
    return [each.double() for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _cloned(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return pytree.tree_map_only(torch.Tensor, torch.clone, args)


def _comparison(operation: Operation, example: Example) -> Comparison:
    case = f"{operation.name}, {example.label}"
    run = partial(operation.function, **example.kwargs)
    # An operation may write to its arguments, so each side has its own, and those are compared too.
    ours, theirs = _cloned(example.args), _cloned(example.args)
    result = run(*ours)
    with override(lowprec_backend="reference"):
        expected = _values((run(*theirs), theirs))
    pairs = zip(_values((result, ours)), expected, strict=True)
    is_moe = operation.function is moe
    allowance = experts.allowance_for(example.kwargs["activations"]) if is_moe else OTHER_ROUNDING
    error = max(checked_error(OURS, case, *pair, allowance) for pair in pairs)
    moved = sum(each.nbytes for each in pytree.tree_leaves((result, ours)) if isinstance(each, torch.Tensor))
    calls = [partial(run, *_cloned(ours)) for _ in range(copies_past_cache(moved))]
    times = median_microseconds({OURS: calls})
    backend = explain(operation.function, *ours, **example.kwargs).backend
    return Comparison(case, (), backend, times, error, moved / times[OURS] / copy_bytes_per_microsecond())


def comparisons(operation: Operation) -> list[Comparison]:
    return [_comparison(operation, example) for example in operation.examples("cuda")]
