"""The table of quantized formats. Each family has a file with its constants and its scale arithmetic."""

from collections.abc import Sequence
from enum import Enum

import torch

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import fp8, mx, nvfp4
from lowprec.formats.fp8 import (
    E4M3_MAX,
    FN,
    FNUZ,
    FP8_AMAX_FLOOR,
    FP8_BLOCK,
    FP8_DTYPES,
    FP8_MAX,
    FP8_NAN,
    rescaled,
)
from lowprec.formats.layouts import LAYOUTS, LINEAR, PUBLIC_LAYOUTS
from lowprec.formats.numerics import as_bits, ceil_div, next_power_of_2
from lowprec.formats.nvfp4 import E2M1_MAX, NVFP4_AMAX_FLOOR, NVFP4_BLOCK, NVFP4_MAX, NVFP4_SEARCH_STEPS
from lowprec.formats.spec import FormatSpec, Shape

__all__ = [
    "E2M1_MAX",
    "E4M3_MAX",
    "FLOAT_DTYPES",
    "FN",
    "FNUZ",
    "FP8_AMAX_FLOOR",
    "FP8_BLOCK",
    "FP8_DTYPES",
    "FP8_MAX",
    "FP8_NAN",
    "NVFP4_AMAX_FLOOR",
    "NVFP4_BLOCK",
    "NVFP4_MAX",
    "NVFP4_SEARCH_STEPS",
    "Format",
    "as_bits",
    "ceil_div",
    "check_layout",
    "check_scale_rule",
    "check_width",
    "family",
    "next_power_of_2",
    "parse_format",
    "part_shapes",
    "rescaled",
    "resolve_group_size",
    "scale_shape",
]

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Format(str, Enum):
    """A number format, with the extent of its scales. Equal to its name: `Format.NVFP4 == "nvfp4"`."""

    spec: FormatSpec

    NVFP4 = "nvfp4", nvfp4.SPEC
    FP8_TENSOR = "fp8_tensor", fp8.PER_TENSOR
    FP8_TOKEN = "fp8_token", fp8.PER_TOKEN
    FP8_GROUP = "fp8_group", fp8.PER_GROUP
    FP8_BLOCK = "fp8_block", fp8.PER_BLOCK
    MXFP4 = "mxfp4", mx.MXFP4
    MXFP8 = "mxfp8", mx.MXFP8

    def __new__(cls, name: str, spec: FormatSpec | None = None) -> "Format":
        assert spec is not None
        member = str.__new__(cls, name)
        member._value_ = name
        member.spec = spec
        return member

    def __str__(self) -> str:
        return self.value


_BY_NAME = {format.value: format for format in Format}


def family(*names: str) -> tuple[Format, ...]:
    """The formats of these families."""
    return tuple(format for format in Format if format.spec.family in names)


def parse_format(name: Format | str) -> Format:
    if isinstance(name, Format):
        return name
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ArgumentError(f"Unknown format {name!r}: {suggest(name, _BY_NAME)}")
    return _BY_NAME[name]


def resolve_group_size(format: Format, group_size: int | None) -> int | None:
    """How many values along K share a scale; None where one scale spans the row."""
    default = format.spec.block_columns
    if group_size is None or group_size == default:
        return default
    if not format.spec.takes_group_size:
        raise ArgumentError(f"group_size={group_size!r} does not apply to {format.value}; use fp8_group.")
    if isinstance(group_size, bool) or not isinstance(group_size, int) or group_size < 1:
        raise ArgumentError(f"group_size must be a positive integer, not {group_size!r}.")
    return group_size


def check_width(format: Format, k: int) -> None:
    block = format.spec.block_columns or 1
    if format.spec.needs_whole_blocks and k % block:
        raise ArgumentError(
            f"{format.value} needs a last dimension that is a multiple of {block}, not {k}; "
            "pad it or use an FP8 format."
        )


def check_scale_rule(scale_rule: str | None, format: Format) -> None:
    if scale_rule is None:
        return
    if format.spec.scale_rule is None:
        raise ArgumentError(f"scale_rule does not apply to {format.value}; leave it out.")
    if scale_rule not in mx.SCALE_RULES:
        raise ArgumentError(f"Unknown scale_rule {scale_rule!r}: {suggest(scale_rule, mx.SCALE_RULES)}")


def check_layout(layout: str, format: Format) -> None:
    if layout not in PUBLIC_LAYOUTS:
        raise ArgumentError(f"Unknown layout {layout!r}: {suggest(layout, PUBLIC_LAYOUTS)}")
    if layout not in format.spec.layouts:
        owners = ", ".join(each.value for each in Format if layout in each.spec.layouts)
        own = ", ".join(map(repr, format.spec.layouts))
        raise ArgumentError(f"Layout {layout!r} is for {owners}; {format.value} has only {own}.")


def scale_shape(format: Format, shape: Sequence[int], group_size: int | None) -> Shape:
    """The shape of the scales of a tensor of `shape`, in the linear layout."""
    return format.spec.scale_shape(shape, group_size)


def part_shapes(
    format: Format, shape: Sequence[int], layout: str = LINEAR, group_size: int | None = None
) -> tuple[Shape, Shape]:
    """The shapes of the codes and of the scales of a tensor of `shape`, as `layout` stores them."""
    return LAYOUTS[layout].padded(format.spec.data_shape(shape), format.spec.scale_shape(shape, group_size))
