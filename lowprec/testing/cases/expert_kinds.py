"""What a case of grouped_mm or moe is. Each row is held to float64 on the dequantized weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import bounds, experts
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import float64, most_rows_close, rows_close, same_kind
from lowprec.activations import SwiGLU, parse_activation
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.joining import concat, stack
from lowprec.tensor import QuantizedTensor
from lowprec.testing.budgets import Budget
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, Arguments, Case, fp8_dtype_for


@dataclass(frozen=True)
class _ExpertsCase(Case):
    a_format: Format | None
    w_format: Format
    fp8_dtype: torch.dtype
    dtype: torch.dtype = BF16
    bias: bool = False
    layout: str = PREPARED  # the weights'. PREPARED: whatever `prepare` makes of them on the device
    joined: bool = False  # each matrix's two halves were quantized apart
    values: v.Values = v.uneven
    view: v.View = v.dense  # of the input

    def _words(self) -> tuple[object, ...]:
        formats = (
            self.a_format,
            self.dtype,
            "by",
            self.w_format,
            fp8_dtype_for(self.w_format, self.fp8_dtype),
        )
        layout = self.layout != LINEAR and self.layout
        return *formats, layout, self.joined and "joined", self.bias and "bias", self.values, self.view

    def _quantized(self, x: torch.Tensor, format: Format, **options: Any) -> QuantizedTensor:
        return ops.quantize(x, format, fp8_dtype=fp8_dtype_for(format, self.fp8_dtype), **options)

    def _stack(self, count: int, n: int, k: int) -> QuantizedTensor:
        """Its results are about as large as its inputs, and its experts' scales differ."""
        matrices = v.uneven((count, n, k)) * (0.5 + v.uniform((count, 1, 1))) / (3 * k**0.5)
        quantized = partial(self._quantized, format=self.w_format)
        if self.joined:
            w = stack(concat([quantized(each[: n // 2]), quantized(2 * each[n // 2 :])]) for each in matrices)
        else:
            w = stack(map(quantized, matrices))
        return w if self.layout == PREPARED else w.with_layout(self.layout)

    def _bias(self, count: int, n: int) -> torch.Tensor | None:
        return v.gaussian((count, n)).to(self.dtype) if self.bias else None

    def _bound(self, budget: Budget) -> float:
        return bounds.GEMM_ERROR[self.dtype] * (1 if budget.exact else bounds.TWO_ROUNDINGS)

    def on_device(self, arguments: Arguments) -> Arguments:
        if self.layout != PREPARED:
            return arguments
        return arguments | {
            name: ops.prepare(arguments[name]) for name in arguments.keys() & {"w", "gate_up", "down"}
        }


@dataclass(frozen=True, kw_only=True)
class GroupedMM(_ExpertsCase):
    groups: tuple[int, ...]  # the rows of each expert, and last those of none
    n: int
    k: int
    is_quantized: bool = False  # `a` is, before the call
    backward: bool = False  # the result is a's gradient, under `a` itself as the output's

    @property
    def function(self) -> Callable[..., Any]:
        return ops.grouped_mm

    @property
    def size(self) -> int:
        return (sum(self.groups) + len(self.groups) * self.n) * self.k

    def words(self) -> tuple[object, ...]:
        extras = (self.is_quantized and "quantized", self.backward and "backward")
        return *self._words(), *extras, "_".join(map(str, self.groups)), (self.n, self.k)

    def _owners(self) -> torch.Tensor:
        return torch.arange(len(self.groups)).repeat_interleave(torch.tensor(self.groups))

    def arguments(self) -> Arguments:
        count = len(self.groups) - 1
        a = self.view(self.values((sum(self.groups), self.k)).to(self.dtype))
        return {
            "a": self._quantized(a, self.a_format) if self.a_format and self.is_quantized else a,
            "w": self._stack(count, self.n, self.k),
            "offsets": torch.tensor(self.groups[:-1]).cumsum(0, dtype=torch.int32),
            "bias": self._bias(count, self.n),
            "activations": None if self.is_quantized else self.a_format,
        }

    def _output_gradient(self, a: torch.Tensor) -> torch.Tensor:
        return a.detach().repeat(1, -(-self.n // self.k))[:, : self.n]

    def run(self, arguments: Arguments) -> Any:
        if not self.backward:
            return super().run(arguments)
        with torch.enable_grad():
            a = arguments["a"].detach().requires_grad_()
            return torch.autograd.grad(super().run(arguments | {"a": a}), a, self._output_gradient(a))[0]

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        a = arguments["a"]
        w = float64(arguments["w"])
        if self.backward:
            expected = experts.by_experts(float64(self._output_gradient(a)), self._owners(), w.mT, None)
        else:
            a = self._quantized(a, self.a_format) if self.a_format and not self.is_quantized else a
            expected = experts.by_experts(float64(a), self._owners(), w, arguments["bias"])
        same_kind("the result", result, self.dtype, expected.shape)
        rows_close(result, expected, self._bound(budget))


@dataclass(frozen=True, kw_only=True)
class MoE(_ExpertsCase):
    shape: tuple[int, int, int, int, int]  # T, k, E, H and I
    router: experts.Router = experts.even
    act_fn: str | SwiGLU = "silu"
    weights_on_input: bool = False
    static: bool = False  # the inputs' scales are given, and down's for each expert

    @property
    def function(self) -> Callable[..., Any]:
        return ops.moe

    @property
    def size(self) -> int:
        tokens, top_k, count, hidden, inner = self.shape
        return 3 * count * hidden * inner + tokens * top_k * (hidden + inner)

    def words(self) -> tuple[object, ...]:
        extras = (self.weights_on_input and "weights_on_input", self.static and "static")
        return *self._words(), parse_activation(self.act_fn).name, *extras, self.shape, self.router

    def _static_scales(self, count: int) -> Arguments:
        if not self.static or self.a_format is None:
            return {}
        usual = base.usual_static_scale(self.a_format)
        return {"gate_up_input_scale": usual, "down_input_scale": usual * 4 ** v.uniform((count,))}

    def arguments(self) -> Arguments:
        tokens, top_k, count, hidden, inner = self.shape
        rows = 2 * inner if parse_activation(self.act_fn).is_gated else inner
        ids = self.router(tokens, top_k, count)
        return {
            "x": self.view(self.values((tokens, hidden)).to(self.dtype)),
            "gate_up": self._stack(count, rows, hidden),
            "down": self._stack(count, hidden, inner),
            "topk_ids": self.view(ids.int() if self.router is experts.skewed else ids),
            "topk_weights": self.view(0.1 + v.uniform((tokens, top_k))),
            "act_fn": self.act_fn,
            "activations": self.a_format,
            "gate_up_bias": self._bias(count, rows),
            "down_bias": self._bias(count, hidden),
            "weights_on_input": self.weights_on_input,
            **self._static_scales(count),
        }

    def _rounded(self, scale: Any, rows: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        if self.a_format is None:
            return rows.double()
        if scale is None:
            return float64(self._quantized(rows, self.a_format))
        rounded = torch.zeros_like(rows, dtype=torch.float64)
        for expert, own in enumerate(torch.as_tensor(scale).expand(self.shape[2])):
            static = {str(base.static_keyword(self.a_format)): own}
            rounded[owners == expert] = float64(
                self._quantized(rows[owners == expert], self.a_format, **static)
            )
        return rounded

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        names = ("gate_up", "down")
        expected = experts.layer(
            arguments["x"],
            arguments["topk_ids"],
            arguments["topk_weights"],
            [(float64(arguments[name]), arguments[f"{name}_bias"]) for name in names],
            parse_activation(self.act_fn),
            self.weights_on_input,
            [partial(self._rounded, arguments.get(f"{name}_input_scale")) for name in names],
        )
        same_kind("the result", result, self.dtype, expected.shape)
        if self.a_format is None:
            rows_close(result, expected, self._bound(budget) * bounds.EXPERTS_ROUNDINGS)
            return
        if budget.experts_error is not None:
            rows_close(result, expected, budget.experts_error)
            return
        rows_close(result, expected, bounds.RECODED_ERROR[self.a_format.spec.element.bits])
        # One token has no usual row, and a dynamic tensor scale can recode all rows at once.
        if self.shape[0] > 2 and (self.static or not self.a_format.spec.has_tensor_scale):
            most_rows_close(result, expected, bounds.USUAL_RECODED_ERROR)
