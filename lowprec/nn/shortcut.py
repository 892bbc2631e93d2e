"""An eager layer's way past the checks and the dispatch, for a call just like an earlier one."""

from collections.abc import Hashable
from typing import Any

import torch

from lowprec.backends.triton.replay import Recording, recording
from lowprec.dispatch import choose, is_built_in
from lowprec.envconfig import state
from lowprec.ops import gemm
from lowprec.platform import is_capturing, real_target

# With more rows the GPU takes longer than the host.
_MOST_ROWS = 1024
_MOST_REPLAYS = 2048
_NEW, _SEEN, _NEVER = object(), object(), object()


def _runs_our_kernels(layer: Any, x: torch.Tensor) -> bool:
    """A vendor's or a user's kernel would go unrecorded."""
    w, bias, target = layer.weight, layer.bias, real_target(x.device)
    request = gemm.activation_request(
        x, w, bias, layer.activations, layer.input_scale, layer.input_global_scale
    )
    if request is None:
        product = gemm.mm_problem(target, x, w, bias, x.dtype)
    else:
        product = gemm.linear_problem(target, x, request, w, bias, x.dtype)
    backends = {
        choose(problem, state.current()).backend for problem in (product, product.quantize) if problem
    }
    # ROCm has never run a replay.
    return target.vendor == "nvidia" and backends <= {"triton", "hopper"} and all(map(is_built_in, backends))


def _first_calls(layer: Any, x: torch.Tensor, key: Hashable, tensors: list[torch.Tensor]) -> torch.Tensor:
    """The first makes plans and runs checks, so the second is the one to record."""
    replays = state.current().replays
    if key not in replays or not _runs_our_kernels(layer, x):
        out = layer.checked_forward(x)
        if len(replays) >= _MOST_REPLAYS:
            replays.clear()
        # A capture puts the checks off.
        if x.numel() <= _MOST_ROWS * layer.in_features and not is_capturing(x.device):
            replays[key] = _NEVER if key in replays else _SEEN
        return out
    token = recording.set(record := Recording(tensors))
    try:
        with record:
            out = layer.checked_forward(x)
    finally:
        recording.reset(token)
    replays[key] = record.replay(out) or _NEVER
    return out


def forward(
    layer: Any, x: torch.Tensor, facts: Hashable, parts: tuple[torch.Tensor | None, ...]
) -> torch.Tensor:
    """`layer.checked_forward(x)`, which may depend on nothing but x, `facts` and `parts`."""
    key, addresses, device = [facts], [], x.get_device()
    for tensor in (x, *parts):
        if tensor is None:
            key.append(None)
        elif type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.get_device() == device:
            addresses.append(address := tensor.data_ptr())
            # Triton compiles one kernel for 16-byte alignment, and another without.
            key.append((tensor.dtype, tensor.shape, tensor.stride(), address & 15))
        else:
            return layer.checked_forward(x)
    replay = state.current().replays.get(whole := (device, *key), _NEW)
    if replay is _NEVER or device != torch.cuda.current_device():
        return layer.checked_forward(x)
    if replay is _NEW or replay is _SEEN:
        return _first_calls(layer, x, whole, [tensor for tensor in (x, *parts) if tensor is not None])
    return replay(x, addresses, torch._C._cuda_getCurrentRawStream(device))
