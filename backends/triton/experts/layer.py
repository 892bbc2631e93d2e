"""A layer of experts: a sort, two grouped GEMMs and a weighted sum. Every buffer is in the slots' order."""

from collections.abc import Callable
from typing import Any

import torch

from lowprec.backends.triton.experts import schedule
from lowprec.backends.triton.experts.grouped import GroupedKernel
from lowprec.backends.triton.experts.weighting import bind_weighing
from lowprec.backends.triton.quantize.planning import quantizer_for
from lowprec.binding import BindableMoE, Part, meta
from lowprec.interfaces import MoEProblem, Projection, QuantizeProblem, Routing
from lowprec.torch_shims import allocator


def _bind_quantize(
    problem: QuantizeProblem | None, rows: torch.Tensor, static_scale: Part, pdl_trigger: bool
) -> tuple[Any, Callable[..., tuple[Part, ...]]]:
    """The operand that `rows` become, and the step to its parts from them, their scale and the ids."""
    if problem is None:
        return rows, lambda rows, scale, ids: (rows, None, None)
    spec = problem.result.spec
    is_by_experts = static_scale is not None and static_scale.ndim > 0
    shape = spec.scale_shape(rows.shape, problem.result.group_size)
    if spec.has_global_scale:
        shape = (len(rows), 1) if is_by_experts else ()
    like = None if static_scale is None else meta(shape, torch.float32)
    quantize, result = quantizer_for(problem, pdl_trigger).bind_readable(rows, like)

    def run(rows: torch.Tensor, scale: Part, ids: torch.Tensor) -> tuple[Part, ...]:
        if scale is not None and is_by_experts:
            scale = scale[ids.view(-1, 1).clamp(0, len(scale) - 1)]
        elif scale is not None:
            scale = scale.view(())
        return quantize(rows, None if scale is None else scale.expand(shape).contiguous())

    return result, run


class FusedMoE(BindableMoE):
    def __init__(self, problem: MoEProblem, first: GroupedKernel, second: GroupedKernel) -> None:
        """The two kernels share a schedule."""
        self._problem = problem
        self._kernels = (first, second)

    def readable(
        self, x: torch.Tensor, routing: Routing, gate_up: Projection, down: Projection
    ) -> tuple[Any, ...]:
        projections = (
            Projection(kernel.readable_stack(w), None if bias is None else bias.contiguous(), scale)
            for (w, bias, scale), kernel in zip((gate_up, down), self._kernels, strict=True)
        )
        x = self._kernels[0].readable_values(x)
        return x, Routing(*(each.contiguous() for each in routing)), *projections

    def _bind_schedule(self, slots: int) -> schedule.BoundSchedule:
        kernel = self._kernels[0]
        if kernel.by_slots:
            return schedule.by_slots(slots)
        return schedule.bind_sort(self._problem.down, slots, kernel.rows_a_line, kernel.starts_early)

    def bind_readable(
        self, x: torch.Tensor, routing: Routing, gate_up: Projection, down: Projection
    ) -> Callable[..., torch.Tensor]:
        problem = self._problem
        first, second = self._kernels
        tokens, top_k = routing.ids.shape
        tiles, make_schedule = self._bind_schedule(tokens * top_k)
        allocate_out = allocator(meta(x.shape, x.dtype), x.device)
        weigh_inputs = bind_weighing(problem, tokens, x, sums=False) if problem.weights_on_input else None
        inputs = x if weigh_inputs is None else meta((tokens * top_k, x.shape[1]), x.dtype)
        allocate_inputs = allocator(inputs, x.device)

        a, quantize_inputs = _bind_quantize(
            problem.gate_up_quantize, inputs, gate_up.input_scale, first.starts_early
        )
        slots_a_row = top_k if weigh_inputs is None else 1
        project_up, hidden = first.bind_gemm(a, gate_up.w, tiles, slots_a_row, problem.activation)
        a, quantize_hidden = _bind_quantize(
            problem.down_quantize, hidden, down.input_scale, second.starts_early
        )
        project_down, outputs = second.bind_gemm(a, down.w, tiles)
        add_slots = bind_weighing(problem, tokens, outputs, sums=True)

        def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *parts: Part) -> torch.Tensor:
            scheduled = make_schedule(ids)
            rows = x
            if weigh_inputs is not None:
                rows = allocate_inputs()
                weigh_inputs(x, ids, weights, rows)
            # A projection's parts are the weight's three, the bias and the static scale.
            rows = project_up(*quantize_inputs(rows, parts[4], ids), *parts[:4], *scheduled)
            rows = project_down(*quantize_hidden(rows, parts[9], ids), *parts[5:9], *scheduled)
            out = allocate_out()
            add_slots(rows, ids, weights if weigh_inputs is None else None, out)
            return out

        return run
