"""The quantized formats, their constants and the shapes of their parts."""

from collections.abc import Sequence
from enum import Enum

import torch

from lowprec.errors import ArgumentError, suggest

FN = torch.float8_e4m3fn
FNUZ = torch.float8_e4m3fnuz
FP8_DTYPES = (FN, FNUZ)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

E2M1_MAX = 6.0
E4M3_MAX = 448.0
# fnuz reaches 240. Stopping at 224 gives it the same bytes as fn.
FP8_MAX = {FN: E4M3_MAX, FNUZ: E4M3_MAX / 2}
FP8_NAN = {FN: 0x7F, FNUZ: 0x80}
FP8_AMAX_FLOOR = 1e-10
FP8_BLOCK = 128
NVFP4_MAX = E2M1_MAX * E4M3_MAX
NVFP4_AMAX_FLOOR = 1e-12
NVFP4_BLOCK = 16
# The scale bytes that a search tries, from the nearest one. The first wins a tie.
NVFP4_SEARCH_STEPS = (0, -2, -1, 1, 2, 3, 4, 5, 6)


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Format(str, Enum):
    """A number format, with the extent of its scales. Equal to its name: `Format.NVFP4 == "nvfp4"`."""

    NVFP4 = "nvfp4"
    FP8_TENSOR = "fp8_tensor"
    FP8_TOKEN = "fp8_token"
    FP8_GROUP = "fp8_group"
    FP8_BLOCK = "fp8_block"

    def __str__(self) -> str:
        return self.value


_BY_NAME = {format.value: format for format in Format}
_GROUP_SIZES = {"nvfp4": NVFP4_BLOCK, "fp8_group": FP8_BLOCK, "fp8_block": FP8_BLOCK}


def parse_format(name: Format | str) -> Format:
    if isinstance(name, Format):
        return name
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ArgumentError(f"Unknown format {name!r}: {suggest(name, _BY_NAME)}")
    return _BY_NAME[name]


def resolve_group_size(format: Format, group_size: int | None) -> int | None:
    """How many values along K share a scale; None where one scale spans the row."""
    default = _GROUP_SIZES.get(format.value)
    if group_size is None or group_size == default:
        return default
    if format is not Format.FP8_GROUP:
        raise ArgumentError(f"group_size={group_size!r} does not apply to {format.value}; use fp8_group.")
    if isinstance(group_size, bool) or not isinstance(group_size, int) or group_size < 1:
        raise ArgumentError(f"group_size must be a positive integer, not {group_size!r}.")
    return group_size


def scale_shape(format: Format, shape: Sequence[int], group_size: int | None) -> tuple[int, ...]:
    """The shape of the scales of a tensor of `shape`, in the linear layout."""
    if format is Format.FP8_TENSOR:
        return (1,)
    groups = 1 if group_size is None else ceil_div(shape[-1], group_size)
    if format is Format.FP8_BLOCK:
        rows = shape[-2] if len(shape) > 1 else 1
        return (*shape[:-2], ceil_div(rows, FP8_BLOCK), groups)
    return (*shape[:-1], groups)


def rescaled(scale: torch.Tensor, old: torch.dtype, new: torch.dtype) -> torch.Tensor:
    """fnuz reaches half as far as fn, so it needs twice the scale to cover the same inputs."""
    return scale if new == old else scale * (FP8_MAX[old] / FP8_MAX[new])


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot index or fill every FP8 type on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def convert_fp8(data: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn fn codes into fnuz or back. A byte is worth half as much in fnuz, so the scale makes up for it.

    0x80 is -0 in fn and the only NaN in fnuz. 0x7F and 0xFF are NaN in fn and +-240 in fnuz, which has
    no fn byte and saturates to +-224.
    """
    codes = data.view(torch.uint8)
    top, sign_only = (codes & 0x7F) == 0x7F, codes == 0x80
    if data.dtype == FN:
        return codes.masked_fill(sign_only, 0).masked_fill(top, FP8_NAN[FNUZ]).view(FNUZ), scale * 2
    return torch.where(top, codes - 1, codes).masked_fill(sign_only, FP8_NAN[FN]).view(FN), scale * 0.5
