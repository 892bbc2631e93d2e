"""The GEMMs, beside bf16, torch's FP8, Humming and DeepGEMM."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F

from lowprec import ops
from lowprec.bench import peers
from lowprec.bench.results import (
    BF16,
    DEEPGEMM,
    HUMMING,
    NON_MX,
    OTHER_ROUNDING,
    OURS,
    TORCH,
    W4A16,
    Comparison,
    GemmResult,
    checked_error,
    gaussian,
)
from lowprec.bench.timing import copies_past_cache, copy_bytes_per_microsecond, median_microseconds
from lowprec.envconfig.state import override
from lowprec.formats import FP8_BLOCK, Format
from lowprec.formats.recipes import RECIPES
from lowprec.tensor import QuantizedTensor

# Llama-3-8B's fused QKV, output, fused gate and up, and down projections, as (N, K).
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
ROWS = (1, 16, 64, 256, 4096)
# Of the cost model that chooses Hopper's tiles, only `_TALL_WEIGHT_ONLY_SHARE` was set with any of these.
_UNTUNED_SHAPES = ((7168, 5120), (5120, 27648), (21504, 5376), (2048, 8192))
UNTUNED = tuple(itertools.product(("nvfp4_w4a16", "fp8_w8a8", "fp8_w8a8_block"), _UNTUNED_SHAPES))

# For a weight-only MX recipe, our other format with the same elements.
_NON_MX_FORMATS = {"mxfp4_w4a16": Format.NVFP4, "mxfp8_w8a16": Format.FP8_TOKEN}
_HUMMING_RECIPES = ("nvfp4_w4a16", "fp8_w8a8", "fp8_w8a8_block", "mxfp4_w4a16", "mxfp4_w4a8_token")


def _torch_can_run(a: QuantizedTensor, w: QuantizedTensor) -> bool:
    with override(lowprec_backend=TORCH):
        fits = ops.explain(ops.scaled_mm, a, w).backend is not None
    return (
        fits
        and w.format.spec.family == "fp8"
        and (w.format is not Format.FP8_BLOCK or (a.shape[0] % 4 == 0 and a.shape[1] % 512 == 0))
    )


def _prepared_copies(w: QuantizedTensor) -> list[QuantizedTensor]:
    return [ops.prepare(copy.deepcopy(w)) for _ in range(copies_past_cache(w.nbytes))]


def results(recipe: str, n: int, k: int, rows: Sequence[int]) -> Iterator[GemmResult]:
    """`linear` from a bfloat16 x, so with its quantize. An NVFP4 input has a static scale."""
    weight_format, format = RECIPES[recipe]
    floats = [gaussian(n, k) for _ in range(copies_past_cache(2 * n * k))]
    w = ops.quantize(floats[0], weight_format)
    weights = _prepared_copies(w)
    is_whole_blocks = n % FP8_BLOCK == 0 and k % FP8_BLOCK == 0
    has_humming = recipe in _HUMMING_RECIPES and is_whole_blocks and peers.can_run(HUMMING, w.device)
    humming = peers.humming_layers(w, format, len(weights)) if has_humming else []
    has_deepgemm = w.format is Format.FP8_BLOCK and is_whole_blocks and peers.can_run(DEEPGEMM, w.device)
    deepgemm = [copy.deepcopy(w) for _ in weights] if has_deepgemm else []
    non_mx_format = _NON_MX_FORMATS.get(recipe)
    non_mx = _prepared_copies(ops.quantize(floats[0], non_mx_format)) if non_mx_format else []
    exact_weight = w.dequantize().double()
    for m in rows:
        x = gaussian(m, k)
        case = f"{recipe} at M={m}, N={n}, K={k}"
        a = None if format is None else ops.quantize(x, format)
        options: dict[str, Any] = {"activations": format, "input_global_scale": a and a.global_scale}
        rivals: dict[str, list[Any]] = {OURS: [partial(ops.linear, x, each, **options) for each in weights]}
        if a is not None and _torch_can_run(a, w):
            rivals[TORCH] = [partial(peers.quantize_then_torch, x, a.format, each) for each in weights]
        # At another M it would have to copy our scales to align them, which its own quantizer does not need.
        if deepgemm and m % 4 == 0:
            rivals[DEEPGEMM] = [partial(peers.quantize_then_deepgemm, x, each) for each in deepgemm]
        expected = (x if a is None else a.dequantize()).double() @ exact_weight.T
        errors = {name: checked_error(name, case, calls[-1](), expected) for name, calls in rivals.items()}
        if humming:
            rivals[HUMMING] = [partial(layer, x) for layer in humming]
            checked_error(HUMMING, case, rivals[HUMMING][-1](), expected, OTHER_ROUNDING if format else 0)
        if format is not None and format.spec.values_per_byte > 1:
            rivals[W4A16] = [partial(ops.linear, x, each) for each in weights]
        if non_mx:
            rivals[NON_MX] = [partial(ops.linear, x, each) for each in non_mx]
            checked_error(NON_MX, case, rivals[NON_MX][0](), x.double() @ non_mx[0].dequantize().double().T)
        rivals[BF16] = [partial(F.linear, x, each) for each in floats]
        checked_error(BF16, case, rivals[BF16][0](), x.double() @ floats[0].double().T)
        backend = ops.explain(ops.linear, x, weights[0], **options).backend
        size = weights[0].nbytes
        floor = (size + x.nbytes + 2 * m * n) / copy_bytes_per_microsecond()
        yield GemmResult(
            recipe, m, n, k, backend, median_microseconds(rivals), errors[OURS], 8 * size / (n * k), floor
        )


def untuned(recipe: str, shape: tuple[int, int]) -> Iterator[Comparison]:
    """As comparisons, so that they stay out of the means of Llama's shapes."""
    for result in results(recipe, *shape, ROWS):
        group = f"untuned, {recipe}, M={result.m}"
        case = f"{group}, {result.n}x{result.k}"
        yield Comparison(case, (group,), result.backend, result.microseconds, result.row_error)
