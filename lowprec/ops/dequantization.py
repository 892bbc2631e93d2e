"""The operators behind QuantizedTensor's `dequantize` and `with_layout`."""

from collections.abc import Iterator
from typing import Any

import torch

from lowprec import validation
from lowprec.dispatch import plan_for
from lowprec.formats import Format, part_shapes
from lowprec.interfaces import DequantizeProblem, Dequantizer, Operand
from lowprec.ops import limits
from lowprec.ops.library import define
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, Operator, example_values
from lowprec.ops.quantization import quantize
from lowprec.packing import check_parts
from lowprec.platform import Target, real_target
from lowprec.tensor import (
    PARTS,
    SCHEMA,
    QuantizedTensor,
    flatten,
    rearranged,
    unflatten,
    without_matrix_scales,
)


def dequantize_problem(target: Target, q: QuantizedTensor, dtype: torch.dtype) -> DequantizeProblem:
    limits.check_matrix("The tensor", q.shape, q.layout)
    return DequantizeProblem(q.device, target, Operand.of(q), dtype)


def _dequantize_body(*arguments: Any) -> torch.Tensor:
    q = unflatten(arguments[:PARTS], dtype=arguments[PARTS])
    check_parts("The tensor", q)
    q = without_matrix_scales(q)
    if q.data.numel() == 0:
        return _dequantize_fake(*arguments)
    return plan_for(dequantize_problem(real_target(q.device), q, q.dtype))(q).contiguous()


def _dequantize_fake(*arguments: Any) -> torch.Tensor:
    q = unflatten(arguments[:PARTS], dtype=arguments[PARTS])
    return q.data.new_empty(q.shape, dtype=q.dtype)


def _rearrange_body(*arguments: Any) -> tuple[torch.Tensor, ...]:
    q = rearranged(unflatten(arguments[:PARTS], torch.float32), arguments[PARTS])
    # An operator's results may not share memory with its arguments.
    return tuple(part.clone(memory_format=torch.contiguous_format) for part in (q.data, q.scale))


def _rearrange_fake(*arguments: Any) -> tuple[torch.Tensor, ...]:
    q = unflatten(arguments[:PARTS], torch.float32)
    data_shape, scale_shape = part_shapes(q.format, q.shape, arguments[PARTS])
    return q.data.new_empty(data_shape), q.data.new_empty(scale_shape, dtype=q.scale.dtype)


def _arguments(q: QuantizedTensor, dtype: torch.dtype) -> tuple[Any, ...]:
    validation.check_float_dtype("dtype", dtype)
    return *flatten(q), dtype


def _problem(target: Target, *arguments: Any) -> DequantizeProblem:
    q = without_matrix_scales(unflatten(arguments[:PARTS], arguments[PARTS]))
    return dequantize_problem(target, q, q.dtype)


def _examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    return (Example(format.value, (quantize(x, format), x.dtype)) for format in Format)


_TENSOR = SCHEMA.format("q")
# QuantizedTensor lies below this package, so its methods reach these two by their names in torch.ops.
_OPERATOR = Operator(
    "dequantize", f"({_TENSOR}, ScalarType dtype) -> Tensor", _dequantize_body, _dequantize_fake
)
define("rearrange", f"({_TENSOR}, str layout) -> (Tensor, Tensor)", _rearrange_body, _rearrange_fake)
DEQUANTIZE = Operation(QuantizedTensor.dequantize, Dequantizer, _OPERATOR, _arguments, _problem, _examples)
