"""NVFP4: E2M1 codes, an E4M3 scale for each 16, and a float32 scale for the tensor."""

import torch

from lowprec.backends.reference.fp8 import decode_e4m3
from lowprec.formats import (
    E2M1_MAX,
    E4M3_MAX,
    FN,
    FP8_NAN,
    NVFP4_BLOCK,
    NVFP4_SEARCH_STEPS,
)
from lowprec.formats.layouts import LINEAR, pack_nibbles, unpack_nibbles
from lowprec.formats.numerics import divide, finite_magnitudes
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.interfaces import Operand
from lowprec.tensor import QuantizedTensor, nvfp4_tensor, rearranged
from lowprec.validation import usable_or_nan

# Halfway between the E2M1 magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# A search goes through this many blocks at a time: what stays in a CPU's cache, or fills a GPU.
_SEARCHED_ON_CPU = 2**10
_SEARCHED_ON_GPU = 2**17


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate(_MIDPOINTS):
        # A tie goes to the even code.
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes


def _decode_e2m1(codes: torch.Tensor) -> torch.Tensor:
    exponent = (codes >> 1) & 3
    mantissa = codes & 1
    halves = torch.where(exponent == 0, mantissa, (2 + mantissa) << (exponent.clamp(min=1) - 1))
    return halves * torch.where(codes >= 8, -0.5, 0.5).float()


def round_to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Their step is half of max(2^floor(log2 |x|), 1), and that is the last place of `large`."""
    values = values.clamp(-E2M1_MAX, E2M1_MAX)
    large = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return values.add_(large).sub_(large)


def block_scale(amax: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    return (global_scale * (amax * (1 / E2M1_MAX))).clamp(max=E4M3_MAX).to(FN)


def _multiplier(scale: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    return torch.where(scale == 0, 0.0, divide(1.0, scale * divide(1.0, global_scale)))


def nearby_scales(scale: torch.Tensor) -> torch.Tensor:
    """The candidates of a search, along a new first dimension."""
    codes = scale.view(torch.uint8).int()
    return (
        torch.stack([codes + step for step in NVFP4_SEARCH_STEPS])
        .clamp_(0, FP8_NAN[FN] - 1)
        .to(torch.uint8)
        .view(FN)
    )


def _best_scale(blocks: torch.Tensor, nearest: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    candidates = nearby_scales(nearest)
    values = blocks.t().contiguous()[:, None]
    scales = decode_e4m3(candidates)
    errors = (
        round_to_e2m1(values * _multiplier(scales, global_scale)).mul_(scales).sub_(values * global_scale)
    )
    # A fixed order of additions gives every device the same choice.
    errors = errors.mul_(errors)[:8] + errors[8:]
    while len(errors) > 1:
        errors = errors[0::2] + errors[1::2]
    return candidates.view(torch.uint8).gather(
        0, errors[0].nan_to_num_(torch.inf, torch.inf).min(0, keepdim=True).indices
    )[0]


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | None, result: Operand, searches: bool = False
) -> QuantizedTensor:
    blocks = x.float().contiguous().unflatten(-1, (x.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK))
    magnitudes = finite_magnitudes(blocks)
    global_scale = global_scale_for(magnitudes) if global_scale is None else usable_or_nan(global_scale)
    scale = block_scale(magnitudes.amax(-1), global_scale)
    if searches and x.numel():
        size = _SEARCHED_ON_CPU if x.is_cpu else _SEARCHED_ON_GPU
        parts = zip(blocks.view(-1, NVFP4_BLOCK).split(size), scale.view(-1).split(size), strict=True)
        scale = torch.cat([_best_scale(*part, global_scale) for part in parts]).view(scale.shape).view(FN)
    codes = encode_e2m1(blocks * _multiplier(decode_e4m3(scale), global_scale)[..., None])

    poisoned = ~blocks.isfinite().all(-1) | global_scale.isnan()
    data = pack_nibbles(codes.masked_fill_(poisoned[..., None], 0).flatten(-2))
    scale = scale.view(torch.uint8).masked_fill(poisoned, FP8_NAN[FN])
    return rearranged(
        nvfp4_tensor(data, scale, global_scale, LINEAR, x.shape, x.dtype), result.layout or LINEAR
    )


def decode_packed(data: torch.Tensor) -> torch.Tensor:
    """The values of packed codes, flat."""
    every_byte = torch.arange(256, device=data.device).to(torch.uint8)
    # One lookup of eight bytes decodes both codes of a byte.
    pairs = _decode_e2m1(unpack_nibbles(every_byte)).view(torch.int64)
    return pairs.index_select(0, data.flatten().int()).view(torch.float32)


def _block_scaled(q: QuantizedTensor) -> torch.Tensor:
    q = rearranged(q, LINEAR)
    values = decode_packed(q.data).view(*q.scale.shape, NVFP4_BLOCK)
    return values.mul_(decode_e4m3(q.scale)[..., None]).flatten(-2)


def dequantize(q: QuantizedTensor) -> torch.Tensor:
    assert q.global_scale is not None
    return divide(_block_scaled(q), q.global_scale)


def factors(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    assert q.global_scale is not None
    return _block_scaled(q), divide(1.0, q.global_scale)
