"""Checking the arguments of `moe`, and describing them to dispatch."""

from typing import Any, NamedTuple

import torch

from lowprec import validation
from lowprec.activations import Activation
from lowprec.errors import ArgumentError
from lowprec.formats import Format, check_width, parse_format
from lowprec.interfaces import MoEProblem, Operand, Projection, QuantizeProblem, Routing
from lowprec.ops.experts.problems import check_bias, check_stack, grouped_problem, input_quantize
from lowprec.packing import Packing, unpacked
from lowprec.platform import Target


class Options(NamedTuple):
    gate_up: Packing
    down: Packing
    activation: Activation
    activations: Format | str | None = None  # what to quantize each GEMM's input to
    weights_on_input: bool = False


class Tensors(NamedTuple):
    """The weights' parts may be a layer's integer parameters."""

    x: Any
    topk_ids: Any
    topk_weights: Any
    gate_up: Any
    gate_up_scale: Any
    gate_up_global: Any
    gate_up_bias: Any
    gate_up_input_scale: Any
    down: Any
    down_scale: Any
    down_global: Any
    down_bias: Any
    down_input_scale: Any


class Layer(NamedTuple):
    """A call, checked, in the order in which a plan takes it."""

    x: torch.Tensor
    routing: Routing
    gate_up: Projection
    down: Projection

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.routing.ids.shape, *self.down.w.shape[:2])

    def problem(self, target: Target, options: Options) -> MoEProblem:
        tokens, top_k = self.routing.ids.shape
        dtype = self.x.dtype
        steps = [_quantize(target, dtype, each, options.activations) for each in self[2:]]
        gate_up, down = (
            grouped_problem(
                target, step.result if step else Operand(None, dtype), tokens * top_k, w, bias, dtype, top_k
            )
            for step, (w, bias, _) in zip(steps, self[2:], strict=True)
        )
        down_scale = self.down.input_scale
        return MoEProblem(
            device=self.x.device,
            target=target,
            dtype=dtype,
            gate_up=gate_up,
            down=down,
            top_k=top_k,
            activation=options.activation,
            weights_on_input=options.weights_on_input,
            gate_up_quantize=steps[0],
            down_quantize=steps[1],
            has_expert_scales=down_scale is not None and down_scale.ndim > 0,
        )


def _quantize(
    target: Target, dtype: torch.dtype, projection: Projection, activations: Format | str | None
) -> QuantizeProblem | None:
    scale = projection.input_scale
    if activations is not None and scale is not None and scale.ndim:
        # Under a static scale these give the same bytes, and the rows' experts differ.
        activations = parse_format(activations).spec.by_rows or activations
    step = input_quantize(target, dtype, projection.w, activations)
    return step and step._replace(static=scale is not None)


def _check_shapes(x: torch.Tensor, gate_up: Projection, down: Projection, activation: Activation) -> None:
    experts, hidden, inner = down.w.shape
    rows = 2 * inner if activation.is_gated else inner
    if gate_up.w.shape != (experts, rows, hidden) or x.shape[1] != hidden or (inner == 0 and hidden > 0):
        rule = "2I" if activation.is_gated else "I"
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, gate_up {tuple(gate_up.w.shape)} and down "
            f"{tuple(down.w.shape)}; with act_fn {activation.name!r} they must be [T, H], [E, {rule}, H] and "
            "[E, H, I], where I is not 0."
        )


def _check_routing(x: torch.Tensor, routing: Routing) -> None:
    ids, weights = routing
    validation.check_indices("topk_ids", ids, "T, k", "x", x.device)
    validation.check_float_tensor("topk_weights", weights)
    validation.check_device("topk_weights", weights.device, "x", x.device)
    if ids.shape[0] != x.shape[0] or weights.shape != ids.shape:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, topk_ids {tuple(ids.shape)} and topk_weights "
            f"{tuple(weights.shape)}; they must be [T, H], [T, k] and [T, k]."
        )


def _static_scale(
    name: str, scale: Any, w: Any, activations: Format | str | None, may_be_by_experts: bool
) -> torch.Tensor | None:
    if scale is None:
        return None
    if activations is None:
        raise ArgumentError(f"{name} needs a format in activations, which is None.")
    if not parse_format(activations).spec.takes_static_scale:
        raise ArgumentError(f"{activations} computes all its scales; leave {name} out.")
    is_by_experts = may_be_by_experts and isinstance(scale, torch.Tensor) and scale.numel() != 1
    return validation.as_scale(name, scale, w.shape[:1] if is_by_experts else (), w.device)


def _projection(name: str, x: torch.Tensor, packing: Packing, activations: Any, *tensors: Any) -> Projection:
    data, scale, global_scale, bias, input_scale = tensors
    w = unpacked(packing, data, scale, global_scale, x.dtype)
    check_stack(name, w)
    validation.check_device(name, w.device, "x", x.device)
    check_bias(f"{name}_bias", bias, w)
    if activations is not None:
        check_width(parse_format(activations), w.shape[-1])
    return Projection(
        w, bias, _static_scale(f"{name}_input_scale", input_scale, w, activations, name == "down")
    )


def checked(options: Options, *given: Any) -> Layer:
    x, ids, weights = given[:3]
    validation.check_float_tensor("x", x)
    validation.check_rank("x", x, "T, H")
    if options.activations is not None and (parse_format(options.activations).spec.block_rows or 1) > 1:
        raise ArgumentError(
            f"activations={options.activations} would share scales between tokens by their order; "
            "use fp8_group."
        )
    gate_up = _projection("gate_up", x, options.gate_up, options.activations, *given[3:8])
    down = _projection("down", x, options.down, options.activations, *given[8:])
    _check_shapes(x, gate_up, down, options.activation)
    _check_routing(x, Routing(ids, weights))
    return Layer(x, Routing(ids, weights), gate_up, down)
