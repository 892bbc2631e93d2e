"""The one path of a layer of experts, from a module, a function or a compiled graph."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from lowprec import torch_shims
from lowprec.activations import Activation
from lowprec.backends.reference.experts import ComposedMoE
from lowprec.binding import BindableMoE, are_views
from lowprec.dispatch import plan_for
from lowprec.formats import parse_format
from lowprec.ops import calls
from lowprec.ops.experts import gradients
from lowprec.ops.experts.layer_problems import Layer, Options, Tensors, checked
from lowprec.ops.library import refuse_tangents
from lowprec.ops.operation import Operator
from lowprec.packing import as_literal, check_parts, from_literal
from lowprec.platform import made_current, real_target

_WHAT = "a layer of quantized experts"
_STATIC_SCALES = {Tensors._fields.index(name): name for name in ("gate_up_input_scale", "down_input_scale")}
_DIFFERENTIABLE = ("x", "topk_weights", "gate_up_bias", "down_bias")


def _encoded(options: Options) -> tuple[str, list[float]]:
    """A SwiGLU's numbers stay apart from the text, because a trace may make them symbols."""
    activations = None if options.activations is None else parse_format(options.activations).value
    packings = (as_literal(options.gate_up), as_literal(options.down))
    name = options.activation.name
    numbers = list(options.activation[1:]) if name == "swiglu" else []
    return str((*packings, name, activations, bool(options.weights_on_input))), numbers


@functools.lru_cache(calls.MOST_CALLS)
def _decoded(text: str, *numbers: float) -> Options:
    gate_up, down, name, activations, weights_on_input = ast.literal_eval(text)
    return Options(
        from_literal(gate_up), from_literal(down), Activation(name, *numbers), activations, weights_on_input
    )


def _checked_in_full(options: Options, *tensors: Any) -> Layer:
    layer = checked(options, *tensors)
    check_parts("gate_up", layer.gate_up.w)
    check_parts("down", layer.down.w)
    return layer


def _bind(options: Options, *tensors: Any) -> Callable[..., torch.Tensor]:
    layer = _checked_in_full(options, *tensors)
    if layer.is_empty:
        return lambda x, *rest: x.new_zeros(x.shape)
    plan = plan_for(layer.problem(real_target(layer.x.device), options))
    if isinstance(plan, ComposedMoE):
        plan = ComposedMoE(plan.problem, plan_for)
    readable = plan.readable(*layer) if isinstance(plan, BindableMoE) else None
    if readable is None or not are_views(plan.tensors(*readable), tensors):
        return lambda *tensors: plan(*checked(options, *tensors))
    return calls.with_scales_checked(plan.bind_readable(*readable), _STATIC_SCALES, layer.x)


_WEIGHT = Tensors._fields.index("gate_up")
_without_dispatcher = calls.shortcut(_bind, _WEIGHT)


def _body(text: str, numbers: list[float], *tensors: Any) -> torch.Tensor:
    refuse_tangents(_WHAT, tensors)
    return calls.run(_bind, _decoded(text, *numbers), tensors, _WEIGHT)


def run_experts(options: Options, *tensors: Any) -> torch.Tensor:
    """`tensors` are those of `Tensors`."""
    out = _without_dispatcher(options, *tensors)
    if out is not None:
        return out
    # The body checks again, and the TorchScript tracer cannot record the checks' views.
    if torch.compiler.is_compiling() or not torch_shims.is_jit_tracing():
        layer = checked(options, *tensors)
        scales = {
            "gate_up_input_scale": layer.gate_up.input_scale,
            "down_input_scale": layer.down.input_scale,
        }
        tensors = Tensors(*tensors)._replace(**scales)
    refuse_tangents(_WHAT, tensors)
    return torch.ops.lowprec.moe.default(*_encoded(options), *tensors)


def _fake_gradients(
    text: str, numbers: list[float], needed: list[bool], gradient: torch.Tensor, *given: Any
) -> list[torch.Tensor]:
    tensors = Tensors(*given)
    inputs = [
        getattr(tensors, name) for name, is_needed in zip(_DIFFERENTIABLE, needed, strict=True) if is_needed
    ]
    return [each.new_empty(each.shape) for each in inputs]


def _gradients(
    text: str, numbers: list[float], needed: list[bool], gradient: torch.Tensor, *tensors: Any
) -> list[torch.Tensor]:
    options = _decoded(text, *numbers)
    layer = _checked_in_full(options, *tensors)
    if layer.is_empty:
        return [each.zero_() for each in _fake_gradients(text, numbers, needed, gradient, *tensors)]
    problem = layer.problem(real_target(gradient.device), options)
    with made_current(gradient.device):
        results = gradients.moe_gradients(problem, gradient, layer.x, layer.routing, layer[2:], needed)
    return [each.contiguous() for each in results]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = inputs[:2]
    ctx.save_for_backward(*inputs[2:])


@once_differentiable
def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needs = Tensors(*ctx.needs_input_grad[2:])
    needed = [bool(getattr(needs, name)) for name in _DIFFERENTIABLE]
    results = _GRADIENTS.overload(*ctx.options, needed, gradient, *ctx.saved_tensors)
    names = [name for name in _DIFFERENTIABLE if getattr(needs, name)]
    by_name = dict(zip(names, results, strict=True))
    return None, None, *(by_name.get(name) for name in Tensors._fields)


_REQUIRED = ("x", "topk_ids", "topk_weights", "gate_up", "gate_up_scale", "down", "down_scale")
_TENSORS = ", ".join(f"Tensor{'' if name in _REQUIRED else '?'} {name}" for name in Tensors._fields)
OPERATOR = Operator(
    "moe",
    f"(str options, float[] swiglu, {_TENSORS}) -> Tensor",
    _body,
    lambda text, numbers, x, *rest: x.new_empty(x.shape),
    shortcut=lambda text, numbers, *tensors: (
        None if torch_shims.is_watched() else _without_dispatcher(_decoded(text, *numbers), *tensors)
    ),
)
_GRADIENTS = Operator(
    "moe_gradients",
    f"(str options, float[] swiglu, bool[] needed, Tensor gradient, {_TENSORS}) -> Tensor[]",
    _gradients,
    _fake_gradients,
)
torch.library.register_autograd("lowprec::moe", _backward, setup_context=_remember)
