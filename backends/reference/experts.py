"""The grouped GEMM, one expert at a time, and a layer of experts composed of two."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from lowprec.backends.reference import activations, dense
from lowprec.errors import UnsupportedError
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import GroupedProblem, MoEProblem, Projection, QuantizeProblem, Routing
from lowprec.platform import is_capturing
from lowprec.tensor import QuantizedTensor, rearranged


def _indexed(q: Any, index: int | slice) -> Any:
    """Along the first dimension, of floats or of a linear tensor whose scales do not span its items."""
    if isinstance(q, torch.Tensor):
        return q[index]

    def taken(part: Any) -> Any:
        return part[index] if part is not None and part.ndim == q.data.ndim else part

    return replace(q, data=taken(q.data), scale=taken(q.scale), global_scale=taken(q.global_scale))


def _transposed_mm(a: torch.Tensor, w: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    # A float32 GEMM on a GPU would follow the program's TF32 setting.
    wide = torch.float64 if a.is_cuda else torch.float32
    out = a.new_empty(len(a), w.shape[-1], dtype=wide)
    return torch.mm(a.to(wide), dense.dequantize(w, wide), out=out).to(dtype)


def grouped_mm(
    problem: GroupedProblem, a: Any, w: QuantizedTensor, offsets: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    if is_capturing(w.device):
        raise UnsupportedError(
            "The reference backend reads the experts' offsets on the host, so it cannot be captured. If "
            "another backend's known-answer check is due, make this call once before you capture it."
        )
    a = rearranged(a, LINEAR) if isinstance(a, QuantizedTensor) else a
    w = rearranged(w, LINEAR)
    rows = a.shape[0]
    out = w.data.new_zeros(rows, problem.k if problem.transposed else problem.n, dtype=problem.out_dtype)
    bounds = [0, *offsets.tolist()]
    if any(end < start for start, end in pairwise([*bounds, rows])):
        return out.fill_(torch.nan)
    for expert, (start, end) in enumerate(pairwise(bounds)):
        if start == end:
            continue
        operands = (_indexed(a, slice(start, end)), _indexed(w, expert))
        if problem.transposed:
            out[start:end] = _transposed_mm(*operands, out.dtype)
        else:
            out[start:end] = dense.scaled_mm(*operands, None if bias is None else bias[expert], out.dtype)
    return out


class Sorting(NamedTuple):
    """The slots, token by token, sorted by expert. Those to skip come last, as expert E."""

    slots: torch.Tensor
    experts: torch.Tensor  # of each sorted slot
    offsets: torch.Tensor
    is_routed: torch.Tensor  # [T, k]

    @classmethod
    def of(cls, ids: torch.Tensor, count: int) -> "Sorting":
        is_routed = (ids >= 0) & (ids < count)
        experts, slots = torch.where(is_routed, ids, count).flatten().sort(stable=True)
        every = torch.arange(count, dtype=ids.dtype, device=ids.device)
        return cls(slots, experts, torch.searchsorted(experts, every, right=True, out_int32=True), is_routed)

    def sorted(self, by_slots: torch.Tensor) -> torch.Tensor:
        """[T, k, ...] as [T * k, ...]. A dimension of one stands for all k."""
        tokens, top_k = self.is_routed.shape
        return by_slots.expand(tokens, top_k, -1)[self.slots // top_k, self.slots % top_k]

    def unsorted(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(rows).index_copy_(0, self.slots, rows).unflatten(0, self.is_routed.shape)

    def weighted(self, by_slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """In float32. A skipped slot is 0 whatever it holds."""
        return torch.where(self.is_routed[..., None], by_slots.float() * weights.float()[..., None], 0.0)


def summed_in_order(by_slots: torch.Tensor) -> torch.Tensor:
    total = by_slots.new_zeros(len(by_slots), by_slots.shape[-1], dtype=torch.float32)
    for slot in by_slots.unbind(1):
        total += slot
    return total


def _own_plan(problem: GroupedProblem | QuantizeProblem) -> Any:
    return (
        partial(grouped_mm, problem) if isinstance(problem, GroupedProblem) else dense.quantize_plan(problem)
    )


@dataclass(frozen=True)
class ComposedMoE:
    """A MoEPlan of two grouped GEMMs. `plan_for` plans those, and the quantize before each."""

    problem: MoEProblem
    plan_for: Callable[[Any], Any] = _own_plan

    def _quantized(
        self, problem: QuantizeProblem, rows: torch.Tensor, scale: torch.Tensor | None, sorting: Sorting
    ) -> QuantizedTensor:
        spec = problem.result.spec
        if scale is not None and scale.ndim:
            scale = scale[sorting.experts.clamp(max=len(scale) - 1), None]
            if spec.has_global_scale:
                # A Quantizer is promised one global scale.
                return dense.quantize_plan(problem)(rows, scale)
        if scale is not None and not spec.has_global_scale:
            scale = scale.expand(spec.scale_shape(rows.shape, problem.result.group_size))
        return self.plan_for(problem)(rows, scale)

    def _project(
        self,
        problem: GroupedProblem,
        quantize: QuantizeProblem | None,
        rows: torch.Tensor,
        projection: Projection,
        sorting: Sorting,
    ) -> torch.Tensor:
        a = rows if quantize is None else self._quantized(quantize, rows, projection.input_scale, sorting)
        return self.plan_for(problem)(a, projection.w, sorting.offsets, projection.bias)

    def gate_and_up(
        self, x: torch.Tensor, routing: Routing, gate_up: Projection, sorting: Sorting
    ) -> torch.Tensor:
        """The first GEMM's result for each sorted slot."""
        problem = self.problem
        by_slots = x[:, None]
        if problem.weights_on_input:
            by_slots = sorting.weighted(by_slots, routing.weights).to(x.dtype)
        return self._project(
            problem.gate_up, problem.gate_up_quantize, sorting.sorted(by_slots), gate_up, sorting
        )

    def outputs(self, gate_and_up: torch.Tensor, down: Projection, sorting: Sorting) -> torch.Tensor:
        """Each slot's result [T, k, H], before its weight."""
        problem = self.problem
        hidden = activations.activate(gate_and_up, problem.activation)
        return sorting.unsorted(self._project(problem.down, problem.down_quantize, hidden, down, sorting))

    def __call__(
        self, x: torch.Tensor, routing: Routing, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        sorting = Sorting.of(routing.ids, self.problem.down.experts)
        outputs = self.outputs(self.gate_and_up(x, routing, gate_up, sorting), down, sorting)
        if not self.problem.weights_on_input:
            outputs = sorting.weighted(outputs, routing.weights)
        return summed_in_order(outputs).to(x.dtype)
