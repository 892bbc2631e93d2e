"""The step that makes what a GEMM kernel reads in place of `a`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lowprec.backends.common.operands import Activations
from lowprec.backends.triton.gemm.feed_kinds import WIDENED_TO, Feed
from lowprec.backends.triton.quantize.dequantize_blocks import bind_unpack
from lowprec.backends.triton.quantize.dequantize_fp8 import widen_codes
from lowprec.backends.triton.quantize.fake_nvfp4 import bind_rounding
from lowprec.backends.triton.quantize.fp8 import Fp8Quantizer
from lowprec.binding import Part, meta, operand_viewer
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator


class BoundFeed(NamedTuple):
    activations: Activations  # on meta, where each call makes its own
    run: Callable[[torch.Tensor, Part, Part], tuple[torch.Tensor, Part]]  # a's parts -> values and scale


def _as_given(values: torch.Tensor, scale: Part, global_scale: Part) -> tuple[torch.Tensor, Part]:
    return values, scale


def _unpacking(problem: MMProblem, a: QuantizedTensor) -> BoundFeed:
    like = meta(a.shape, WIDENED_TO[Feed.UNPACKED])
    allocate = allocator(like, problem.device)
    unpack = bind_unpack(a, problem.target)

    def run(data: torch.Tensor, scale: Part, global_scale: Part) -> tuple[torch.Tensor, Part]:
        values = allocate()
        unpack(data, scale, None, values)
        return values, global_scale

    return BoundFeed(Activations(like, a.global_scale, divides=a.global_scale is not None), run)


def _widening(feed: Feed, problem: MMProblem, a: Any) -> BoundFeed:
    dtype = WIDENED_TO[feed]
    view = operand_viewer(a)

    def widen(*parts: Any) -> tuple[torch.Tensor, Part]:
        q = view(*parts)
        scaled = feed is Feed.DEQUANTIZED
        return widen_codes(q, dtype, problem.target, scaled), None if scaled else q.scale

    scale = a.scale if feed is Feed.WIDENED_CODES else None
    return BoundFeed(Activations(meta(a.shape, dtype), scale), widen)


def bind_feed(
    feed: Feed, problem: MMProblem, a: Any, static_scale: Part, pdl_trigger: bool = False
) -> BoundFeed:
    if feed is Feed.FLOATS:
        return BoundFeed(Activations(a), _as_given)
    if feed is Feed.CODES:
        return BoundFeed(Activations(a.data, a.scale, group_size=a.group_size), _as_given)
    if feed is Feed.UNPACKED:
        return _unpacking(problem, a)
    if problem.quantize is None:
        return _widening(feed, problem, a)
    if feed is Feed.QUANTIZED_INSIDE:
        return BoundFeed(
            Activations(a, group_size=problem.a.group_size, quantize_to=problem.a.dtype), _as_given
        )
    if feed is Feed.ROUNDED_TO_NVFP4:
        rounded = Activations(meta(a.shape, WIDENED_TO[feed]), meta((), torch.float32), divides=True)
        round_values = bind_rounding(a, static_scale is not None, problem.quantize)
        return BoundFeed(
            rounded, lambda x, scale, global_scale: round_values(x, global_scale if scale is None else scale)
        )
    quantizer = Fp8Quantizer(problem.quantize, pdl_trigger, WIDENED_TO.get(feed))
    quantize, q = quantizer.bind_readable(a, static_scale)
    return BoundFeed(
        Activations(q.data, q.scale, group_size=q.group_size), lambda x, scale, _: quantize(x, scale)[:2]
    )
