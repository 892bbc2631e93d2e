"""Handing a GEMM's operands to the kernels."""

import functools
from dataclasses import replace
from typing import Any

import torch

from lowprec.backends.common.contiguity import aligned_rows, dense
from lowprec.backends.common.operands import Activations, GemmKernel, Multiply, row_stride
from lowprec.backends.nvidia.hopper.launch import Kernel, Launch, Matrix, Tensor
from lowprec.backends.nvidia.hopper.nvrtc import machine_code
from lowprec.backends.nvidia.hopper.tiles import (
    BLOCK_K,
    LARGEST_CLUSTER,
    TMA_ALIGNMENT,
    Source,
    Tile,
    choose_tile,
    ranked_tiles,
)
from lowprec.backends.triton.gemm.planning import plan_around
from lowprec.formats import Format
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem
from lowprec.tensor import QuantizedTensor

_ROW_BYTES = 128
_WARPGROUP = 128
_MOST_INPUTS = 5


def specialized(problem: MMProblem, tile: Tile) -> tuple[str, dict[str, object]]:
    """The kernel's file and its macros. No size is among them, so all layers with one tile share it."""
    source = Source.of(problem)
    width = tile.block_n // tile.warpgroups_n if source is Source.W8A8 else tile.block_m
    sums = range(width // 2)
    macros: dict[str, object] = {name.upper(): int(value) for name, value in tile._asdict().items()} | {
        "OUT": str(problem.out_dtype).removeprefix("torch."),
        "BIAS": str(problem.bias_dtype or problem.out_dtype).removeprefix("torch."),
        "BLOCK_K": BLOCK_K,
        "SHARED_BYTES": problem.target.shared_memory,
        "WGMMA_N": width,
        # An instruction names each of its registers.
        "SHAPE": f'"m64n{width}"',
        "SUM_NAMES": '"{' + ", ".join(f"%{at}" for at in sums) + '}"',
        "SUM_OPERANDS(sums)": ", ".join(f'"+f"(sums[{at}])' for at in sums),
        **{f"INPUT_{at}": f'"%{len(sums) + at}"' for at in range(_MOST_INPUTS)},
    }
    if source is Source.W8A8:
        return source.value, macros | {"GROUPED": int(problem.format is Format.FP8_BLOCK)}
    # A GEMM may start early. A quantizer's small CTAs would crowd on the first free SMs.
    pdl_trigger = problem.a.format is None and problem.quantize is None
    return source.value, macros | {
        "BFLOAT": int(problem.a.dtype != torch.float16),
        "PDL_TRIGGER": int(pdl_trigger),
    }


@functools.cache
def _loaded(name: str, macros: tuple[tuple[str, object], ...], *arguments: Any) -> Kernel:
    return Kernel(machine_code(name, dict(macros)), *arguments)


def _resident_ctas(problem: MMProblem) -> dict[int, int]:
    """For each size of cluster. One lies in a single GPC, and those differ between GPUs."""
    block = (problem.device.index, _WARPGROUP, problem.target.shared_memory)
    return {
        size: size * _loaded("probe.cu", (("CLUSTER", size),), *block).clusters_at_once(size)
        for size in range(2, LARGEST_CLUSTER + 1)
    } | {1: problem.target.num_sms}


def _rows(values: torch.Tensor, box_rows: int) -> Matrix:
    rows, columns = values.shape
    size = values.element_size()
    # torch gives a single row any stride.
    stride = values.stride(0) if rows > 1 else columns
    return Matrix(size, (rows, columns), stride * size, (box_rows, _ROW_BYTES // size), swizzled=True)


def _weight_maps(source: Source, tile: Tile, w: QuantizedTensor) -> dict[Tensor, Matrix]:
    """For a `w` from `readable_weight`."""
    n, k = w.shape
    if not source.is_fp4:
        maps = {Tensor.W: _rows(w.data, tile.block_n // tile.multicast_b)}
        if source is Source.MXFP8:
            blocks = w.scale.shape[1]
            box = (tile.block_n, TMA_ALIGNMENT)
            maps[Tensor.W_SCALE] = Matrix(1, (n, blocks), blocks, box, swizzled=False)
        return maps
    # A row of these maps is a band of the weight's rows, which has 8 bytes of codes for each column.
    bands = n // FRAGMENT_ROWS
    box_bands = tile.block_n // FRAGMENT_ROWS
    scales = w.scale.numel() // bands
    return {
        Tensor.W: Matrix(8, (bands, k), 8 * k, (box_bands, BLOCK_K), swizzled=False),
        Tensor.W_SCALE: Matrix(
            1, (bands, scales), scales, (box_bands, scales * BLOCK_K // k), swizzled=False
        ),
    }


class HopperKernel(GemmKernel):
    def __init__(self, problem: MMProblem, tile: Tile | None = None) -> None:
        resident = _resident_ctas(problem)
        rows, n, k = problem.tiled_like or (problem.row_bucket, problem.n, problem.k)
        tile = tile or choose_tile(problem._replace(row_bucket=rows, n=n, k=k), resident)
        name, macros = specialized(problem, tile)
        threads = _WARPGROUP * (tile.warpgroups_m * tile.warpgroups_n * tile.warpgroups_k + 1)
        self._problem = problem
        self._source = Source.of(problem)
        self._tile = tile
        self._resident = resident[tile.cluster]
        self._kernel = _loaded(
            name, tuple(macros.items()), problem.device.index, threads, problem.target.shared_memory
        )

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return aligned_rows(values)

    def readable_weight(self, w: QuantizedTensor) -> QuantizedTensor:
        if self._source.has_block_scales:
            return replace(w, data=dense(w.data), scale=dense(w.scale))
        return replace(w, data=aligned_rows(w.data))

    def _scales(self, a: Activations, w: QuantizedTensor) -> list[Tensor | int]:
        """The kernel's parameters between its tensor maps and the bias."""
        a_scale = [Tensor.A_SCALE, row_stride(a.scale)]
        w_scale = [Tensor.W_SCALE, row_stride(w.scale)]
        if self._source.has_block_scales:
            return [*a_scale, int(a.divides), Tensor.W_GLOBAL, row_stride(w.global_scale)]
        if self._source is Source.W8A16:
            return w_scale
        assert a.scale is not None
        return [*a_scale, a.scale.stride(-1), *w_scale, w.scale.stride(-1)]

    def bind(
        self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> Multiply:
        """`out` is dense: only a batched GEMM is given a caller's."""
        tile = self._tile
        m, n = out.shape
        tma_rows = tile.tma_rows(m)
        return Launch(
            self._kernel,
            min(tile.ctas(m, n), self._resident) if tile.persistent else tile.ctas(m, n),
            {Tensor.A: _rows(a.values, tma_rows), **_weight_maps(self._source, tile, w)},
            [*self._scales(a, w), Tensor.BIAS, Tensor.OUT, m, n, self._problem.k, tma_rows],
        )


def tiles_by_model(problem: MMProblem) -> list[Tile]:
    return ranked_tiles(problem, _resident_ctas(problem))


def plan(problem: MMProblem, tile: Tile | None = None) -> MMPlan | FusedPlan:
    return plan_around(HopperKernel(problem, tile), problem)
