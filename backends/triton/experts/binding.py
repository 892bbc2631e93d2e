"""Binding Triton's grouped kernels to their operands."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowprec.activations import Activation
from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.common.operands import Activations, dense_parts, readable, row_stride
from lowprec.backends.triton.experts import schedule
from lowprec.backends.triton.experts.gradient import gradient_kernel
from lowprec.backends.triton.experts.grouped import GroupedKernel, stack_strides
from lowprec.backends.triton.experts.kernel import grouped_mm_kernel
from lowprec.backends.triton.experts.mainloops import Strides
from lowprec.backends.triton.experts.tiles import Tiling
from lowprec.backends.triton.launch import Launch
from lowprec.backends.triton.support import mma_options
from lowprec.binding import Part, parts_of
from lowprec.formats import FNUZ, FP8_DTYPES, ceil_div
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.interfaces import GroupedProblem
from lowprec.platform import made_current
from lowprec.tensor import QuantizedTensor


def _weight_arguments(w: QuantizedTensor) -> dict[str, Any]:
    spec = w.format.spec
    return {
        "w_strides": stack_strides(w.data),
        "w_scale_strides": stack_strides(w.scale),
        "w_global_strides": stack_strides(w.global_scale),
        "W_FAMILY": spec.family,
        "W_ELEMENT": spec.element.name,
        "W_LAYOUT": w.layout,
        "W_GROUP": w.group_size,
        "W_BAND": spec.block_rows or 1,
        "W_FNUZ": w.data.dtype == FNUZ,
    }


def _weight_pointers(w: QuantizedTensor, codes: torch.dtype = torch.uint8) -> dict[str, torch.dtype | None]:
    scales = torch.uint8 if w.scale.itemsize == 1 else torch.float32
    return {"w": codes, "w_scale": scales, "w_global": torch.float32}


class PortableKernel(GroupedKernel):
    def __init__(self, problem: GroupedProblem, tiling: Tiling) -> None:
        super().__init__(problem, tiling.tile.block_m, tiling.by_slots)
        self.tiling = tiling

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return adjacent(values)

    def readable_stack(self, w: QuantizedTensor) -> QuantizedTensor:
        if w.format.spec.family != "fp8":
            return dense_parts(w, (LINEAR,) if self.tiling.is_block_scaled else (LINEAR, PREPARED))
        w = readable(w, (LINEAR,))
        return replace(w, data=adjacent(w.data))

    def bind_input(self, a: Any) -> tuple[Activations, Callable[..., Any]]:
        if not self.tiling.is_block_scaled:
            return super().bind_input(a)
        packed = Activations(a.data, a.global_scale, divides=True)
        return packed, lambda data, scale, global_scale: (data, global_scale, scale)

    def bind(
        self,
        fed: Activations,
        w: QuantizedTensor,
        tiles: int,
        n: int,
        slots_a_row: int,
        activation: Activation | None,
    ) -> Launch:
        problem = self.problem
        tile = self.tiling.tile
        halves = problem.n // n
        name, alpha, limit, up_offset = activation or (None, None, None, None)

        def as_read(dtype: torch.dtype) -> torch.dtype:
            """Codes that do not go to the FP8 tensor cores are decoded from their bytes."""
            return torch.uint8 if dtype in FP8_DTYPES and not tile.fp8_mma else dtype

        return Launch(
            grouped_mm_kernel,
            (tiles * ceil_div(n, tile.block_n // halves),),
            problem.target,
            {
                "a": as_read(fed.values.dtype),
                "a_scale": torch.float32,
                "a_blocks": torch.uint8,
                **_weight_pointers(w, as_read(w.data.dtype)),
                **dict.fromkeys(("bias", *schedule.Schedule._fields, "out")),
            },
            a_stride=fed.values.stride(0),
            a_scale_strides=Strides(0, row_stride(fed.scale), fed.group_stride),
            tiles=tiles,
            experts=problem.experts,
            n=n,
            alpha=alpha,
            limit=limit,
            up_offset=up_offset,
            K=problem.k,
            SLOTS_A_ROW=slots_a_row,
            ACTIVATION=name,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=tile.block_k,
            SLICES=tile.slices,
            STAGES=tile.stages,
            A_DIVIDES=fed.divides,
            A_GROUP=fed.group_size,
            A_FNUZ=fed.values.dtype == FNUZ,
            A_ELEMENT=problem.a.spec.element.name if self.tiling.is_block_scaled else None,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **mma_options(problem.target),
            **_weight_arguments(w),
        )

    def gradient(self, a: Any, w: QuantizedTensor, offsets: torch.Tensor, bias: Part) -> torch.Tensor:
        """The GroupedPlan of a transposed problem, which has no bias."""
        problem = self.problem
        tile = self.tiling.tile
        with made_current(w.device):
            a = adjacent(a)
            w = self.readable_stack(w)
            tiles, make_schedule = schedule.bind_offsets(problem, len(a), tile.block_m)
            lines = make_schedule(offsets.contiguous()).lines
            out = a.new_empty(len(a), problem.k)
            Launch(
                gradient_kernel,
                (tiles * ceil_div(problem.k, tile.block_k),),
                problem.target,
                {"gradient": None, **_weight_pointers(w), "lines": None, "out": None},
                gradient_stride=a.stride(0),
                tiles=tiles,
                experts=problem.experts,
                N=problem.n,
                K=problem.k,
                BLOCK_M=tile.block_m,
                BLOCK_N=tile.block_n,
                BLOCK_K=tile.block_k,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **mma_options(problem.target),
                **_weight_arguments(w),
            )(a, *parts_of(w), lines, out)
            return out
