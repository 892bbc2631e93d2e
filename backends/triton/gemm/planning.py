"""Which kernels make up a product, for each pair of operands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lowprec.backends.common.operands import Activations
from lowprec.backends.triton.gemm import fp8, w4a4, w4a16
from lowprec.backends.triton.gemm.tiles import SHALLOWEST_TILE, choose_tile
from lowprec.backends.triton.quantize import fp8 as quantize_fp8
from lowprec.backends.triton.quantize.dequantize_fp8 import widen_codes
from lowprec.backends.triton.quantize.dequantize_nvfp4 import unpack
from lowprec.backends.triton.quantize.fake_nvfp4 import round_activations
from lowprec.backends.triton.support import folds, uses_fp4_unit
from lowprec.formats import Format
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem, Operand
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor


def dequantize(q: QuantizedTensor, dtype: torch.dtype, target: Target) -> torch.Tensor:
    if q.format is Format.NVFP4:
        return unpack(q, dtype, target, q.global_scale, exact=True)
    return widen_codes(q, dtype, target)


def activation_reader(problem: MMProblem) -> tuple[Operand, Callable[[Any], Activations]]:
    """What the kernel will read in place of `a`, and the step that makes it. No step rounds."""
    a, target = problem.a, problem.target
    if a.format is None:
        return a, Activations
    if a.format is Format.NVFP4:
        return Operand(None, torch.bfloat16), lambda q: Activations(
            unpack(q, torch.bfloat16, target), q.global_scale, divides=True
        )
    if problem.format is not Format.NVFP4 and (a.group_size or 0) % SHALLOWEST_TILE == 0:
        return a, lambda q: Activations(q.data, q.scale, group_size=q.group_size)
    if a.group_size is None:
        return Operand(None, torch.bfloat16), lambda q: Activations(
            widen_codes(q, torch.bfloat16, target, scaled=False), q.scale
        )
    return Operand(None, torch.float32), lambda q: Activations(widen_codes(q, torch.float32, target))


def plan_around(multiply: Callable[..., torch.Tensor], problem: MMProblem) -> MMPlan | FusedPlan:
    """For a kernel that takes Activations. A quantize that it takes over gets a launch of its own."""
    (_, read), quantize = activation_reader(problem), problem.quantize
    if quantize is None:
        return lambda a, w, bias: multiply(read(a), w, bias)
    if quantize.format is Format.NVFP4:
        return lambda x, given, *rest: multiply(round_activations(x, given, quantize), *rest)
    encode = quantize_fp8.plan(quantize, releases=True)
    return lambda x, given, *rest: multiply(read(encode(x, given)), *rest)


def _folded(a: Any, w: QuantizedTensor, bias: torch.Tensor | None, target: Target) -> torch.Tensor:
    if w.format is Format.NVFP4:
        weights = unpack(w, torch.bfloat16, target, w.global_scale)
    else:
        weights = widen_codes(w, torch.bfloat16, target)
    # With out=, autocast leaves the product alone.
    out = weights.new_empty(len(a), len(weights))
    return torch.mm(a, weights.t(), out=out) if bias is None else torch.addmm(bias, a, weights.t(), out=out)


def plan(problem: MMProblem) -> MMPlan | FusedPlan:
    if uses_fp4_unit(problem):
        return w4a4.plan(problem)
    if folds(problem):
        return partial(_folded, target=problem.target)
    operand, quantize = activation_reader(problem)[0], problem.quantize
    kernel = w4a16 if problem.format is Format.NVFP4 else fp8
    multiply = partial(kernel.multiply, problem, choose_tile(problem._replace(a=operand)))
    if quantize is None or quantize.format is Format.NVFP4:
        return plan_around(multiply, problem)
    floats = partial(Activations, group_size=operand.group_size, quantize_to=operand.dtype)
    return lambda x, given, *rest: multiply(floats(x), *rest)
