"""What a case of a quantizer is, alone or fused."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.bounds import QUANTIZE_ERROR, SILU_BYTES, SILU_SCALE_ERROR
from lowprec.accuracy.comparisons import (
    Mismatch,
    float64,
    row_errors,
    rows_close,
    same_bytes,
    same_kind,
    same_values,
)
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR
from lowprec.tensor import QuantizedTensor
from lowprec.testing.budgets import Budget
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, FP32, Arguments, Case

# Each new width or dtype is another kernel to compile, so the cases share a few.
ROWS, WIDTH = 130, 256
# Large enough to show.
_EPS = 0.01


def _parts(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    parts = {"global_scale": q.global_scale, "scale": q.scale, "data": q.data}
    return {name: part for name, part in parts.items() if part is not None}


def _same_description(actual: object, expected: QuantizedTensor) -> None:
    if not isinstance(actual, QuantizedTensor):
        raise Mismatch(f"the result is a {type(actual).__name__}, not a QuantizedTensor")
    for name in ("format", "layout", "group_size", "dtype", "shape"):
        if (ours := getattr(actual, name)) != (theirs := getattr(expected, name)):
            raise Mismatch(f"the result's {name} is {ours}, not {theirs}")
    for name, part in _parts(expected).items():
        same_kind(name, getattr(actual, name), part.dtype, part.shape)


def _padding_is_zero(q: QuantizedTensor) -> None:
    for name, part in _parts(q.with_layout(LINEAR).with_layout(q.layout)).items():
        same_bytes(f"the padding in {name}", getattr(q, name), part)


def _about_as_good(actual: QuantizedTensor, expected: QuantizedTensor, x: torch.Tensor) -> None:
    """In each row that is finite: a vendor need not mark the others, but they must not spoil these."""
    is_bad = ~x.isfinite().all(-1, keepdim=True)
    ours, theirs, exact = (float64(part).masked_fill(is_bad, 0) for part in (actual, expected, x))
    rows_close(ours, exact, row_errors(theirs, exact) + QUANTIZE_ERROR)


def _nearly_the_bytes(actual: Any, expected: QuantizedTensor, x: torch.Tensor, budget: Budget) -> None:
    _same_description(actual, expected)
    _padding_is_zero(actual)
    _about_as_good(actual, expected, x)
    if not budget.exact:
        return
    same_bytes("data", actual.data, expected.data, SILU_BYTES)
    if expected.scale.dtype == FP32:
        rows_close(actual.scale[..., None], expected.scale[..., None], SILU_SCALE_ERROR, "scales")
    else:
        same_bytes("scale", actual.scale, expected.scale, SILU_BYTES)
    rows_close(float64(actual), float64(expected), QUANTIZE_ERROR)


@dataclass(frozen=True)
class Quantize(Case):
    format: Format
    fp8_dtype: torch.dtype | None
    shape: tuple[int, ...] = (ROWS, WIDTH)
    dtype: torch.dtype = BF16
    values: v.Values = v.uneven
    view: v.View = v.dense
    scale: float | None = None
    scales_vary: bool = False  # each block is given its own scale, near `scale`
    layout: str = LINEAR
    group_size: int | None = None
    method: str = "nearest"
    scale_rule: str | None = None

    @property
    def function(self) -> Callable[..., Any]:
        return ops.quantize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_judged_by_reference(self) -> bool:
        return self.view is v.dense

    def words(self) -> tuple[object, ...]:
        is_usual_scale = self.scale in (1.0, base.usual_static_scale(self.format))
        return (
            self.format,
            self.group_size,
            self.fp8_dtype,
            self.layout != LINEAR and self.layout,
            self.method != "nearest" and self.method,
            self.scale_rule,
            self.scale and ("static" if is_usual_scale else f"static{self.scale:g}"),
            self.scales_vary and "varied",
            self.shape,
            self.dtype,
            self.values,
            self.view,
        )

    def _static_scale(self) -> Arguments:
        if self.scale is None:
            return {}
        if self.scales_vary:
            return {"scale": self.scale * (0.5 + v.uniform(self.format.spec.scale_shape(self.shape)))}
        return {str(base.static_keyword(self.format)): self.scale}

    def arguments(self) -> Arguments:
        names = ("format", "fp8_dtype", "layout", "group_size", "method", "scale_rule")
        options = {name: getattr(self, name) for name in names}
        return {"x": self.view(self.values(self.shape).to(self.dtype)), **options, **self._static_scale()}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        x = arguments["x"].contiguous()
        expected = self.run(arguments | {"x": x})
        _same_description(result, expected)
        _padding_is_zero(result)
        if budget.exact:
            for name, part in _parts(expected).items():
                same_bytes(name, getattr(result, name), part)
        else:
            _about_as_good(result, expected, x)


@dataclass(frozen=True)
class GatedQuantize(Quantize):
    """The bytes of the two steps, but for a rare one that exp moves."""

    activation: str = "silu"

    @property
    def function(self) -> Callable[..., Any]:
        return ops.silu_mul_quantize if self.activation == "silu" else ops.gelu_mul_quantize

    @property
    def is_judged_by_reference(self) -> bool:
        return False

    def words(self) -> tuple[object, ...]:
        return *super().words(), self.activation == "gelu_tanh" and "tanh"

    def arguments(self) -> Arguments:
        return super().arguments() | ({"approximate": "tanh"} if self.activation == "gelu_tanh" else {})

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        x = v.gated(arguments["x"], self.activation)
        options = {name: value for name, value in arguments.items() if name not in ("x", "approximate")}
        _nearly_the_bytes(result, ops.quantize(x, **options), x, budget)


@dataclass(frozen=True)
class CompiledGelu(Quantize):
    """A GELU and its quantize. For `triton` they are the one kernel that torch.compile takes on Hopper."""

    prefix: int = 0  # the first columns, which get no GELU

    @property
    def is_judged_by_reference(self) -> bool:
        return False

    def words(self) -> tuple[object, ...]:
        return *super().words(), f"gelu_from_{self.prefix}"

    def _activated(self, x: torch.Tensor) -> torch.Tensor:
        rest = F.gelu(x[..., self.prefix :].float(), approximate="tanh")
        return torch.cat([x[..., : self.prefix], rest.to(x.dtype)], -1)

    def run(self, arguments: Arguments) -> Any:
        x = arguments["x"]
        if ops.explain(ops.quantize, **arguments).backend != "triton":
            return super().run(arguments | {"x": self._activated(x)})
        prefix = x[..., : self.prefix] if self.prefix else None
        parts = torch.ops.lowprec.gelu_quantize(x[..., self.prefix :], prefix, "gelu_tanh")
        return QuantizedTensor.from_parts(parts[0], parts[1], self.format, dtype=x.dtype)

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        _nearly_the_bytes(result, self.run(arguments), self._activated(arguments["x"]), budget)


@dataclass(frozen=True)
class NormQuantize(Quantize):
    """The bytes of the two steps."""

    has_residual: bool = False
    weight_dtype: torch.dtype | None = None  # None: x's
    weight_size: float = 1.0

    @property
    def function(self) -> Callable[..., Any]:
        return ops.rms_norm_quantize

    @property
    def is_judged_by_reference(self) -> bool:
        return False

    def words(self) -> tuple[object, ...]:
        return *super().words(), self.has_residual and "residual", self.weight_dtype

    def arguments(self) -> Arguments:
        weight = (self.weight_size * v.gaussian(self.shape[-1:])).to(self.weight_dtype or self.dtype)
        residual = self.view(v.uneven(self.shape).to(self.dtype)) if self.has_residual else None
        return super().arguments() | {"weight": weight, "eps": _EPS, "residual": residual}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        options = dict(arguments)
        x, weight, eps, residual = (options.pop(name) for name in ("x", "weight", "eps", "residual"))
        if residual is not None:
            x = x + residual
            result, summed = result
            same_values(summed, x)
        expected = ops.quantize(v.rms_normalized(x, weight, eps), **options)
        _same_description(result, expected)
        for name, part in _parts(expected).items():
            same_bytes(name, getattr(result, name), part)
