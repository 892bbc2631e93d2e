"""A grouped GEMM around any kernel that reads the schedule of schedule.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowprec.activations import Activation
from lowprec.backends.common.operands import Activations, batch_stride, dense_parts, row_stride
from lowprec.backends.triton.experts import schedule
from lowprec.backends.triton.experts.mainloops import Strides
from lowprec.backends.triton.experts.tiles import as_batched
from lowprec.backends.triton.gemm.feed_kinds import feed_for
from lowprec.backends.triton.gemm.feeds import bind_feed
from lowprec.binding import Part, meta, parts_of
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import GroupedProblem
from lowprec.platform import made_current
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

# multiply(a's three parts, w's three parts, bias, schedule) -> out, by address as a BoundGemm is.
BoundGrouped = Callable[..., torch.Tensor]


def stack_strides(part: Part) -> Strides:
    if part is None or part.ndim < 2:
        return Strides(0, 0, 0)
    # A stack's scale for each matrix has one row, with any stride.
    return Strides(batch_stride(part), row_stride(part) if part.shape[-2] > 1 else 0, part.stride(-1))


class GroupedKernel(ABC):
    """It is also a GroupedPlan."""

    # Whether it has one CTA for each SM, and so may be launched while the kernel before it runs.
    starts_early = False

    def __init__(self, problem: GroupedProblem, rows_a_line: int, by_slots: bool = False) -> None:
        self.problem = problem
        self.rows_a_line = rows_a_line
        self.by_slots = by_slots

    @abstractmethod
    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        """`values`, or a copy if the kernel cannot read them in place."""

    @abstractmethod
    def readable_stack(self, w: QuantizedTensor) -> QuantizedTensor: ...

    @abstractmethod
    def bind(
        self,
        fed: Activations,
        w: QuantizedTensor,
        tiles: int,
        n: int,
        slots_a_row: int,
        activation: Activation | None,
    ) -> Callable[..., None]:
        """launch(a, a_scale, a_blocks, w's three parts, bias, schedule, out), where `out` has `n` columns."""

    def bind_input(self, a: Any) -> tuple[Activations, Callable[..., Any]]:
        """What the kernel reads, and the step from a's parts to its `a`, `a_scale` and `a_blocks`."""
        batched = as_batched(self.problem)
        activations, feed = bind_feed(feed_for(batched), batched, a, None)
        return activations, lambda *parts: (*feed(*parts), None)

    def bind_gemm(
        self,
        a: Any,
        w: QuantizedTensor,
        tiles: int,
        slots_a_row: int = 1,
        activation: Activation | None = None,
    ) -> tuple[BoundGrouped, torch.Tensor]:
        """Also returns the result, on meta. Each row of `a` gives `slots_a_row` of its rows."""
        problem = self.problem
        n = problem.n // 2 if activation is not None and activation.is_gated else problem.n
        like = meta((a.shape[0] * slots_a_row, n), problem.out_dtype)
        allocate = allocator(like, problem.device)
        fed, feed = self.bind_input(a)
        launch = self.bind(fed, w, tiles, n, slots_a_row, activation)

        def multiply(data: Part, scale: Part, global_scale: Part, *rest: Part) -> torch.Tensor:
            inputs = feed(data, scale, global_scale)
            out = allocate()
            launch(*inputs, *rest, out)
            return out

        return multiply, like

    def _readable_input(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            return self.readable_values(a)
        if a.format.spec.family == "fp8":
            return replace(a, data=self.readable_values(a.data))
        return dense_parts(a, (LINEAR,))

    def __call__(self, a: Any, w: QuantizedTensor, offsets: torch.Tensor, bias: Part) -> torch.Tensor:
        with made_current(w.device):
            a = self._readable_input(a)
            w = self.readable_stack(w)
            tiles, make_schedule = schedule.bind_offsets(self.problem, a.shape[0], self.rows_a_line)
            multiply, _ = self.bind_gemm(a, w, tiles)
            bias = None if bias is None else bias.contiguous()
            return multiply(*parts_of(a), *parts_of(w), bias, *make_schedule(offsets.contiguous()))
