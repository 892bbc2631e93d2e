"""Handing a grouped GEMM's operands to its kernel."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowprec.activations import Activation
from lowprec.backends.common.contiguity import aligned_rows, dense
from lowprec.backends.common.operands import Activations, dense_parts, row_stride
from lowprec.backends.nvidia.hopper.grouped_tiles import Tile, choose_tile, has_fp8_input, scales_sums
from lowprec.backends.nvidia.hopper.kernels import (
    WARPGROUP,
    Variant,
    loaded,
    prepared_maps,
    swizzled_rows,
    type_name,
    wgmma_macros,
)
from lowprec.backends.nvidia.hopper.launch import Launch, Matrix, Parameter, Tensor
from lowprec.backends.nvidia.hopper.tiles import BLOCK_K
from lowprec.backends.triton.experts.grouped import GroupedKernel, stack_strides
from lowprec.backends.triton.experts.schedule import WHOLE_GROUPS
from lowprec.binding import Part, meta
from lowprec.formats import ceil_div
from lowprec.interfaces import GroupedProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

_WEIGHTS = {"fp8": "Fp8Weights", "nvfp4": "Fp4Weights<Nvfp4Scales>", "mx": "Fp4Weights<Mxfp4Scales>"}
REORDER = Variant("reorder_columns.cu", {}, warpgroups=2)
_REORDERED_BY_A_THREAD = 16


class Given(Tensor):
    A = 0
    A_SCALE = 1
    A_BLOCKS = 2
    W = 3
    W_SCALE = 4
    W_GLOBAL = 5
    BIAS = 6
    LINES = 7
    ORDER = 8
    IDS = 9
    OUT = 10


class Reordered(Tensor):
    FROM = 0
    TO = 1


def specialized(problem: GroupedProblem, tile: Tile, activation: Activation | None) -> Variant:
    w = problem.w
    has_step_scales = w.family == "fp8" and w.group_size is not None
    macros: dict[str, object] = {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": BLOCK_K,
        "WARPGROUPS": tile.warpgroups,
        "WIDTH_STEP": tile.width_step,
        "SCALES_SUMS": int(scales_sums(problem, tile)),
        "SHARED_BYTES": problem.target.shared_memory,
        "WEIGHTS": _WEIGHTS[str(w.family)],
        "HAS_BLOCK_SCALES": int(w.family != "fp8"),
        "W_BAND": (w.spec.block_rows or 1) if has_step_scales else 0,
        "W_DIVIDES": int(w.spec.has_global_scale),
        "FP8_INPUT": int(has_fp8_input(problem)),
        "A_GROUPED": int(has_fp8_input(problem) and problem.a.group_size is not None),
        "BFLOAT": int(problem.a.dtype != torch.float16),
        "OUT": type_name(problem.out_dtype),
        "BIAS": type_name(problem.bias_dtype or problem.out_dtype),
        "ACTIVATION": "none" if activation is None else activation.name,
    }
    widths = range(tile.width_step, tile.block_m + 1, tile.width_step)
    return Variant("grouped_gemm.cu", macros | wgmma_macros(widths), tile.warpgroups + 1)


def _weight_maps(w: QuantizedTensor, box_rows: int) -> dict[Given, Matrix]:
    if w.format.spec.family == "fp8":
        return {Given.W: swizzled_rows(w.data.flatten(0, 1), box_rows)}
    return dict(zip((Given.W, Given.W_SCALE), prepared_maps(w, box_rows), strict=True))


def _weight_scales(w: QuantizedTensor) -> list[Parameter]:
    """The float32 ones. Block scales come with the codes."""
    if w.format.spec.family == "fp8":
        return [Given.W_SCALE, *stack_strides(w.scale)]
    return [Given.W_GLOBAL, *stack_strides(w.global_scale)]


def _bind_reordering(problem: GroupedProblem, codes: torch.Tensor) -> Launch:
    """A call takes the codes, and their place in the order of prepared 4-bit weights."""
    m, k = codes.shape
    ctas = ceil_div(m * k, _REORDERED_BY_A_THREAD * WARPGROUP * REORDER.warpgroups)
    parameters = [Reordered.FROM, codes.stride(0), Reordered.TO, m, k]
    return Launch(loaded(REORDER, problem.device), ctas, {}, parameters)


class HopperGroupedKernel(GroupedKernel):
    starts_early = True

    def __init__(self, problem: GroupedProblem) -> None:
        super().__init__(problem, WHOLE_GROUPS)
        self._tile = choose_tile(problem)

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return aligned_rows(values)

    def readable_stack(self, w: QuantizedTensor) -> QuantizedTensor:
        return replace(w, data=dense(w.data)) if w.format.spec.family == "fp8" else dense_parts(w)

    def bind_input(self, a: Any) -> tuple[Activations, Callable[..., Any]]:
        if not has_fp8_input(self.problem):
            return super().bind_input(a)
        codes = Activations(a.data, a.scale, group_size=a.group_size)
        if not scales_sums(self.problem, self._tile):
            return codes, lambda *parts: parts
        like = meta(a.shape, a.data.dtype)
        reorder = _bind_reordering(self.problem, a.data)
        allocate = allocator(like, self.problem.device)

        def feed(data: torch.Tensor, scale: torch.Tensor, global_scale: None) -> tuple[Part, ...]:
            reordered = allocate()
            reorder(data, reordered)
            return reordered, scale, None

        return codes._replace(values=like), feed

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
        _, alpha, limit, up_offset = activation or Activation("none")
        return Launch(
            loaded(specialized(problem, self._tile, activation), problem.device),
            problem.target.num_sms,
            # A tile takes its weights in two halves, which may be the gate's and up's.
            _weight_maps(w, self._tile.block_n // 2),
            [
                *(Given.A, fed.values.stride(0) * fed.values.itemsize),
                *(Given.A_SCALE, row_stride(fed.scale), fed.group_stride, int(fed.divides)),
                *_weight_scales(w),
                *(Given.BIAS, Given.LINES, Given.ORDER, Given.OUT),
                *(problem.experts, n, problem.k, slots_a_row, alpha, limit, up_offset),
            ],
        )
