"""Handing a GEMM's operands to the kernels."""

import functools
from dataclasses import replace

import torch

from lowprec.backends.common.contiguity import aligned_rows, dense
from lowprec.backends.common.operands import Activations, GemmKernel, Multiply, row_stride
from lowprec.backends.nvidia.hopper.kernels import (
    Variant,
    loaded,
    prepared_maps,
    swizzled_rows,
    type_name,
    wgmma_macros,
)
from lowprec.backends.nvidia.hopper.launch import Launch, Matrix, Parameter, Tensor
from lowprec.backends.nvidia.hopper.recoded import RecodingKernel
from lowprec.backends.nvidia.hopper.tiles import (
    BLOCK_K,
    LARGEST_CLUSTER,
    Source,
    Tile,
    as_multiplied,
    choose_tile,
    decodes_to_fp8,
    ranked_tiles,
)
from lowprec.backends.triton.gemm.gate import ThenGate, can_pair_rows
from lowprec.backends.triton.gemm.planning import plan_around
from lowprec.formats import Format
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_TOKENS_A_WARP = 16


class Given(Tensor):
    """As a Multiply takes them."""

    A = 0
    A_SCALE = 1
    W = 2
    W_SCALE = 3
    W_GLOBAL = 4
    BIAS = 5
    OUT = 6


def specialized(problem: MMProblem, tile: Tile) -> Variant:
    """No size is among the macros, so all layers with one tile share a kernel."""
    source = Source.of(problem)
    macros: dict[str, object] = {name.upper(): int(value) for name, value in tile._asdict().items()} | {
        "OUT": type_name(problem.out_dtype),
        "BIAS": type_name(problem.bias_dtype or problem.out_dtype),
        "ACTIVATION": problem.gate or "none",
        "BLOCK_K": BLOCK_K,
        "SHARED_BYTES": problem.target.shared_memory,
    }
    if source is Source.W8A8:
        macros |= wgmma_macros([tile.block_n // tile.warpgroups_n])
        macros["GROUPED"] = int(problem.format is Format.FP8_BLOCK)
    else:
        is_w4a8 = decodes_to_fp8(problem, tile)
        # W4A8 has a second set of sums, and the registers for half as many.
        wgmma_n = tile.block_m // 2 if is_w4a8 else tile.block_m
        macros |= wgmma_macros([wgmma_n]) | {"WGMMA_N": wgmma_n, "FP8_INPUT": int(is_w4a8)}
        macros["BFLOAT"] = int(problem.a.dtype != torch.float16)
        # A GEMM may start early. A quantizer's small CTAs would crowd on the first free SMs.
        macros["PDL_TRIGGER"] = int(problem.a.format is None and problem.quantize is None)
    return Variant(source.value, macros, tile.warpgroups_m * tile.warpgroups_n * tile.warpgroups_k + 1)


@functools.cache
def _resident_ctas(target: Target, device: torch.device) -> dict[int, int]:
    """For each size of cluster. One lies in a single GPC, and those differ between GPUs."""
    resident = {1: target.num_sms}
    for size in range(2, LARGEST_CLUSTER + 1):
        macros = {"CLUSTER": size, "SHARED_BYTES": target.shared_memory}
        probe = loaded(Variant("probe.cu", macros, warpgroups=1), device)
        resident[size] = size * probe.clusters_at_once(size)
    return resident


def _weight_maps(problem: MMProblem, tile: Tile, w: QuantizedTensor) -> dict[Given, Matrix]:
    """For a `w` from `readable_weight`."""
    if Source.of(problem).is_fp4:
        box_rows = tile.block_n // 2 if problem.gate else tile.block_n
        return dict(zip((Given.W, Given.W_SCALE), prepared_maps(w, box_rows), strict=True))
    return {Given.W: swizzled_rows(w.data, tile.block_n // tile.multicast_b)}


class HopperKernel(GemmKernel):
    starts_early = True

    def __init__(self, problem: MMProblem, tile: Tile) -> None:
        self._problem = problem
        self._source = Source.of(problem)
        self._tile = tile
        self.reads_codes = decodes_to_fp8(problem, tile)
        self._resident = _resident_ctas(problem.target, problem.device)[tile.cluster]
        self._kernel = loaded(specialized(problem, tile), problem.device)

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return aligned_rows(values)

    def readable_weight(self, w: QuantizedTensor) -> QuantizedTensor:
        if self._source.has_block_scales:
            return replace(w, data=dense(w.data), scale=dense(w.scale))
        return replace(w, data=aligned_rows(w.data))

    def _scales(self, a: Activations, w: QuantizedTensor) -> list[Parameter]:
        """The kernel's parameters between its tensor maps and the bias."""
        a_scale = [Given.A_SCALE, row_stride(a.scale)]
        if self._source.is_fp4:
            return [*a_scale, int(a.divides), Given.W_GLOBAL, row_stride(w.global_scale)]
        if self._source is Source.MXFP8:
            return [*a_scale, int(a.divides), Given.W_SCALE]
        w_scale: list[Parameter] = [Given.W_SCALE, row_stride(w.scale)]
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
        stores_by_tma = tile.persistent and self._source is Source.W8A8
        # Its boxes would overwrite the next tile's tokens, if a tile had fewer than it holds.
        tma_rows = tile.block_m // tile.multicast_a if stores_by_tma else tile.tma_rows(m)
        maps = {Given.A: swizzled_rows(a.values, tma_rows), **_weight_maps(self._problem, tile, w)}
        if stores_by_tma:
            maps[Given.OUT] = swizzled_rows(out, _TOKENS_A_WARP)
        ctas = tile.ctas(m, self._problem.n)
        return Launch(
            self._kernel,
            min(ctas, self._resident) if tile.persistent else ctas,
            maps,
            [*self._scales(a, w), Given.BIAS, Given.OUT, m, n, self._problem.k, tma_rows],
        )


def tiles_by_model(problem: MMProblem) -> list[Tile]:
    return ranked_tiles(as_multiplied(problem), _resident_ctas(problem.target, problem.device))


def _usual_tile(problem: MMProblem) -> Tile:
    rows, n, k = problem.tiled_like or (problem.row_bucket, problem.n, problem.k)
    return choose_tile(
        problem._replace(row_bucket=rows, n=n, k=k), _resident_ctas(problem.target, problem.device)
    )


def plan(problem: MMProblem, tile: Tile | None = None) -> MMPlan | FusedPlan:
    multiplied = as_multiplied(problem)
    tile = tile or _usual_tile(multiplied)
    if problem.gate and not (tile.persistent and can_pair_rows(problem)):
        return ThenGate(problem, plan(problem.unfused, tile))
    kernel = HopperKernel(multiplied, tile)
    return plan_around(kernel if multiplied is problem else RecodingKernel(problem, kernel), multiplied)
