"""What the kernels share."""

import functools
import inspect
import math
from typing import NamedTuple

import torch

from lowprec.platform import real_target

HALVES = (torch.bfloat16, torch.float16)
_FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}


class Call(NamedTuple):
    name: str
    positional: list[str]
    arguments: dict


calls = []


def recorded(kernel):
    signature = inspect.signature(kernel)

    @functools.wraps(kernel)
    def call(*arguments, **options):
        positional = list(signature.parameters)[: len(arguments)]
        calls.append(Call(kernel.__name__, positional, signature.bind(*arguments, **options).arguments))
        return kernel(*arguments, **options)

    return call


def require(holds, what):
    if not holds:
        raise RuntimeError(f"The stand-in needs {what}.")


def fp8_of(tensor):
    return _FP8.get(real_target(tensor.device).arch, torch.uint8)


def memory(tensor, *shape, dtype=None):
    """What a kernel that takes a bare pointer finds there. Reading past the storage raises."""
    dtype = dtype or tensor.dtype
    start = tensor.storage_offset() * tensor.itemsize
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage.narrow(0, start, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def require_alignment(*tensors):
    require(all(tensor.data_ptr() % 16 == 0 for tensor in tensors), "pointers aligned for vector loads")


def scale_for(values, dtype, floor):
    """Of each last axis. The whole range is used, and the maximum passes over NaN."""
    amax = values.abs().nan_to_num(0, torch.inf).amax(-1, keepdim=True)
    return amax.clamp(min=floor) * (1 / torch.finfo(dtype).max)


def encode(values, scale, dtype):
    top = torch.finfo(dtype).max
    # A clamp by min and max instructions gives a number for NaN.
    return (values * scale.reciprocal()).nan_to_num(-top).clamp(-top, top).to(dtype)
