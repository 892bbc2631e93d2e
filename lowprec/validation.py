"""Argument checks shared by the public functions. None of them waits for a GPU."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, FP8_DTYPES

Scale = torch.Tensor | float
# Any other type may have no memory of its own, or its own idea of an operation.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ArgumentError(f"{name} must be bfloat16, float16 or float32, not {dtype}.")


def check_fp8_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FP8_DTYPES:
        raise ArgumentError(f"{name} must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, not {dtype}.")


def check_tensor(name: str, value: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor, not a sparse or nested one.")


def check_float_tensor(name: str, value: torch.Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        check_float_dtype(f"{name}'s dtype", value.dtype)
    if value.ndim == 0:
        raise ArgumentError(f"{name} has shape (), and needs at least one dimension.")


def check_rank(name: str, value: torch.Tensor, axes: str) -> None:
    """`axes` names them, with commas between."""
    check_tensor(name, value)
    if value.ndim != len(axes.split(",")):
        raise ArgumentError(f"{name} must have shape [{axes}], not {tuple(value.shape)}.")


def check_indices(name: str, value: torch.Tensor, axes: str, other: str, device: torch.device) -> None:
    check_rank(name, value, axes)
    if value.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{name}'s dtype must be int32 or int64, not {value.dtype}.")
    check_device(name, value.device, other, device)


def check_device(name: str, device: torch.device, other: str, expected: torch.device) -> None:
    if device != expected:
        raise ArgumentError(
            f"{name} is on device {device} but {other} is on {expected}; move one with .to()."
        )


def check_writable(name: str, value: torch.Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride(), strict=True)):
        raise ArgumentError(f"{name} is an expanded view, whose elements share memory; allocate it in full.")


def is_usable_scale(scale: Any) -> Any:
    """Whether a scale and its reciprocal are both positive, normal float32 numbers."""
    # Literals, because torch.compile would take named floats for inputs.
    return (scale >= 2.0**-126) & (scale <= 2.0**126)


def usable_or_nan(scale: torch.Tensor) -> torch.Tensor:
    """A copy. A scale on a GPU cannot be refused without a sync, so a bad one spoils what it scales."""
    return torch.where(is_usable_scale(scale), scale, torch.nan)


def _bad_scale(name: str, value: float) -> ArgumentError:
    return ArgumentError(f"{name} must be positive and finite in float32, but it has the value {value}.")


def check_scale_number(name: str, value: Any) -> None:
    if not is_usable_scale(value):
        raise _bad_scale(name, value)


def check_scale_values(name: str, scale: torch.Tensor | None) -> None:
    """Refuse zero, negative, NaN and Inf. Scales on a GPU pass unread."""
    if scale is None or not scale.is_cpu or type(scale) not in PLAIN_TYPES or torch.compiler.is_compiling():
        return
    bad = ~is_usable_scale(scale)
    if bad.any():
        raise _bad_scale(name, scale[bad][0].item())


def as_scale(name: str, value: Scale, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """A caller's scale as a float32 tensor of `shape`. One value stands for all."""
    if isinstance(value, torch.Tensor):
        if not value.is_floating_point():
            raise ArgumentError(f"{name} must have a floating-point dtype, not {value.dtype}.")
        value = value.detach()
        single = math.prod(value.shape) == 1
        if not single and value.shape != tuple(shape):
            raise ArgumentError(
                f"{name} must be one value or have shape {tuple(shape)}, not {tuple(value.shape)}."
            )
        if not (single and value.is_cpu and device.type != "cpu"):
            check_device(name, value.device, "the tensor that it scales", device)
            value = value.float()
            check_scale_values(name, value)
            return value if value.shape == tuple(shape) else value.reshape(()).expand(shape)
        if torch.compiler.is_compiling():
            return value.to(device, torch.float32).reshape(()).expand(shape)
        # As a number it needs no copy from the host, which a CUDA graph could not capture.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise ArgumentError(f"{name} must be a number or a tensor, not {value!r}.")
    check_scale_number(name, value)
    if torch.compiler.is_compiling():
        # torch.full would make the value a constant, and compile again for each new one.
        return torch.ones(shape, dtype=torch.float32, device=device) * value
    return torch.full(shape, float(value), dtype=torch.float32, device=device)
