"""The backward passes. They pass straight through the quantize of an input, and never reach a weight."""

from collections.abc import Sequence

import torch

from lowprec.backends.reference import activations
from lowprec.backends.reference.experts import ComposedMoE, Sorting, summed_in_order
from lowprec.dispatch import plan_for
from lowprec.interfaces import MoEProblem, Operand, Projection, Routing
from lowprec.ops.experts.problems import grouped_problem
from lowprec.platform import real_target
from lowprec.tensor import QuantizedTensor


def input_gradient(gradient: torch.Tensor, w: QuantizedTensor, offsets: torch.Tensor) -> torch.Tensor:
    """Of a grouped GEMM's rows, in `gradient`'s dtype."""
    if 0 in (len(gradient), *w.shape):
        return gradient.new_zeros(len(gradient), w.shape[-1])
    problem = grouped_problem(
        real_target(w.device), Operand.of(gradient), len(gradient), w, None, gradient.dtype
    )
    return plan_for(problem._replace(transposed=True))(gradient, w, offsets, None)


def bias_gradient(gradient: torch.Tensor, offsets: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The sum of each group's rows, with no atomics."""
    if 0 in (gradient.numel(), len(offsets)):
        return gradient.new_zeros(len(offsets), gradient.shape[1], dtype=dtype)
    # Bad offsets have made the forward pass NaN. Here they must only stay inside the rows.
    bounds = torch.nn.functional.pad(offsets, (1, 0)).clamp(0, len(gradient)).cummax(0).values
    return torch.segment_reduce(gradient.float(), "sum", offsets=bounds, unsafe=True).to(dtype)


def moe_gradients(
    problem: MoEProblem,
    gradient: torch.Tensor,
    x: torch.Tensor,
    routing: Routing,
    projections: tuple[Projection, Projection],
    needed: Sequence[bool],
) -> list[torch.Tensor]:
    """Those that are `needed`, of x, the routing weights and the two biases.

    The forward pass keeps no slot's values, so they are computed again.
    """
    gate_up, down = projections
    needs_weights = needed[1]
    layer = ComposedMoE(problem, plan_for)
    sorting = Sorting.of(routing.ids, problem.down.experts)
    gate_and_up = layer.gate_and_up(x, routing, gate_up, sorting)

    by_slots = gradient[:, None]
    if not problem.weights_on_input:
        by_slots = sorting.weighted(by_slots, routing.weights).to(x.dtype)
    to_outputs = sorting.sorted(by_slots)
    to_hidden = input_gradient(to_outputs, down.w, sorting.offsets)
    to_gate_and_up = activations.input_gradient(to_hidden, gate_and_up, problem.activation)
    to_inputs = sorting.unsorted(input_gradient(to_gate_and_up, gate_up.w, sorting.offsets))

    to_weights = None
    if needs_weights:
        if problem.weights_on_input:
            products = to_inputs.float() * x[:, None]
        else:
            products = layer.outputs(gate_and_up, down, sorting).float() * gradient[:, None]
        to_weights = torch.where(sorting.is_routed, products.sum(-1), 0.0).to(routing.weights.dtype)
    if problem.weights_on_input:
        to_inputs = sorting.weighted(to_inputs, routing.weights)

    results = [summed_in_order(to_inputs).to(x.dtype), to_weights]
    for projection, rows, is_needed in zip(
        projections, (to_gate_and_up, to_outputs), needed[2:], strict=True
    ):
        bias = projection.bias
        results.append(
            bias_gradient(rows, sorting.offsets, bias.dtype) if bias is not None and is_needed else None
        )
    return [each for each, is_needed in zip(results, needed, strict=True) if each is not None and is_needed]
