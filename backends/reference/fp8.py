"""FP8 E4M3, as fn or fnuz, with a float32 scale for each tensor, row, group or block."""

import torch
import torch.nn.functional as F

from lowprec.backends.reference.numerics import divide, finite_magnitudes, largest
from lowprec.formats import FP8_AMAX_FLOOR, FP8_BLOCK, FP8_MAX, FP8_NAN, Format, ceil_div, scale_shape
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import Operand
from lowprec.tensor import QuantizedTensor, rearranged
from lowprec.validation import usable_or_nan


def decode_e4m3(codes: torch.Tensor) -> torch.Tensor:
    # On a CPU a table is several times faster than torch's cast.
    table = torch.arange(256, device=codes.device).to(torch.uint8).view(codes.dtype).float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def _group_maxima(magnitudes: torch.Tensor, size: int) -> torch.Tensor:
    groups = ceil_div(magnitudes.shape[-1], size)
    padded = F.pad(magnitudes, (0, groups * size - magnitudes.shape[-1]))
    return padded.unflatten(-1, (groups, size)).amax(-1)


def _amax(x: torch.Tensor, format: Format, group_size: int | None) -> torch.Tensor:
    magnitudes = finite_magnitudes(x)
    if format is Format.FP8_TENSOR or x.numel() == 0:
        return largest(magnitudes).expand(scale_shape(format, x.shape, group_size))
    maxima = _group_maxima(magnitudes, min(group_size or x.shape[-1], x.shape[-1]))
    if format is Format.FP8_BLOCK:
        return _group_maxima(torch.atleast_2d(maxima).mT, FP8_BLOCK).mT
    return maxima


def _spread(scale: torch.Tensor, format: Format, group_size: int | None, shape: torch.Size) -> torch.Tensor:
    """The scales in a shape that broadcasts over the values."""
    if format is Format.FP8_BLOCK:
        scale = scale.repeat_interleave(FP8_BLOCK, -2)[..., : shape[-2], :] if len(shape) > 1 else scale[0]
    return (
        scale
        if group_size is None
        else scale.repeat_interleave(min(group_size, shape[-1]), -1)[..., : shape[-1]]
    )


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return divide(amax.clamp(min=FP8_AMAX_FLOOR), FP8_MAX[dtype])


def quantize(x: torch.Tensor, scale: torch.Tensor | None, result: Operand) -> QuantizedTensor:
    format, dtype, layout, group_size = result
    assert format is not None
    values, limit = x.float().contiguous(), FP8_MAX[dtype]
    by_reciprocal = scale is not None or format is Format.FP8_TENSOR
    if scale is None:
        scale = scale_for(_amax(values, format, group_size), dtype)
    scale = usable_or_nan(scale).clone(memory_format=torch.contiguous_format)
    spread = _spread(scale, format, group_size, x.shape)
    scaled = values * divide(1.0, spread) if by_reciprocal else divide(values, spread)
    codes = scaled.clamp_(-limit, limit).to(dtype).view(torch.uint8)
    data = codes.masked_fill_(~values.isfinite() | spread.isnan(), FP8_NAN[dtype]).view(dtype)
    return rearranged(
        QuantizedTensor(data, scale, None, format, LINEAR, group_size, x.dtype), layout or LINEAR
    )


def _codes(q: QuantizedTensor) -> torch.Tensor:
    return decode_e4m3(rearranged(q, LINEAR).data)


def spread_scales(q: QuantizedTensor) -> torch.Tensor:
    return _spread(q.scale, q.format, q.group_size, q.shape)


def dequantize(q: QuantizedTensor) -> torch.Tensor:
    return _codes(q).mul_(spread_scales(q))


def factors(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (_codes(q), q.scale) if q.group_size is None else (dequantize(q), None)
