"""Checking that codes and scales that were made elsewhere fit their format."""

import math
from collections.abc import Sequence

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import Format, check_width, part_shapes
from lowprec.formats.layouts import LINEAR
from lowprec.formats.spec import matrix_scale_shape


def _names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _typed_data(data: torch.Tensor, format: Format) -> torch.Tensor:
    spec = format.spec
    is_packed = spec.values_per_byte > 1
    if is_packed and data.dtype == torch.float4_e2m1fn_x2:
        return data.view(torch.uint8)
    if data.dtype not in spec.element.dtypes:
        packing = ", two codes to a byte" if is_packed else ""
        raise ArgumentError(
            f"{format.value} data must be {_names(spec.element.dtypes)}{packing}, not {data.dtype}."
        )
    return data


def _typed_scale(scale: torch.Tensor, format: Format, is_buffer: bool) -> torch.Tensor:
    dtype = format.spec.scale_dtype
    if scale.dtype == dtype:
        return scale
    if dtype.itemsize > 1:
        raise ArgumentError(
            f"{format.value} scale must be {_names([dtype])}, not {scale.dtype}; convert it with .float()."
        )
    if scale.dtype != torch.uint8 and not (is_buffer and scale.dtype == torch.int32):
        raise ArgumentError(
            f"{format.value} scale must be {_names([dtype])} or its bytes as uint8, not {scale.dtype}."
        )
    return scale.view(dtype)


def checked_parts(
    data: torch.Tensor,
    scale: torch.Tensor,
    format: Format,
    layout: str,
    group_size: int | None,
    shape: Sequence[int] | None,
) -> tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]:
    """The codes, the scales and the values' shape, as a QuantizedTensor holds them."""
    # Other libraries hand tiled scales around flat, or four to an int32.
    is_buffer = layout != LINEAR and scale.ndim > 0 and scale.is_contiguous()
    data = _typed_data(data, format)
    scale = _typed_scale(scale, format, is_buffer)
    if shape is None:
        shape = (*data.shape[:-1], data.shape[-1] * format.spec.values_per_byte)
    check_width(format, shape[-1])
    data_shape, scale_shape = part_shapes(format, shape, layout, group_size)
    if format.spec.block_rows is None and scale.shape == matrix_scale_shape(shape):
        scale_shape = tuple(scale.shape)
    if (is_buffer or format.spec.block_rows is None) and scale.numel() == math.prod(scale_shape):
        scale = scale.view(scale_shape)
    arrangement = format.value if layout == LINEAR else f"layout {layout!r}"
    for name, part, expected in (("data", data, data_shape), ("scale", scale, scale_shape)):
        if part.shape != expected:
            raise ArgumentError(
                f"{name} has shape {tuple(part.shape)}, but values of shape {tuple(shape)} need "
                f"{expected} in {arrangement}."
            )
    if scale.dtype == torch.float32:
        validation.check_scale_values("scale", scale)
    return data, scale, tuple(shape)


def checked_global_scale(
    global_scale: validation.Scale | None, format: Format, shape: Sequence[int], device: torch.device
) -> torch.Tensor | None:
    """One value, or one for each row, or for each matrix of a stack."""
    if not format.spec.has_global_scale:
        if global_scale is not None:
            raise ArgumentError(f"global_scale is for nvfp4; {format.value} has only scale.")
        return None
    if global_scale is None:
        raise ArgumentError(
            f"{format.value} needs a global_scale; pass 1.0 if the block scales are the whole scale."
        )
    if isinstance(global_scale, torch.Tensor) and global_scale.shape == matrix_scale_shape(shape):
        return validation.as_scale("global_scale", global_scale, global_scale.shape, device)
    per_row = isinstance(global_scale, torch.Tensor) and global_scale.numel() != 1
    return validation.as_scale("global_scale", global_scale, (*shape[:-1], 1) if per_row else (), device)
