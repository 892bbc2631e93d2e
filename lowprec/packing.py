"""A quantized tensor as plain tensors and a hashable description, for layers, operators and cache keys.

A layer stores every part as integers of rank 1 or more. Hosts cast floating-point parameters by value,
FSDP refuses scalars, and gloo has no float8.
"""

import math
import operator
from typing import Any, NamedTuple

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import FN, FNUZ, Format, parse_format, part_shapes
from lowprec.formats.spec import matrix_scale_shape
from lowprec.tensor import QuantizedTensor, assemble

# The two kinds of FP8 code get two integer types, so that a stored tensor says which it holds.
_CODES_AS_STORED = {FN: torch.uint8, FNUZ: torch.int8}
_STORED_CODES = {stored: dtype for dtype, stored in _CODES_AS_STORED.items()}


class Packing(NamedTuple):
    """How to read a quantized tensor's parts."""

    format: Format
    layout: str
    group_size: int | None
    shape: tuple[int, ...] | None = None  # of the values, where flat or padded parts do not show it


def packing_of(q: QuantizedTensor) -> Packing:
    return Packing(q.format, q.layout, q.group_size, q._shape)


def as_literal(packing: Packing | None) -> tuple[Any, ...] | None:
    """`operator.index` makes a traced integer a constant."""
    if packing is None:
        return None
    group_size = None if packing.group_size is None else operator.index(packing.group_size)
    shape = None if packing.shape is None else tuple([operator.index(size) for size in packing.shape])
    return packing.format.value, packing.layout, group_size, shape


def from_literal(literal: tuple[Any, ...]) -> Packing:
    return Packing(parse_format(literal[0]), *literal[1:])


def _integer_type(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else torch.int32


def as_integers(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    """Views of the parts, by name."""
    parts = {
        "data": q.data.view(_CODES_AS_STORED.get(q.data.dtype, torch.uint8)),
        "scale": q.scale.view(_integer_type(q.scale.dtype)),
    }
    if q.global_scale is not None:
        parts["global_scale"] = torch.atleast_1d(q.global_scale).view(torch.int32)
    return parts


def code_dtype(format: Format, data: torch.Tensor) -> torch.dtype:
    """The type of the codes in `data`, which may be stored as integers."""
    stored = _STORED_CODES.get(data.dtype)
    return stored if stored is not None and stored in format.spec.element.dtypes else data.dtype


def _viewed(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_stored = part.dtype != dtype and part.dtype == _integer_type(dtype)
    return part.view(dtype) if is_stored else part


def typed_parts(
    format: Format, data: torch.Tensor, scale: torch.Tensor, global_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The inverse of `as_integers`. Parts that have their own types already pass through."""
    if (dtype := code_dtype(format, data)) != data.dtype:
        data = data.view(dtype)
    if global_scale is not None:
        global_scale = _viewed(global_scale, torch.float32)
        global_scale = global_scale.view(()) if global_scale.shape == (1,) else global_scale
    return data, _viewed(scale, format.spec.scale_dtype), global_scale


def unpacked(
    packing: Packing,
    data: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor | None,
    dtype: torch.dtype,
) -> QuantizedTensor:
    format, layout, group_size, shape = packing
    data, scale, global_scale = typed_parts(format, data, scale, global_scale)
    if scale.dtype != format.spec.scale_dtype:
        raise ArgumentError(f"{format.value} scales must be {format.spec.scale_dtype}, not {scale.dtype}.")
    if shape is None:
        return QuantizedTensor(data, scale, global_scale, format, layout, group_size, dtype)
    if data.ndim == 1:
        data_shape, scale_shape = part_shapes(format, shape, layout, group_size)
        if data.shape != (math.prod(data_shape),) or scale.shape != (math.prod(scale_shape),):
            raise ArgumentError("A prepared weight's data and scale do not fit each other; replace both.")
        data = data.view(data_shape)
        scale = scale.view(scale_shape)
    return assemble(data, scale, global_scale, format, layout, group_size, dtype, shape)


def check_parts(name: str, q: QuantizedTensor) -> None:
    """A host may have replaced one of a layer's parameters, and a kernel would read past a wrong one."""
    spec = q.format.spec
    data_shape, scale_shape = part_shapes(q.format, q.shape, q.layout, q.group_size)
    by_matrices = matrix_scale_shape(q.shape)
    fits = q.data.dtype in spec.element.dtypes and q.data.shape == data_shape
    fits &= q.scale.shape == scale_shape or (spec.block_rows is None and q.scale.shape == by_matrices)
    validation.check_device(f"{name}'s scale", q.scale.device, "its data", q.device)
    if q.global_scale is not None:
        validation.check_device(f"{name}'s global scale", q.global_scale.device, "its data", q.device)
        fits &= q.global_scale.dtype == torch.float32
        fits &= q.global_scale.shape in ((), (*q.shape[:-1], 1), by_matrices)
    if not fits or (q.global_scale is not None) != spec.has_global_scale:
        parts = [part for part in (q.data, q.scale, q.global_scale) if part is not None]
        found = ", ".join(f"{part.dtype} {tuple(part.shape)}" for part in parts)
        raise ArgumentError(
            f"{name}'s parts ({found}) do not make a tensor in {q.format.value}; replace both its data and "
            "its scales, or neither."
        )
