"""AITER's FP8 quantizers. On gfx942 they use all of fnuz, up to 240."""

from functools import partial
from typing import Any

import torch

from lowprec.backends.amd.aiter import package as aiter
from lowprec.backends.common.contiguity import dense
from lowprec.envconfig.settings import Settings
from lowprec.errors import UnsupportedError
from lowprec.formats import FP8_AMAX_FLOOR, FP8_NAN, Format, scale_shape
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import QuantizePlan, QuantizeProblem, Quantizer, VendorKernel, unmet
from lowprec.platform import made_current
from lowprec.tensor import QuantizedTensor
from lowprec.validation import usable_or_nan

_FUNCTIONS = {
    Format.FP8_TENSOR: "per_tensor_quant_hip",
    Format.FP8_TOKEN: "per_token_quant_hip",
    Format.FP8_GROUP: "per_group_quant_hip",
}
_GROUP_SIZES = (32, 64, 128)
_MOST_VALUES = 2**31 - 1


def _floor_scales(data: torch.Tensor, scale: torch.Tensor) -> None:
    """Its tensor and token scales have no floor, so it multiplies zeros by infinity."""
    vanished = scale < torch.finfo(torch.float32).tiny
    data.view(torch.uint8).masked_fill_(vanished, 0)
    scale.masked_fill_(vanished, FP8_AMAX_FLOOR / torch.finfo(data.dtype).max)


def _quantize(
    function: Any, problem: QuantizeProblem, x: torch.Tensor, given: torch.Tensor | None
) -> QuantizedTensor:
    format, dtype, _, group_size = problem.result
    assert format is not None
    if x.numel() > _MOST_VALUES:
        raise UnsupportedError(
            f"AITER quantizes at most {_MOST_VALUES} values, not {x.numel()}; "
            "set LOWPREC_BACKEND=quantize=triton."
        )
    options = {} if group_size is None else {"group_size": group_size}
    rows = dense(x).view(-1, problem.k)
    with made_current(x.device):
        data, scale = function(
            rows,
            scale=None if given is None else usable_or_nan(given),
            quant_dtype=dtype,
            **options,
        )
    if given is None and group_size is None:
        _floor_scales(data, scale)
    # Its clamp may turn NaN and Inf into numbers.
    is_spoiled = ~rows.isfinite() if given is None else ~rows.isfinite() | scale.isnan()
    data.view(torch.uint8).masked_fill_(is_spoiled, FP8_NAN[dtype])
    scale = scale.view(scale_shape(format, x.shape, group_size))
    return QuantizedTensor(data.view(x.shape), scale, None, format, LINEAR, group_size, x.dtype)


class AiterQuantizer(VendorKernel, Quantizer):
    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        target = problem.target
        format = problem.format
        group = problem.result.group_size
        reasons = aiter.wrong_chip(target, aiter.CHIPS) + aiter.switched_off(settings)
        if reasons := reasons or aiter.not_installed():
            return reasons
        if format not in _FUNCTIONS:
            return [f"AITER does not quantize to {format}"]
        return unmet(
            (problem.dtype.itemsize == 2, "AITER quantizes only 16-bit input"),
            (
                problem.result.dtype == target.fp8_dtype,
                f"on {target.arch} AITER writes only {target.fp8_dtype}",
            ),
            (
                not problem.static or format is Format.FP8_TENSOR,
                "AITER takes a given scale only for a tensor",
            ),
            (group is None or group in _GROUP_SIZES, f"AITER's group sizes are {_GROUP_SIZES}"),
            (problem.k % (group or 16) == 0, f"K is not a multiple of {group or 16}"),
        ) or aiter.unavailable(_FUNCTIONS[format])

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        assert problem.format is not None
        return partial(_quantize, aiter.function(_FUNCTIONS[problem.format]), problem)
