"""The private names of torch that lowprec uses, each with its reason. tests/core/test_shims.py holds them."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules import module as nn_module

__all__ = ["DynamicOutputShapeException", "FunctionalTensor"]

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_transformed = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
# The public question needs the device's type, which takes longer to fetch than this takes to answer.
is_any_autocast_on = torch._C._is_any_autocast_enabled


def has_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a tracer, a mode or a transform follows torch's operators, and so would miss a bare launch."""
    return bool(
        is_compiling()
        or _dispatch_modes()
        or _function_modes()
        or is_jit_tracing()
        or _is_transformed()
        or forward_ad._current_level >= 0
    )


def is_traced_before_dispatch() -> bool:
    """That tracer's mode is on neither stack. It shows in the dispatch keys, which `tensor_guard` sees."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def tensor_guard(tensors: list[torch.Tensor]) -> Callable[..., bool] | None:
    """torch.compile's own test that tensors are like these, in a fifth of the time that Python would take.

    It compares types, dtypes, devices, shapes, strides, requires_grad and dispatch keys, which tell a lazy
    view or a wrapper. It holds no tensor. None if one comes twice, since that never passes.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check if guards.check(*tensors) else None


def bypass_dispatcher(overload: Any, shortcut: Callable[..., Any]) -> None:
    """Let `shortcut` answer the calls of one of our own operators, unless it returns None.

    Inductor's code calls the operator, and the way through the dispatcher and back into Python takes as
    long as all the rest of a GEMM. Do this before any other use: an operator hashes as this attribute.
    """
    dispatched = overload._op
    names = [argument.name for argument in overload._schema.arguments]

    def call(*arguments: Any, **named: Any) -> Any:
        # Inductor names the last arguments, if they have defaults.
        if named:
            if [*named] != names[len(arguments) :]:
                return dispatched(*arguments, **named)
            arguments = (*arguments, *named.values())
        result = shortcut(*arguments)
        return dispatched(*arguments) if result is None else result

    overload._op = call


def may_have_tangent(tensor: torch.Tensor) -> bool:
    """One transform's wrapper can hide another's tangent."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None


def needs_module_call(module: torch.nn.Module) -> bool:
    """Whether `module(...)` does more than `module.forward(...)`, which is a microsecond quicker."""
    return bool(
        is_compiling()
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module._compiled_call_impl
        or nn_module._global_forward_pre_hooks
        or nn_module._global_forward_hooks
        or nn_module._global_backward_pre_hooks
        or nn_module._global_backward_hooks
    )


def untraced(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, less its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def inductor_is_imported() -> bool:
    return "torch._inductor.fx_passes.post_grad" in sys.modules


def rewrite_in_inductor(overload: Any, rewrite: Callable[[torch.fx.Node], None]) -> None:
    """Hand `rewrite` each call of an operator. The public hook is one slot, which hosts such as vLLM fill."""
    from torch._inductor import pattern_matcher
    from torch._inductor.fx_passes.post_grad import pass_patterns

    calls = pattern_matcher.CallFunctionVarArgs(overload)
    register = pattern_matcher.register_graph_pattern(calls, pass_dict=pass_patterns[0])  # type: ignore[arg-type]
    register(lambda match, *_: rewrite(match.nodes[0]))


def graph_for_inductor(function: Callable[..., Any], *fakes: Any) -> torch.fx.Graph:
    """In the operators that Inductor has left at that stage."""
    from torch._inductor.pattern_matcher import fwd_only

    with fakes[0].fake_mode:
        return fwd_only(function, fakes).graph


def traced_sizes(fake: Any) -> list[int]:
    """The sizes in the call that is being traced, with no guard. 0 for one that depends on data."""
    return [size if isinstance(size, int) else size.node.hint or 0 for size in fake.shape]


def current_gpu_getter() -> Callable[[], int]:
    """`torch.cuda.current_device` for a process that has a GPU tensor, less its check for a first use."""
    return torch._C._cuda_getDevice


def stream_getter(gpu: int) -> Callable[[], int]:
    """The handle of the current stream. The public way builds a Stream, in a launch's own time."""
    return partial(torch._C._cuda_getCurrentRawStream, gpu)


def allocator(like: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes empty tensors of `like`'s shape, strides and dtype. A GPU must be the current one.

    Inductor's own allocation passes by the dispatcher, and takes a third of `torch.empty`'s time.
    """
    if device.type == "cuda":
        empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        return partial(empty, tuple(like.shape), like.stride(), like.dtype)
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=device)
