"""What a case of a dense GEMM is. Each row is held to float64 on the dequantized operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.bounds import EXPERTS_ROUNDINGS, GEMM_ERROR, TWO_ROUNDINGS
from lowprec.accuracy.comparisons import float64, rows_close, same_kind
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.joining import concat
from lowprec.tensor import QuantizedTensor
from lowprec.testing.budgets import Budget
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, Arguments, Case, fp8_dtype_for

_GATES: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


@dataclass(frozen=True)
class ScaledMM(Case):
    a_format: Format | None
    w_format: Format
    a_fp8_dtype: torch.dtype
    w_fp8_dtype: torch.dtype
    shape: tuple[int, ...]  # M, N and K, after the batches if it has any
    dtype: torch.dtype = BF16
    out_dtype: torch.dtype | None = None
    bias: bool = False
    # A bias as a user may bring it: in float32, with gaps, and with a row for each batch.
    odd_bias: bool = False
    layout: str = PREPARED  # w's. PREPARED: whatever `prepare` makes of it on the device
    a_layout: str = LINEAR
    a_group_size: int | None = None
    w_group_size: int | None = None
    values: v.Values = v.uneven
    view: v.View = v.dense  # of a's floats, or else of w's codes
    change: base.Change = base.unchanged  # to each quantized operand
    scale: float | None = None  # a's
    joined: bool = False  # w's two halves were quantized apart

    @property
    def function(self) -> Callable[..., Any]:
        return ops.scaled_mm

    @property
    def size(self) -> int:
        *batch, m, n, k = self.shape
        return math.prod(batch) * (m + n) * k

    def words(self) -> tuple[object, ...]:
        return (
            self.a_format,
            self.a_group_size,
            fp8_dtype_for(self.a_format, self.a_fp8_dtype),
            self.a_layout != LINEAR and self.a_layout,
            self.scale and "static",
            self.dtype,
            "by",
            self.w_format,
            self.w_group_size,
            fp8_dtype_for(self.w_format, self.w_fp8_dtype),
            self.layout != LINEAR and self.layout,
            self.joined and "joined",
            self.shape,
            self.out_dtype and "to",
            self.out_dtype,
            self.bias and "bias",
            self.odd_bias and "odd_bias",
            self.values,
            self.view,
            self.change,
        )

    def _static_scale(self, prefix: str = "") -> Arguments:
        if self.a_format is None or self.scale is None:
            return {}
        return {f"{prefix}{base.static_keyword(self.a_format)}": self.scale}

    def _quantized(self, x: torch.Tensor) -> torch.Tensor | QuantizedTensor:
        if self.a_format is None:
            return x
        return ops.quantize(
            x,
            self.a_format,
            fp8_dtype=fp8_dtype_for(self.a_format, self.a_fp8_dtype),
            layout=self.a_layout,
            group_size=self.a_group_size,
            **self._static_scale(),
        )

    def _weight(self) -> QuantizedTensor:
        def quantized(weight: torch.Tensor) -> QuantizedTensor:
            return ops.quantize(
                weight,
                self.w_format,
                fp8_dtype=fp8_dtype_for(self.w_format, self.w_fp8_dtype),
                layout=LINEAR if self.layout == PREPARED else self.layout,
                group_size=self.w_group_size,
            )

        *batch, _, n, k = self.shape
        weight = self.values((*batch, n, k)).to(self.dtype)
        if self.joined:
            first, second = weight.chunk(2)
            return concat([quantized(first), quantized(4 * second)])
        return self.change(quantized(weight))

    def _input(self) -> torch.Tensor:
        *batch, m, _, k = self.shape
        return self.values((*batch, m, k)).to(self.dtype)

    def _bias(self) -> torch.Tensor | None:
        *batch, _, n, k = self.shape
        if self.odd_bias:
            return v.spaced(v.bias(math.prod(batch) * n, k).view((*batch, 1, n) if batch else (n,)))
        return v.bias(n, k).to(self.dtype) if self.bias else None

    def arguments(self) -> Arguments:
        a = self._quantized(self._input())
        w = self._weight()
        if isinstance(a, QuantizedTensor):
            a = self.change(a)
            w = replace(w, data=self.view(w.data))
        else:
            a = self.view(a)
        return {"a": a, "w": w, "bias": self._bias(), "out_dtype": self.out_dtype}

    def on_device(self, arguments: Arguments) -> Arguments:
        return arguments | {"w": ops.prepare(arguments["w"])} if self.layout == PREPARED else arguments

    def _bound(self, budget: Budget) -> float:
        return GEMM_ERROR[self.out_dtype or self.dtype] * (1 if budget.exact else TWO_ROUNDINGS)

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        expected = float64(arguments["a"]) @ float64(arguments["w"]).mT
        if arguments["bias"] is not None:
            expected += arguments["bias"]
        same_kind("the result", result, self.out_dtype or self.dtype, expected.shape)
        rows_close(result, expected, self._bound(budget))


class Linear(ScaledMM):
    """The same GEMM from floats, which a backend may quantize as it goes. `view` is always of those."""

    @property
    def function(self) -> Callable[..., Any]:
        return ops.linear

    def arguments(self) -> Arguments:
        operands = {"x": self.view(self._input()), "w": self._weight(), "bias": self._bias()}
        return operands | {"activations": self.a_format} | self._static_scale("input_")

    def _bound(self, budget: Budget) -> float:
        is_batched = len(self.shape) > 3
        return (is_batched and budget.batched_linear_error) or super()._bound(budget)

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        super().compare(result, arguments | {"a": self._quantized(arguments["x"])}, budget)


@dataclass(frozen=True)
class GatedLinear(ScaledMM):
    """N counts the rows of the gate and of up together."""

    act_fn: str = "silu"

    @property
    def function(self) -> Callable[..., Any]:
        return ops.gated_linear

    def words(self) -> tuple[object, ...]:
        return self.act_fn, *super().words()

    def arguments(self) -> Arguments:
        # So that float16 holds the product of two sums.
        x = self._input() / self.shape[-1] ** 0.5
        return {
            "x": self.view(x),
            "w": self._weight(),
            "bias": self._bias(),
            "act_fn": self.act_fn,
        }

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        halves = float64(arguments["x"]) @ float64(arguments["w"]).mT
        if arguments["bias"] is not None:
            halves += arguments["bias"]
        gate, up = halves.to(self.dtype).double().chunk(2, -1)
        expected = _GATES[self.act_fn](gate) * up
        same_kind("the result", result, self.dtype, expected.shape)
        rows_close(result, expected, self._bound(budget) * EXPERTS_ROUNDINGS)
