"""NVFP4: E2M1 codes, an E4M3 scale for each 16, and a float32 scale for the tensor."""

import torch

from lowprec.backends.reference.fp8 import decode_e4m3
from lowprec.backends.reference.numerics import divide, finite_magnitudes, largest
from lowprec.formats import (
    E2M1_MAX,
    E4M3_MAX,
    FN,
    FP8_NAN,
    NVFP4_AMAX_FLOOR,
    NVFP4_BLOCK,
    NVFP4_MAX,
)
from lowprec.interfaces import Operand
from lowprec.layouts import LINEAR, pack_nibbles, unpack_nibbles
from lowprec.tensor import QuantizedTensor, nvfp4_tensor, rearranged

# Halfway between the E2M1 magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate(_MIDPOINTS):
        # A tie goes to the even code.
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes


def _decode_e2m1(codes: torch.Tensor) -> torch.Tensor:
    exponent, mantissa = (codes >> 1) & 3, codes & 1
    halves = torch.where(exponent == 0, mantissa, (2 + mantissa) << (exponent.clamp(min=1) - 1))
    return halves * torch.where(codes >= 8, -0.5, 0.5).float()


def global_scale_for(magnitudes: torch.Tensor) -> torch.Tensor:
    return divide(NVFP4_MAX, largest(magnitudes).float().clamp(min=NVFP4_AMAX_FLOOR))


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None, result: Operand) -> QuantizedTensor:
    blocks = x.float().contiguous().unflatten(-1, (x.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK))
    magnitudes = finite_magnitudes(blocks)
    global_scale = global_scale_for(magnitudes) if global_scale is None else global_scale.clone()
    scale = (global_scale * (magnitudes.amax(-1) * (1 / E2M1_MAX))).clamp(max=E4M3_MAX).to(FN)
    rounded = decode_e4m3(scale)
    multiplier = torch.where(rounded == 0, 0.0, divide(1.0, rounded * divide(1.0, global_scale)))
    codes = _encode_e2m1(blocks * multiplier[..., None])

    poisoned = ~blocks.isfinite().all(-1)
    data = pack_nibbles(codes.masked_fill_(poisoned[..., None], 0).flatten(-2))
    scale = scale.view(torch.uint8).masked_fill(poisoned, FP8_NAN[FN])
    return rearranged(
        nvfp4_tensor(data, scale, global_scale, LINEAR, x.shape, x.dtype), result.layout or LINEAR
    )


def _block_scaled(q: QuantizedTensor) -> torch.Tensor:
    q = rearranged(q, LINEAR)
    every_byte = torch.arange(256, device=q.device).to(torch.uint8)
    # One lookup of eight bytes decodes both codes of a byte.
    pairs = _decode_e2m1(unpack_nibbles(every_byte)).view(torch.int64)
    values = pairs.index_select(0, q.data.flatten().int()).view(torch.float32)
    values = values.view(*q.scale.shape, NVFP4_BLOCK)
    return values.mul_(decode_e4m3(q.scale)[..., None]).flatten(-2)


def dequantize(q: QuantizedTensor) -> torch.Tensor:
    assert q.global_scale is not None
    return divide(_block_scaled(q), q.global_scale)


def factors(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    assert q.global_scale is not None
    return _block_scaled(q), divide(1.0, q.global_scale)
