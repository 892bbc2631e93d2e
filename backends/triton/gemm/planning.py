"""Which kernels make up a GEMM, for each pair of operands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.common.operands import GemmKernel, dense_parts
from lowprec.backends.triton.gemm.block_decoded import BlockDecodedKernel
from lowprec.backends.triton.gemm.block_scaled import BlockScaledGemm
from lowprec.backends.triton.gemm.feed_kinds import Feed, fed_operand, feed_for
from lowprec.backends.triton.gemm.feeds import bind_feed
from lowprec.backends.triton.gemm.fp8 import Fp8Kernel
from lowprec.backends.triton.gemm.gate import ThenGate, can_pair_rows
from lowprec.backends.triton.gemm.tiles import Tile, block_scaled_tile, choose_tile
from lowprec.backends.triton.quantize.dequantize_blocks import unpack
from lowprec.backends.triton.quantize.dequantize_fp8 import widen_codes
from lowprec.backends.triton.support import dequantizes_weight, uses_block_scaled_mma
from lowprec.binding import BindableGemm, BoundGemm, GemmOperands, Part, meta
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem
from lowprec.platform import Target, made_current
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

_KERNELS = {"nvfp4": BlockDecodedKernel, "mx": BlockDecodedKernel, "fp8": Fp8Kernel}


class Gemm(BindableGemm):
    """A kernel, and the step that feeds it."""

    def __init__(self, problem: MMProblem, kernel: GemmKernel) -> None:
        self._problem = problem
        self._kernel = kernel
        self._feed = feed_for(problem, kernel.reads_codes)

    def readable(self, operands: GemmOperands) -> GemmOperands:
        a, w, bias, static_scale, _ = operands
        if self._feed in (Feed.FLOATS, Feed.QUANTIZED_INSIDE):
            a = self._kernel.readable_values(a)
        elif self._feed is Feed.CODES:
            a = replace(a, data=self._kernel.readable_values(a.data))
        elif self._feed is Feed.UNPACKED:
            a = dense_parts(a)
        elif self._problem.quantize is not None:
            a = adjacent(a) if a.ndim == 2 else a.contiguous()
        bias = None if bias is None else bias.contiguous()
        static_scale = None if static_scale is None else static_scale.contiguous()
        return GemmOperands(a, self._kernel.readable_weight(w), bias, static_scale)

    def bind_readable(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm:
        columns = self._problem.out_columns
        matrix = meta((*operands.a.shape[:-1], columns), self._problem.out_dtype)
        return self._bound(operands, matrix, allocator(matrix.view(*shape[:-1], columns), operands.w.device))

    def _bound(self, operands: GemmOperands, like: torch.Tensor, allocate: Any) -> BoundGemm:
        activations, feed = bind_feed(
            self._feed, self._problem, operands.a, operands.static_scale, self._kernel.starts_early
        )
        multiply = self._kernel.bind(activations, operands.w, operands.bias, like)

        def run(a: torch.Tensor, a_scale: Part, a_global: Part, *weight_and_bias: Part) -> torch.Tensor:
            values, scale = feed(a, a_scale, a_global)
            out = allocate()
            multiply(values, scale, *weight_and_bias, out)
            return out

        return run


class FusedGemm(Gemm):
    """The same as a FusedPlan."""

    def __call__(  # type: ignore[override]
        self, x: torch.Tensor, static_scale: Part, w: QuantizedTensor, bias: Part, out: torch.Tensor
    ) -> torch.Tensor:
        with made_current(w.device):
            operands = self.readable(GemmOperands(x, w, bias, static_scale))
            return self._bound(operands, out, lambda: out)(*operands.tensors())


def plan_around(kernel: GemmKernel, problem: MMProblem) -> MMPlan | FusedPlan:
    return Gemm(problem, kernel) if problem.quantize is None else FusedGemm(problem, kernel)


def dequantize(q: QuantizedTensor, dtype: torch.dtype, target: Target, exact: bool = True) -> torch.Tensor:
    kernels = {
        "nvfp4": partial(unpack, exact=exact),
        "mx": partial(unpack, exact=exact),
        "fp8": partial(widen_codes),
    }
    return kernels[q.format.spec.family](q, dtype, target)


def _on_dequantized_weight(a: Any, w: QuantizedTensor, bias: Part, target: Target) -> torch.Tensor:
    weights = dequantize(w, torch.bfloat16, target, exact=False)
    # With out=, autocast leaves the GEMM alone.
    out = weights.new_empty(len(a), len(weights))
    return torch.mm(a, weights.t(), out=out) if bias is None else torch.addmm(bias, a, weights.t(), out=out)


def plan_with(problem: MMProblem, tile: Tile) -> MMPlan | FusedPlan:
    if problem.gate:
        if tile.slices == 1 or tile.split_k > 1 or not can_pair_rows(problem):
            return ThenGate(problem, plan_with(problem.unfused, tile))
        tile = tile._replace(block_n=max(tile.block_n, 2 * FRAGMENT_ROWS))
    if uses_block_scaled_mma(problem):
        return BlockScaledGemm(problem, tile)
    return plan_around(_KERNELS[str(problem.w.family)](problem, tile), problem)


def plan(problem: MMProblem) -> MMPlan | FusedPlan:
    if uses_block_scaled_mma(problem):
        return plan_with(problem, block_scaled_tile(problem))
    if dequantizes_weight(problem):
        gemm = partial(_on_dequantized_weight, target=problem.target)
        return ThenGate(problem, gemm) if problem.gate else gemm
    return plan_with(problem, choose_tile(problem._replace(a=fed_operand(problem))))
