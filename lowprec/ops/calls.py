"""The cache of bound plans, which layers, functions and the operators' bodies share.

An entry fits only tensors like those that it was bound to, in all that the checks, the choice of backend
and the kernel's variant depend on. So those run on a miss alone, and a hit is a call that a miss would
have accepted. The cache belongs to the flags' snapshot, so a reload, an override, a pretence or a new
backend starts another.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from lowprec import validation
from lowprec.envconfig import state
from lowprec.ops.library import needs_operator
from lowprec.platform import is_capturing, made_current
from lowprec.torch_shims import current_gpu_getter, is_watched, tensor_guard

# A model has a few shapes of weight, and each comes at up to a hundred row counts.
MOST_CALLS = 512
# Of one signature: other strides, dtypes, devices and modes.
_MOST_VARIANTS = 16
# Triton compiles one variant for 16-byte alignment and another without, and TMA needs it.
_ALIGNMENT_BITS = 15

Tensors = Sequence[Any]
Bound = Callable[..., Any]


def find(signature: Hashable, tensors: Tensors, directly: bool = False) -> Bound | None:
    """The bound plan that fits. A call made `directly` gets None also if it needs torch's dispatcher.

    `signature` has the call's options, and enough of its shapes that few entries share it.
    """
    entries = state.current().calls.get((signature, *map(type, tensors)), ())
    for present, fits, alignments, is_plain, needs_gradient, bound in entries:
        if not fits(*present(tensors)):
            continue
        for index, alignment in alignments:
            if tensors[index].data_ptr() & _ALIGNMENT_BITS != alignment:
                break
        else:
            is_free = is_plain and not (needs_gradient and torch.is_grad_enabled())
            return bound if is_free or not directly else None
    return None


def _picker(indices: list[int]) -> Callable[[Tensors], Tensors]:
    """Of one index, `itemgetter` would give the bare item."""
    first, *others = indices
    return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))


def _on_its_gpu(bound: Bound, gpu: int) -> Bound:
    current_gpu = current_gpu_getter()

    def run(*tensors: torch.Tensor | None) -> Any:
        if current_gpu() == gpu:
            return bound(*tensors)
        with torch.cuda.device(gpu):
            return bound(*tensors)

    return run


def with_scales_checked(bound: Bound, names: Mapping[int, str], like: torch.Tensor | None) -> Bound:
    """`names` has a call's static scales by index. They are on `like`'s device, and a GPU's pass unread."""
    if like is None or not like.is_cpu:
        return bound

    def run(*tensors: torch.Tensor | None) -> Any:
        for index, name in names.items():
            validation.check_scale_values(name, tensors[index])
        return bound(*tensors)

    return run


def bind_and_keep(signature: Hashable, bind: Callable[..., Bound], options: Any, tensors: Tensors) -> Bound:
    """`bind(options, *tensors)`. The first tensor's device is current then, and at each run."""
    calls = state.current().calls
    device = tensors[0].device
    with made_current(device):
        bound = bind(options, *tensors)
    if device.type == "cuda":
        bound = _on_its_gpu(bound, device.index)
    indices = [index for index, tensor in enumerate(tensors) if tensor is not None]
    present = [tensors[index] for index in indices]
    # A capture passes over a kernel whose known-answer check is due, so a later call must choose again.
    if is_capturing(device) or (fits := tensor_guard(present)) is None:
        return bound
    alignments = [(index, tensors[index].data_ptr() & _ALIGNMENT_BITS) for index in indices]
    is_plain = all(type(tensor) in validation.PLAIN_TYPES for tensor in present)
    needs_gradient = any(tensor.requires_grad for tensor in present)
    entry = (_picker(indices), fits, alignments, is_plain, needs_gradient, bound)
    key = (signature, *map(type, tensors))
    calls[key] = (entry, *calls.get(key, ())[: _MOST_VARIANTS - 1])
    if len(calls) > MOST_CALLS:
        calls.popitem(last=False)
    return bound


def run(bind: Callable[..., Bound], options: Hashable, tensors: Tensors, weight: int = 0) -> Any:
    """A call whose first tensor is its input. `weight` is the index of another whose shape often differs."""
    signature = (bind, options, tensors[0].shape, tensors[weight].shape)
    bound = find(signature, tensors) or bind_and_keep(signature, bind, options, tensors)
    return bound(*tensors)


def shortcut(bind: Callable[..., Bound], weight: int = 0) -> Callable[..., Any]:
    """As `run`, without torch's dispatcher. The function gives None if the call needs its operator."""

    def without_dispatcher(options: Hashable, *tensors: Any) -> Any:
        if is_watched():
            return None
        try:
            signature = (bind, options, tensors[0].shape, tensors[weight].shape)
            bound = find(signature, tensors, directly=True)
        except (AttributeError, RuntimeError, TypeError):  # no plain tensor: the operator's checks say which
            return None
        if bound is None:
            if needs_operator(*tensors):
                return None
            bound = bind_and_keep(signature, bind, options, tensors)
        return bound(*tensors)

    return without_dispatcher
