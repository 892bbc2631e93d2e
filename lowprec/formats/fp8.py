"""FP8 E4M3, as fn or fnuz, with a float32 scale for each tensor, row, group or block."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lowprec.formats.numerics import ceil_div, divide, largest
from lowprec.formats.spec import Element, FormatSpec

FN = torch.float8_e4m3fn
FNUZ = torch.float8_e4m3fnuz
FP8_DTYPES = (FN, FNUZ)
E4M3 = Element("e4m3", 8, FP8_DTYPES)
E4M3_MAX = 448.0
# fnuz reaches 240. Stopping at 224 gives it the same bytes as fn.
FP8_MAX = {FN: E4M3_MAX, FNUZ: E4M3_MAX / 2}
FP8_NAN = {FN: 0x7F, FNUZ: 0x80}
FP8_AMAX_FLOOR = 1e-10
FP8_BLOCK = 128
_SIGN = 0x80
_MAGNITUDE = 0x7F
_EXPONENT_STEP = 0x08

PER_TENSOR = FormatSpec("fp8", E4M3, None, None, torch.float32, by_rows="fp8_token")
PER_TOKEN = FormatSpec("fp8", E4M3, 1, None, torch.float32)
PER_GROUP = FormatSpec("fp8", E4M3, 1, FP8_BLOCK, torch.float32, takes_group_size=True)
PER_BLOCK = FormatSpec("fp8", E4M3, FP8_BLOCK, FP8_BLOCK, torch.float32, by_rows="fp8_group")


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return divide(amax.clamp(min=FP8_AMAX_FLOOR), FP8_MAX[dtype])


def rescaled(scale: torch.Tensor, old: torch.dtype, new: torch.dtype) -> torch.Tensor:
    """fnuz reaches half as far as fn, so it needs twice the scale to cover the same inputs."""
    return scale if new == old else scale * (FP8_MAX[old] / FP8_MAX[new])


def _group_maxima(magnitudes: torch.Tensor, size: int) -> torch.Tensor:
    groups = ceil_div(magnitudes.shape[-1], size)
    padded = F.pad(magnitudes, (0, groups * size - magnitudes.shape[-1]))
    return padded.unflatten(-1, (groups, size)).amax(-1)


def block_maxima(magnitudes: torch.Tensor, spec: FormatSpec, group_size: int | None) -> torch.Tensor:
    """The largest of each block, in the shape of the scales."""
    if spec.block_rows is None or magnitudes.numel() == 0:
        return largest(magnitudes).expand(spec.scale_shape(magnitudes.shape, group_size))
    width = magnitudes.shape[-1]
    maxima = _group_maxima(magnitudes, min(group_size or width, width))
    return maxima if spec.block_rows == 1 else _group_maxima(torch.atleast_2d(maxima).mT, spec.block_rows).mT


def row_scales(scale: torch.Tensor, spec: FormatSpec, shape: Sequence[int]) -> torch.Tensor:
    """The scales with a row for each row of the values."""
    if spec.block_rows is None:
        return scale.expand(*shape[:-1], 1)
    if spec.block_rows == 1:
        return scale
    return scale.repeat_interleave(spec.block_rows, -2)[..., : shape[-2], :] if len(shape) > 1 else scale[0]


def spread(
    scale: torch.Tensor, spec: FormatSpec, group_size: int | None, shape: Sequence[int]
) -> torch.Tensor:
    """The scales in a shape that broadcasts over the values."""
    if group_size is None:
        return scale
    return row_scales(scale, spec, shape).repeat_interleave(min(group_size, shape[-1]), -1)[..., : shape[-1]]


def to_fnuz(data: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A byte is worth half as much in fnuz, so the scale doubles. fn's -0 is fnuz's only NaN."""
    codes = data.view(torch.uint8)
    is_nan = (codes & _MAGNITUDE) == FP8_NAN[FN]
    return codes.masked_fill(codes == _SIGN, 0).masked_fill(is_nan, FP8_NAN[FNUZ]).view(FNUZ), scale * 2


def to_fn(
    data: torch.Tensor, scale: torch.Tensor, spec: FormatSpec, group_size: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same bytes under half the scale, but in a block that holds 240, whose byte is fn's NaN.

    Such a block keeps its scale, and its codes are halved. That is exact but for the last bit of codes
    below 2^-6, which round to even.
    """
    codes = data.view(torch.uint8)
    magnitudes = codes & _MAGNITUDE
    is_by_matrices = spec.block_rows is None and scale.ndim == 3 and magnitudes.numel() > 0
    maxima = (
        magnitudes.amax((1, 2), keepdim=True)
        if is_by_matrices
        else block_maxima(magnitudes, spec, group_size)
    )
    holds_240 = maxima == _MAGNITUDE
    half = magnitudes >> 1
    halved = torch.where(
        magnitudes >= 2 * _EXPONENT_STEP, magnitudes - _EXPONENT_STEP, half + (magnitudes & half & 1)
    )
    converted = torch.where(spread(holds_240, spec, group_size, codes.shape), halved | (codes & _SIGN), codes)
    converted = converted.masked_fill(codes == FP8_NAN[FNUZ], FP8_NAN[FN])
    return converted.view(FN), torch.where(holds_240, scale, scale * 0.5)
