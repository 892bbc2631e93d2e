"""The quantizers, beside a device copy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lowprec import ops
from lowprec.bench.results import (
    COPY,
    OURS,
    QuantizeResult,
    gaussian,
)
from lowprec.bench.timing import copies_past_cache, median_microseconds
from lowprec.envconfig.state import override
from lowprec.errors import LowprecError
from lowprec.formats import FNUZ
from lowprec.formats.layouts import PUBLIC_LAYOUTS
from lowprec.tensor import QuantizedTensor

SIDE = 8192
_FUSED = "silu_mul, "
_GELU = "gelu_mul, "
_NORM = "rms_norm, "
# The GPU's exp may differ from torch's in the last place, and so move a rare code.
_FUSED_BYTES_OFF = 1e-3

CASES: dict[str, dict[str, Any]] = {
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
    "mxfp4": {"format": "mxfp4"},
    "mxfp8": {"format": "mxfp8"},
    f"{_FUSED}nvfp4, scale given": {"format": "nvfp4", "global_scale": 100.0},
    f"{_FUSED}nvfp4, scale given, 128x4": {"format": "nvfp4", "global_scale": 100.0, "layout": "128x4"},
    f"{_FUSED}fp8_tensor, scale given": {"format": "fp8_tensor", "scale": 2.0**-4},
    f"{_FUSED}fp8_token": {"format": "fp8_token"},
    f"{_FUSED}fp8_group": {"format": "fp8_group"},
    f"{_FUSED}mxfp4": {"format": "mxfp4"},
    f"{_FUSED}mxfp8": {"format": "mxfp8"},
    f"{_GELU}fp8_token": {"format": "fp8_token", "approximate": "tanh"},
    f"{_NORM}fp8_token": {"format": "fp8_token"},
    f"{_NORM}fp8_group": {"format": "fp8_group"},
    f"{_NORM}nvfp4, scale given": {"format": "nvfp4", "global_scale": 100.0},
    f"{_NORM}mxfp4": {"format": "mxfp4"},
}


def _check_bytes(case: str, call: Callable[[], QuantizedTensor]) -> QuantizedTensor:
    with override(lowprec_backend="reference"):
        expected = call()
    q = call()
    for ours, theirs in ((q.data, expected.data), (q.scale, expected.scale)):
        share_off = (ours.view(torch.uint8) != theirs.view(torch.uint8)).count_nonzero() / ours.nbytes
        if share_off > (_FUSED_BYTES_OFF if case.startswith((_FUSED, _GELU)) else 0):
            raise LowprecError(
                f"Quantizing {case} gave other bytes than the reference backend; nothing was timed."
            )
    return q


def _operation(case: str) -> tuple[Callable[..., Any], int]:
    """And how many values it reads for each that it quantizes."""
    if case.startswith(_NORM):
        return partial(ops.rms_norm_quantize, weight=gaussian(SIDE), eps=1e-6), 1
    if case.startswith(_GELU):
        return ops.gelu_mul_quantize, 2
    return (ops.silu_mul_quantize, 2) if case.startswith(_FUSED) else (ops.quantize, 1)


def _quantizer(case: str, given: dict[str, Any]) -> QuantizeResult:
    operation, halves = _operation(case)
    shape = (SIDE, halves * SIDE)
    inputs = [gaussian(*shape) for _ in range(copies_past_cache(2 * shape[0] * shape[1]))]
    destination = torch.empty_like(inputs[0])
    size = inputs[0].nbytes
    options: dict[str, Any] = {
        key: torch.tensor(value, device="cuda") if isinstance(value, float) else value
        for key, value in given.items()
    }
    calls = [partial(operation, x, **options) for x in inputs]
    q = _check_bytes(case, calls[0])
    times = median_microseconds({OURS: calls, COPY: [partial(destination.copy_, x) for x in inputs]})
    # A scale for the whole tensor, unless given, takes a second read.
    two_reads = q.format.spec.has_tensor_scale and not {"scale", "global_scale"} & set(given)
    rate = ((2 if two_reads else 1) * size + q.nbytes) / times[OURS]
    backend = ops.explain(operation, inputs[0], **options).backend
    return QuantizeResult(case, backend, times[OURS], rate / 1e6, rate / (2 * size / times[COPY]))


def results() -> Iterator[QuantizeResult]:
    return (_quantizer(case, given) for case, given in CASES.items())
