"""The cache of bound plans, which layers, functions and the operators' bodies share.

Its key holds all that the checks, the choice of backend and the kernel's variant depend on. So those run
on a miss alone, and a hit is a call that a miss would have accepted. The cache belongs to the flags'
snapshot, so a reload, an override, a pretence or a new backend starts another.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from lowprec.envconfig import state
from lowprec.platform import is_capturing
from lowprec.torch_shims import current_gpu_getter
from lowprec.validation import PLAIN_TYPES

# A model has a few shapes of weight. With each at a hundred row counts, this is about 3 MB.
MOST_CALLS = 512
# Triton compiles one variant for 16-byte alignment and another without, and TMA needs it.
_ALIGNMENT_BITS = 15

Tensors = Sequence[torch.Tensor | None]
Bound = Callable[..., Any]


def key_of(options: Hashable, tensors: Tensors, trains: bool = False) -> Hashable | None:
    """None if a kernel cannot read a tensor as it is, or if `trains` and one needs a gradient."""
    key = [options]
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            elif (
                type(tensor) in PLAIN_TYPES
                and not (tensor.is_neg() or (trains and tensor.requires_grad))
                and (address := tensor.data_ptr())
            ):
                key.append(
                    (tensor.dtype, tensor.shape, tensor.stride(), tensor.device, address & _ALIGNMENT_BITS)
                )
            else:
                return None
    except RuntimeError:  # sparse and nested tensors have no address or no strides
        return None
    return tuple(key)


def _on_its_gpu(bound: Bound, gpu: int) -> Bound:
    current_gpu = current_gpu_getter()

    def run(*tensors: torch.Tensor | None) -> Any:
        if current_gpu() == gpu:
            return bound(*tensors)
        with torch.cuda.device(gpu):
            return bound(*tensors)

    return run


def bound_for(key: Hashable | None, bind: Callable[..., Bound], options: Any, tensors: Tensors) -> Bound:
    """The cached `bind(options, *tensors)`. The first tensor's device is current while the result runs."""
    calls = state.current().calls
    if (bound := calls.get(key)) is not None:
        return bound
    bound = bind(options, *tensors)
    assert tensors[0] is not None
    device = tensors[0].device
    if device.type == "cuda":
        bound = _on_its_gpu(bound, device.index)
    # A capture passes over a kernel whose known-answer check is due. A later call must choose again.
    if key is not None and not is_capturing(device):
        calls[key] = bound
        if len(calls) > MOST_CALLS:
            calls.popitem(last=False)
    return bound
