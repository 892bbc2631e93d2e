"""The quantizers and the products that are timed."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lowprec import ops
from lowprec.bench import peers
from lowprec.bench.results import (
    BF16,
    COPY,
    HUMMING,
    OURS,
    TORCH,
    W4A16,
    ProductResult,
    QuantizeResult,
    checked_error,
    gaussian,
)
from lowprec.bench.timing import copies_past_cache, copy_bytes_per_microsecond, median_microseconds
from lowprec.envconfig.state import override
from lowprec.errors import LowprecError
from lowprec.formats import FNUZ, FP8_BLOCK, Format
from lowprec.layouts import PUBLIC_LAYOUTS
from lowprec.platform import real_target
from lowprec.recipes import RECIPES
from lowprec.tensor import QuantizedTensor

# Llama-3-8B's fused QKV, output, fused gate and up, and down projections, as (N, K).
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
ROWS = (1, 16, 64, 256, 4096)
QUANTIZE_SIDE = 8192

_FUSED = "silu_mul, "
# The GPU's exp may differ from torch's in the last place, and so move a rare code.
_FUSED_BYTES_OFF = 1e-3
_HUMMING_RECIPES = ("nvfp4_w4a16", "fp8_w8a8", "fp8_w8a8_block")
# A peer's own quantizer may round an input the other way.
_OTHER_ROUNDING = 3e-2

QUANTIZERS: dict[str, dict[str, Any]] = {
    "fp8_token": {"format": "fp8_token"},
    "fp8_token, fnuz": {"format": "fp8_token", "fp8_dtype": FNUZ},
    "fp8_group": {"format": "fp8_group"},
    "fp8_group, fnuz": {"format": "fp8_group", "fp8_dtype": FNUZ},
    "fp8_block": {"format": "fp8_block"},
    "fp8_block, fnuz": {"format": "fp8_block", "fp8_dtype": FNUZ},
    "fp8_tensor, scale given": {"format": "fp8_tensor", "scale": 2.0**-6},
    "fp8_tensor, scale given, fnuz": {"format": "fp8_tensor", "scale": 2.0**-6, "fp8_dtype": FNUZ},
    "fp8_tensor": {"format": "fp8_tensor"},
    "fp8_tensor, fnuz": {"format": "fp8_tensor", "fp8_dtype": FNUZ},
    "nvfp4, scale given": {"format": "nvfp4", "global_scale": 400.0},
    **{
        f"nvfp4, scale given, {layout}": {"format": "nvfp4", "global_scale": 400.0, "layout": layout}
        for layout in PUBLIC_LAYOUTS[1:]
    },
    "nvfp4": {"format": "nvfp4"},
    f"{_FUSED}nvfp4, scale given": {"format": "nvfp4", "global_scale": 100.0},
    f"{_FUSED}nvfp4, scale given, 128x4": {"format": "nvfp4", "global_scale": 100.0, "layout": "128x4"},
    f"{_FUSED}fp8_tensor, scale given": {"format": "fp8_tensor", "scale": 2.0**-4},
    f"{_FUSED}fp8_token": {"format": "fp8_token"},
    f"{_FUSED}fp8_group": {"format": "fp8_group"},
}


def _check_bytes(case: str, call: Callable[[], QuantizedTensor]) -> QuantizedTensor:
    with override(lowprec_backend="reference"):
        expected = call()
    q = call()
    for ours, theirs in ((q.data, expected.data), (q.scale, expected.scale)):
        share_off = (ours.view(torch.uint8) != theirs.view(torch.uint8)).count_nonzero() / ours.nbytes
        if share_off > (_FUSED_BYTES_OFF if case.startswith(_FUSED) else 0):
            raise LowprecError(
                f"Quantizing {case} gave other bytes than the reference backend; nothing was timed."
            )
    return q


def _quantizer(case: str, given: dict[str, Any]) -> QuantizeResult:
    operation, halves = (ops.silu_mul_quantize, 2) if case.startswith(_FUSED) else (ops.quantize, 1)
    shape = (QUANTIZE_SIDE, halves * QUANTIZE_SIDE)
    inputs = [gaussian(*shape) for _ in range(copies_past_cache(2 * shape[0] * shape[1]))]
    destination, size = torch.empty_like(inputs[0]), inputs[0].nbytes
    options: dict[str, Any] = {
        key: torch.tensor(value, device="cuda") if isinstance(value, float) else value
        for key, value in given.items()
    }
    calls = [partial(operation, x, **options) for x in inputs]
    q = _check_bytes(case, calls[0])
    times = median_microseconds({OURS: calls, COPY: [partial(destination.copy_, x) for x in inputs]})
    # A scale for the whole tensor, unless given, takes a second read.
    two_reads = q.format in (Format.NVFP4, Format.FP8_TENSOR) and not {"scale", "global_scale"} & set(given)
    rate = ((2 if two_reads else 1) * size + q.nbytes) / times[OURS]
    backend = ops.explain(operation, inputs[0], **options).backend
    return QuantizeResult(case, backend, times[OURS], rate / 1e6, rate / (2 * size / times[COPY]))


def quantizers() -> Iterator[QuantizeResult]:
    return (_quantizer(case, given) for case, given in QUANTIZERS.items())


def _torch_can_run(a: QuantizedTensor, w: QuantizedTensor) -> bool:
    with override(lowprec_backend=TORCH):
        fits = ops.explain(ops.scaled_mm, a, w).backend is not None
    return (
        fits
        and w.global_scale is None
        and (w.format is not Format.FP8_BLOCK or (a.shape[0] % 4 == 0 and a.shape[1] % 512 == 0))
    )


def products(recipe: str, n: int, k: int, rows: Sequence[int]) -> Iterator[ProductResult]:
    """`linear` from a bfloat16 x, so with its quantize. An NVFP4 input has a static scale."""
    weight_format, format = RECIPES[recipe]
    floats = [gaussian(n, k) for _ in range(copies_past_cache(2 * n * k))]
    w = ops.quantize(floats[0], weight_format)
    weights = [ops.prepare(copy.deepcopy(w)) for _ in range(copies_past_cache(w.nbytes))]
    humming_fits = recipe in _HUMMING_RECIPES and n % FP8_BLOCK == 0 and k % FP8_BLOCK == 0
    has_humming = humming_fits and peers.humming_version() and real_target(w.device).sm
    humming = peers.humming_layers(w, len(weights)) if has_humming else []
    exact_weight = w.dequantize().double()
    for m in rows:
        x, case = gaussian(m, k), f"{recipe} at M={m}, N={n}, K={k}"
        a = None if format is None else ops.quantize(x, format)
        options: dict[str, Any] = {"activations": format, "input_global_scale": a and a.global_scale}
        rivals: dict[str, list[Any]] = {OURS: [partial(ops.linear, x, each, **options) for each in weights]}
        if a is not None and _torch_can_run(a, w):
            rivals[TORCH] = [partial(peers.quantize_then_torch, x, a.format, each) for each in weights]
        expected = (x if a is None else a.dequantize()).double() @ exact_weight.T
        errors = {name: checked_error(name, case, calls[-1](), expected) for name, calls in rivals.items()}
        if humming:
            rivals[HUMMING] = [partial(layer, x) for layer in humming]
            checked_error(HUMMING, case, rivals[HUMMING][-1](), expected, _OTHER_ROUNDING if format else 0)
        if format is Format.NVFP4:
            rivals[W4A16] = [partial(ops.linear, x, each) for each in weights]
        rivals[BF16] = [partial(F.linear, x, each) for each in floats]
        checked_error(BF16, case, rivals[BF16][0](), x.double() @ floats[0].double().T)
        backend, size = ops.explain(ops.linear, x, weights[0], **options).backend, weights[0].nbytes
        floor = (size + x.nbytes + 2 * m * n) / copy_bytes_per_microsecond()
        yield ProductResult(
            recipe, m, n, k, backend, median_microseconds(rivals), errors[OURS], 8 * size / (n * k), floor
        )
