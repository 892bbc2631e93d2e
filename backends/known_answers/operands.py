"""Making a known answer's operands, and reading its results."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.backends import reference
from lowprec.interfaces import (
    Operand,
    QuantizeProblem,
)
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

SIDE = 256


def operand_of(values: torch.Tensor, operand: Operand) -> Any:
    if operand.format is None:
        return values.to(operand.dtype)
    problem = QuantizeProblem(values.device, Target("cpu"), values.dtype, operand, values.shape[-1], False)
    return reference.quantize_plan(problem)(values, None)


def moved(value: Any, device: torch.device | str) -> Any:
    """On `device`, with the same bytes whatever FP8 type that prefers."""
    return pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), value)


def floats(value: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    value = moved(value, "cpu")
    return (value if isinstance(value, torch.Tensor) else reference.dequantize(value, torch.float32)).double()


def own_scale(q: QuantizedTensor) -> torch.Tensor | None:
    return q.global_scale if q.format.spec.has_global_scale else q.scale
