"""Handing a GEMM's operands to the kernels."""

import functools
from typing import Any

import torch

from lowprec.backends.common.contiguity import aligned_rows, dense
from lowprec.backends.common.operands import Activations, row_stride
from lowprec.backends.nvidia.hopper.launch import Kernel, Matrix
from lowprec.backends.nvidia.hopper.nvrtc import machine_code
from lowprec.backends.nvidia.hopper.tiles import BLOCK_K, LARGEST_CLUSTER, Source, Tile, choose_tile
from lowprec.backends.triton.gemm.planning import plan_around
from lowprec.formats import Format
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem
from lowprec.tensor import QuantizedTensor

_ROW_BYTES = 128
_WARPGROUP = 128
_MOST_INPUTS = 5
# The weight's matrices, and the kernel's arguments from their tensors to the bias.
_Operands = tuple[tuple[Matrix, ...], tuple[Any, ...]]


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
    } | {1: problem.target.processors}


def _rows(values: torch.Tensor, box_rows: int) -> Matrix:
    (rows, columns), size = values.shape, values.element_size()
    # torch gives a single row any stride.
    stride = values.stride(0) if rows > 1 else columns
    return Matrix(size, (rows, columns), stride * size, (box_rows, _ROW_BYTES // size), swizzled=True)


class Gemm:
    def __init__(self, problem: MMProblem) -> None:
        resident, source = _resident_ctas(problem), Source.of(problem)
        self._problem, self._tile = problem, (tile := choose_tile(problem, resident))
        self._resident = resident[tile.cluster]
        self._operands = {
            Source.W8A8: self._fp8,
            Source.W8A16: self._fp8_weights,
            Source.W4A16: self._nvfp4,
        }[source]
        name, macros = specialized(problem, tile)
        threads = _WARPGROUP * (tile.warpgroups_m * tile.warpgroups_n * tile.warpgroups_k + 1)
        block = (problem.device.index, threads, problem.target.shared_memory)
        self._kernel = _loaded(name, tuple(macros.items()), *block)

    def _weight_rows(self, codes: torch.Tensor) -> tuple[Matrix]:
        return (_rows(codes, self._tile.block_n // self._tile.multicast_b),)

    def _fp8_weights(self, a: Activations, w: QuantizedTensor) -> _Operands:
        codes = aligned_rows(w.data)
        return self._weight_rows(codes), (codes, w.scale, row_stride(w.scale))

    def _fp8(self, a: Activations, w: QuantizedTensor) -> _Operands:
        assert a.scale is not None
        codes = aligned_rows(w.data)
        a_scale, w_scale = ((scale, row_stride(scale), scale.stride(-1)) for scale in (a.scale, w.scale))
        return self._weight_rows(codes), (codes, *a_scale, *w_scale)

    def _nvfp4(self, a: Activations, w: QuantizedTensor) -> _Operands:
        k, box = self._problem.k, (self._tile.block_n // FRAGMENT_ROWS, BLOCK_K)
        # One element is what a band of rows has for one column: 8 bytes of codes, or 1 of scales.
        bands = tuple(
            Matrix(size, (self._problem.n // FRAGMENT_ROWS, k), k * size, box, False) for size in (8, 1)
        )
        outer = (a.scale, row_stride(a.scale), int(a.divides), w.global_scale, row_stride(w.global_scale))
        return bands, (dense(w.data), dense(w.scale), *outer)

    def __call__(
        self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """An `out` is dense and fresh: only a batched GEMM is given a caller's."""
        tile, values, n = self._tile, aligned_rows(a.values), self._problem.n
        m, (matrices, operands) = len(values), self._operands(a, w)
        out = values.new_empty((m, n), dtype=self._problem.out_dtype) if out is None else out
        tma_rows, bias = tile.tma_rows(m), None if bias is None else bias.contiguous()
        self._kernel(
            min(tile.ctas(m, n), self._resident) if tile.persistent else tile.ctas(m, n),
            (_rows(values, tma_rows), *matrices),
            *(values, *operands, bias, out, m, n, self._problem.k, tma_rows),
        )
        return out


def plan(problem: MMProblem) -> MMPlan | FusedPlan:
    return plan_around(Gemm(problem), problem)
