"""MXFP4 and MXFP8: E2M1 or E4M3 codes, and a power of two (E8M0) as the scale of each 32."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lowprec.backends.reference import nvfp4
from lowprec.backends.reference.fp8 import decode_e4m3
from lowprec.formats import E4M3_MAX, FN, Format
from lowprec.formats.layouts import LINEAR, pack_nibbles
from lowprec.formats.mx import E8M0_NAN, MX_BLOCK, MX_SEARCH_STEPS, rule_offset
from lowprec.interfaces import Operand
from lowprec.tensor import QuantizedTensor, assemble, rearranged

_LARGEST_SCALE = E8M0_NAN - 1


class Codec(NamedTuple):
    """Of an element type, between float32 values and `data`."""

    encode: Callable[[torch.Tensor], torch.Tensor]
    decode: Callable[[torch.Tensor], torch.Tensor]
    round: Callable[[torch.Tensor], torch.Tensor]


def _encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(FN)


CODECS = {
    "e2m1": Codec(lambda x: pack_nibbles(nvfp4.encode_e2m1(x)), nvfp4.decode_packed, nvfp4.round_to_e2m1),
    "e4m3": Codec(_encode_e4m3, decode_e4m3, lambda x: decode_e4m3(_encode_e4m3(x))),
}


def decode_e8m0(scale: torch.Tensor) -> torch.Tensor:
    """A byte is a float32's exponent field, but 0 is 2^-127 and 255 is NaN. Both set the next bit."""
    byte = scale.int()
    is_special = (byte == 0) | (byte == E8M0_NAN)
    return (byte << 23 | is_special.int() << 22).view(torch.float32)


def block_scale(amax: torch.Tensor, format: Format, scale_rule: str | None = None) -> torch.Tensor:
    """The byte of a finite float32 amax, as int32."""
    return ((amax.view(torch.int32) + rule_offset(format.spec, scale_rule)) >> 23).clamp_(min=0)


def nearby_scales(scale: torch.Tensor) -> torch.Tensor:
    """The candidates of a search, along a new first dimension."""
    return torch.stack([scale + step for step in MX_SEARCH_STEPS]).clamp_(0, _LARGEST_SCALE)


def _scaled(blocks: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return blocks * decode_e8m0(_LARGEST_SCALE - scale)[..., None]


def _best_scale(blocks: torch.Tensor, own: torch.Tensor, codec: Codec) -> torch.Tensor:
    best = own
    least = torch.full_like(own, torch.inf, dtype=torch.float32)
    for candidate in nearby_scales(own):
        scaled = _scaled(blocks, candidate)
        # In units of the rule's own scale, where no square overflows.
        errors = (codec.round(scaled) - scaled).mul_(decode_e8m0(127 + candidate - own)[..., None])
        errors.mul_(errors)
        # A fixed order of additions gives every device the same choice.
        while errors.shape[-1] > 1:
            errors = errors[..., 0::2] + errors[..., 1::2]
        best = torch.where(errors[..., 0] < least, candidate, best)
        least = least.minimum(errors[..., 0])
    return best


def quantize(
    x: torch.Tensor, given: None, result: Operand, searches: bool = False, scale_rule: str | None = None
) -> QuantizedTensor:
    format = result.format
    assert format is not None
    codec = CODECS[format.spec.element.name]
    blocks = x.float().contiguous().unflatten(-1, (x.shape[-1] // MX_BLOCK, MX_BLOCK))
    poisoned = ~blocks.isfinite().all(-1)
    blocks = blocks.masked_fill(poisoned[..., None], 0)
    scale = block_scale(blocks.abs().amax(-1), format, scale_rule)
    if searches:
        scale = _best_scale(blocks, scale, codec)
    data = codec.encode(_scaled(blocks, scale).flatten(-2))
    scale = scale.masked_fill(poisoned, E8M0_NAN).to(torch.uint8)
    linear = assemble(data, scale, None, format, LINEAR, MX_BLOCK, x.dtype, x.shape)
    return rearranged(linear, result.layout or LINEAR)


def dequantize(q: QuantizedTensor) -> torch.Tensor:
    q = rearranged(q, LINEAR)
    values = CODECS[q.format.spec.element.name].decode(q.data).view(*q.scale.shape, MX_BLOCK)
    return values.mul_(decode_e8m0(q.scale.view(torch.uint8))[..., None]).flatten(-2)


def factors(q: QuantizedTensor) -> tuple[torch.Tensor, None]:
    return dequantize(q), None
