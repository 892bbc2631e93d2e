"""FP8 E4M3, as fn or fnuz, with a float32 scale for each tensor, row, group or block."""

import torch

from lowprec.formats import FP8_MAX, FP8_NAN, Format
from lowprec.formats.fp8 import block_maxima, scale_for, spread
from lowprec.formats.layouts import LINEAR
from lowprec.formats.numerics import divide, finite_magnitudes
from lowprec.interfaces import Operand
from lowprec.tensor import QuantizedTensor, rearranged
from lowprec.validation import usable_or_nan


def decode_e4m3(codes: torch.Tensor) -> torch.Tensor:
    # On a CPU a table is several times faster than torch's cast.
    table = torch.arange(256, device=codes.device).to(torch.uint8).view(codes.dtype).float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def quantize(x: torch.Tensor, scale: torch.Tensor | None, result: Operand) -> QuantizedTensor:
    format, dtype, layout, group_size = result
    assert format is not None
    values = x.float().contiguous()
    limit = FP8_MAX[dtype]
    by_reciprocal = scale is not None or format is Format.FP8_TENSOR
    if scale is None:
        scale = scale_for(block_maxima(finite_magnitudes(values), format.spec, group_size), dtype)
    scale = usable_or_nan(scale).clone(memory_format=torch.contiguous_format)
    each = spread(scale, format.spec, group_size, x.shape)
    scaled = values * divide(1.0, each) if by_reciprocal else divide(values, each)
    codes = scaled.clamp_(-limit, limit).to(dtype).view(torch.uint8)
    data = codes.masked_fill_(~values.isfinite() | each.isnan(), FP8_NAN[dtype]).view(dtype)
    return rearranged(
        QuantizedTensor(data, scale, None, format, LINEAR, group_size, x.dtype), layout or LINEAR
    )


def _codes(q: QuantizedTensor) -> torch.Tensor:
    return decode_e4m3(rearranged(q, LINEAR).data)


def spread_scales(q: QuantizedTensor) -> torch.Tensor:
    return spread(q.scale, q.format.spec, q.group_size, q.shape)


def dequantize(q: QuantizedTensor) -> torch.Tensor:
    return _codes(q).mul_(spread_scales(q))


def factors(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (_codes(q), q.scale) if q.group_size is None else (dequantize(q), None)
