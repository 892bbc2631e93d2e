"""Binding the grouped kernels to their operands."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowprec.activations import Activation
from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.common.operands import Activations, batch_stride, dense_parts, readable, row_stride
from lowprec.backends.triton.experts import schedule
from lowprec.backends.triton.experts.gradient import gradient_kernel
from lowprec.backends.triton.experts.kernel import grouped_mm_kernel
from lowprec.backends.triton.experts.mainloops import Strides
from lowprec.backends.triton.experts.tiles import Tiling, as_batched, tiling_for
from lowprec.backends.triton.gemm.feeds import bind_feed
from lowprec.backends.triton.launch import Launch
from lowprec.backends.triton.support import mma_options
from lowprec.binding import Part, meta, parts_of
from lowprec.formats import FNUZ, FP8_DTYPES, ceil_div
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.interfaces import GroupedProblem
from lowprec.platform import made_current
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

# multiply(a's three parts, w's three parts, bias, schedule) -> out, by address as a BoundGemm is.
BoundGrouped = Callable[..., torch.Tensor]


def readable_stack(w: QuantizedTensor, tiling: Tiling) -> QuantizedTensor:
    if w.format.spec.family != "fp8":
        return dense_parts(w, (LINEAR,) if tiling.is_block_scaled else (LINEAR, PREPARED))
    w = readable(w, (LINEAR,))
    return replace(w, data=adjacent(w.data))


def _readable_input(a: Any) -> Any:
    if isinstance(a, torch.Tensor):
        return adjacent(a)
    return replace(a, data=adjacent(a.data)) if a.format.spec.family == "fp8" else dense_parts(a, (LINEAR,))


def _strides(part: Part) -> Strides:
    if part is None or part.ndim < 2:
        return Strides(0, 0, 0)
    # A stack's scale for each matrix has one row, with any stride.
    return Strides(batch_stride(part), row_stride(part) if part.shape[-2] > 1 else 0, part.stride(-1))


def _weight_arguments(w: QuantizedTensor) -> dict[str, Any]:
    spec = w.format.spec
    return {
        "w_strides": _strides(w.data),
        "w_scale_strides": _strides(w.scale),
        "w_global_strides": _strides(w.global_scale),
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


def _bind_input(problem: GroupedProblem, tiling: Tiling, a: Any) -> tuple[Activations, Callable[..., Any]]:
    """What the kernel reads, and the step from a's parts to its `a`, `a_scale` and `a_blocks`."""
    if tiling.is_block_scaled:
        packed = Activations(a.data, a.global_scale, divides=True)
        return packed, lambda data, scale, global_scale: (data, global_scale, scale)
    activations, feed = bind_feed(as_batched(problem), a, None)
    return activations, lambda *parts: (*feed(*parts), None)


def bind_grouped(
    problem: GroupedProblem,
    tiling: Tiling,
    a: Any,
    w: QuantizedTensor,
    tiles: int,
    slots_a_row: int = 1,
    activation: Activation | None = None,
) -> tuple[BoundGrouped, torch.Tensor]:
    """Also returns the result, on meta. Each row of `a` gives `slots_a_row` of its rows."""
    tile = tiling.tile
    halves = 2 if activation is not None and activation.is_gated else 1
    like = meta((a.shape[0] * slots_a_row, problem.n // halves), problem.out_dtype)
    allocate = allocator(like, problem.device)
    fed, feed = _bind_input(problem, tiling, a)
    name, alpha, limit, up_offset = activation or (None, None, None, None)

    def as_read(dtype: torch.dtype) -> torch.dtype:
        """Codes that do not go to the FP8 tensor cores are decoded from their bytes."""
        return torch.uint8 if dtype in FP8_DTYPES and not tile.fp8_mma else dtype

    launch = Launch(
        grouped_mm_kernel,
        (tiles * ceil_div(like.shape[1], tile.block_n // halves),),
        problem.target,
        {
            "a": as_read(fed.values.dtype),
            "a_scale": torch.float32,
            "a_blocks": torch.uint8,
            **_weight_pointers(w, as_read(w.data.dtype)),
            **dict.fromkeys(("bias", *schedule.Schedule._fields, "out")),
        },
        a_stride=fed.values.stride(0),
        a_scale_strides=Strides(
            0, row_stride(fed.scale), fed.scale.stride(-1) if fed.scale is not None and fed.group_size else 0
        ),
        tiles=tiles,
        experts=problem.experts,
        n=like.shape[1],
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
        A_ELEMENT=problem.a.spec.element.name if tiling.is_block_scaled else None,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **mma_options(problem.target),
        **_weight_arguments(w),
    )

    def multiply(data: Part, scale: Part, global_scale: Part, *rest: Part) -> torch.Tensor:
        inputs = feed(data, scale, global_scale)
        out = allocate()
        launch(*inputs, *rest, out)
        return out

    return multiply, like


def _gradient(
    problem: GroupedProblem, tiling: Tiling, a: torch.Tensor, w: QuantizedTensor, tiles: int, lines: Part
) -> torch.Tensor:
    tile = tiling.tile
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


class Grouped:
    """A GroupedPlan."""

    def __init__(self, problem: GroupedProblem) -> None:
        self._problem = problem
        self._tiling = tiling_for(problem)

    def __call__(self, a: Any, w: QuantizedTensor, offsets: torch.Tensor, bias: Part) -> torch.Tensor:
        problem = self._problem
        with made_current(w.device):
            a = _readable_input(a)
            w = readable_stack(w, self._tiling)
            tiles, make_schedule = schedule.bind_offsets(problem, a.shape[0], self._tiling.tile.block_m)
            scheduled = make_schedule(offsets.contiguous())
            if problem.transposed:
                return _gradient(problem, self._tiling, a, w, tiles, scheduled.lines)
            multiply, _ = bind_grouped(problem, self._tiling, a, w, tiles)
            return multiply(
                *parts_of(a), *parts_of(w), None if bias is None else bias.contiguous(), *scheduled
            )
