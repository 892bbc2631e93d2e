import torch

from aiter.jit.core import HALVES, encode, fp8_of, memory, recorded, require, require_alignment, scale_for

_GROUPS, _GROUP_FLOOR = (32, 64, 128), 1e-10


def _values(x, quant_dtype):
    require(x.dtype in HALVES, "16-bit input")
    require(quant_dtype == fp8_of(x), "the chip's FP8 type")
    require_alignment(x)
    return memory(x, *x.shape).float()


def _dynamic(x, scale, quant_dtype, width):
    if scale is not None:
        raise ValueError("The stand-in takes a given scale only for a tensor.")
    require(x.is_contiguous(), "contiguous input")
    values = _values(x, quant_dtype).view(-1, width)
    scale = scale_for(values, quant_dtype, _GROUP_FLOOR if width in _GROUPS else 0)
    return encode(values, scale, quant_dtype).view(x.shape), scale.view(*x.shape[:-1], x.shape[-1] // width)


@recorded
def per_tensor_quant_hip(x, scale=None, quant_dtype=torch.int8):
    values = _values(x, quant_dtype)
    scale = scale_for(values.flatten(), quant_dtype, 0) if scale is None else scale
    return encode(values, memory(scale, 1, dtype=torch.float32), quant_dtype), scale.view(1)


@recorded
def per_token_quant_hip(x, scale=None, quant_dtype=torch.int8):
    return _dynamic(x, scale, quant_dtype, x.shape[-1])


@recorded
def per_group_quant_hip(x, scale=None, quant_dtype=torch.int8, group_size=128):
    require(group_size in _GROUPS, f"a group size among {_GROUPS}")
    return _dynamic(x, scale, quant_dtype, group_size)
