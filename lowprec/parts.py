"""Checking that codes and scales that were made elsewhere fit their format."""

import math
from collections.abc import Sequence

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import FN, NVFP4_BLOCK, Format, scale_shape
from lowprec.formats.layouts import LAYOUTS, LINEAR


def _check_shape(
    name: str, part: torch.Tensor, expected: Sequence[int], values: Sequence[int], kind: str
) -> None:
    if part.shape != tuple(expected):
        raise ArgumentError(
            f"{name} has shape {tuple(part.shape)}, but values of shape {tuple(values)} need "
            f"{tuple(expected)} in {kind}."
        )


def checked_nvfp4(
    data: torch.Tensor,
    scale: torch.Tensor,
    global_scale: validation.Scale | None,
    layout: str,
    shape: Sequence[int] | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, tuple[int, ...]]:
    """The codes, scales, global scale and shape as a QuantizedTensor holds them."""
    if data.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise ArgumentError(f"nvfp4 data must be uint8, two codes to a byte, not {data.dtype}.")
    # Other libraries hand tiled scales around flat, or four to an int32.
    is_buffer = layout != LINEAR and scale.ndim > 0 and scale.is_contiguous()
    if scale.dtype not in (FN, torch.uint8) and not (is_buffer and scale.dtype == torch.int32):
        raise ArgumentError(f"nvfp4 scale must be float8_e4m3fn or its bytes as uint8, not {scale.dtype}.")
    if global_scale is None:
        raise ArgumentError("nvfp4 needs a global_scale; pass 1.0 if the block scales are the whole scale.")
    shape = (*data.shape[:-1], 2 * data.shape[-1]) if shape is None else tuple(shape)
    check_nvfp4_width(shape[-1])
    data_shape, scales_shape = LAYOUTS[layout].part_shapes(shape)
    scale = scale.view(FN)
    if is_buffer and scale.numel() == math.prod(scales_shape):
        scale = scale.view(scales_shape)
    _check_shape("data", data, data_shape, shape, f"layout {layout!r}")
    _check_shape("scale", scale, scales_shape, shape, f"layout {layout!r}")
    per_row = isinstance(global_scale, torch.Tensor) and global_scale.numel() != 1
    global_scale = validation.as_scale(
        "global_scale", global_scale, (*shape[:-1], 1) if per_row else (), data.device
    )
    return data.view(torch.uint8), scale, global_scale, shape


def checked_fp8_scale(
    data: torch.Tensor,
    scale: torch.Tensor,
    format: Format,
    group_size: int | None,
    shape: Sequence[int] | None,
) -> torch.Tensor:
    validation.check_fp8_dtype("FP8 data", data.dtype)
    if scale.dtype != torch.float32:
        raise ArgumentError(f"An FP8 scale must be float32, not {scale.dtype}; convert it with .float().")
    if format is Format.FP8_TENSOR and scale.numel() == 1:
        scale = scale.reshape(1)
    if shape is not None:
        _check_shape("data", data, shape, shape, format.value)
    _check_shape("scale", scale, scale_shape(format, data.shape, group_size), data.shape, format.value)
    validation.check_scale_values("scale", scale)
    return scale


def check_nvfp4_width(k: int) -> None:
    if k % NVFP4_BLOCK:
        raise ArgumentError(
            f"nvfp4 needs a last dimension that is a multiple of {NVFP4_BLOCK}, not {k}; "
            "pad it or use an FP8 format."
        )
