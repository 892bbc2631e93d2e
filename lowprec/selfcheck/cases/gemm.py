"""The cases of scaled_mm and linear. Each row is held to float64 on the dequantized operands."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, PREPARED, SWIZZLED
from lowprec.formats.recipes import RECIPES
from lowprec.joining import concat
from lowprec.platform import Target
from lowprec.selfcheck.budgets import PRODUCT_ERROR, TWO_ROUNDINGS, Budget
from lowprec.selfcheck.cases import values as v
from lowprec.selfcheck.cases.base import BF16, FP16, FP32, Arguments, Case, other_fp8
from lowprec.selfcheck.comparisons import float64, rows_close, same_kind
from lowprec.tensor import QuantizedTensor

# One count for each family of tiles, and none that fills its tile.
_ROWS, _ROWS_WITH_BIAS = (1, 13, 40, 100, 300), (13, 100)
# In whole blocks, as vendors' kernels need, and deep enough to be split.
_N, _K = 256, 1152
_RAGGED_K = 464
# The largest tiles are chosen only where there are enough of them.
_FILLS_A_CHIP = (520, 4240, 256)
# Hopper's blocks then share both operands, and go round their ring of stages.
_IN_CLUSTERS = (250, 6128, _K)
# Those that persist then take several tiles, and not all as many.
_IN_TURNS = (1030, 8208, 256)


@dataclass(frozen=True)
class ScaledMM(Case):
    a_format: Format | None
    w_format: Format
    fp8_dtypes: tuple[torch.dtype, torch.dtype]  # of a and of w
    shape: tuple[int, ...]  # M, N and K, after the batches if it has any
    dtype: torch.dtype = BF16
    bias: bool = False
    layout: str = PREPARED  # PREPARED: whatever `prepare` makes of it on the device
    values: v.Values = v.uneven
    view: v.View | None = None  # of a's floats, or else of w's codes
    scale: float | None = None  # a's
    joined: bool = False  # w's two halves have their own global scales

    @property
    def function(self) -> Callable[..., Any]:
        return ops.scaled_mm

    @property
    def size(self) -> int:
        *batch, m, n, k = self.shape
        return math.prod(batch) * (m + n) * k

    def words(self) -> tuple[object, ...]:
        a_fp8, w_fp8 = (
            format not in (None, Format.NVFP4) and dtype
            for format, dtype in zip((self.a_format, self.w_format), self.fp8_dtypes, strict=True)
        )
        return (
            *(self.a_format, a_fp8, self.scale and "static", self.dtype, "by", self.w_format, w_fp8),
            *(self.layout != LINEAR and self.layout, self.joined and "joined", self.shape),
            *(self.bias and "bias", *v.described(self.values, self.view)),
        )

    def _quantized(self, x: torch.Tensor) -> torch.Tensor | QuantizedTensor:
        if self.a_format is None:
            return x
        if self.a_format is Format.NVFP4:
            return ops.quantize(x, self.a_format, global_scale=self.scale)
        return ops.quantize(x, self.a_format, scale=self.scale, fp8_dtype=self.fp8_dtypes[0])

    def _weight(self, weight: torch.Tensor) -> QuantizedTensor:
        if self.w_format is not Format.NVFP4:
            return ops.quantize(weight, self.w_format, fp8_dtype=self.fp8_dtypes[1])
        if self.joined:
            first, second = weight.chunk(2)
            return concat([ops.quantize(first, self.w_format), ops.quantize(4 * second, self.w_format)])
        return ops.quantize(weight, self.w_format, layout=LINEAR if self.layout == PREPARED else self.layout)

    def _operands(self, view: v.View | None) -> tuple[torch.Tensor, QuantizedTensor, torch.Tensor | None]:
        *batch, m, n, k = self.shape
        x = v.made(self.values, (*batch, m, k), self.dtype, view)
        w = self._weight(self.values((*batch, n, k)).to(self.dtype))
        # As large as the sums, so that neither hides the other.
        return x, w, (torch.randn(n) * k**0.5).to(self.dtype) if self.bias else None

    def arguments(self) -> Arguments:
        x, w, bias = self._operands(self.view if self.a_format is None else None)
        if self.view is not None and self.a_format is not None:
            w = replace(w, data=self.view(w.data))
        return {"a": self._quantized(x), "w": w, "bias": bias}

    def on_device(self, arguments: Arguments) -> Arguments:
        return arguments | {"w": ops.prepare(arguments["w"])} if self.layout == PREPARED else arguments

    def _bound(self, budget: Budget) -> float:
        return PRODUCT_ERROR[self.dtype] * (1 if budget.exact else TWO_ROUNDINGS)

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        expected = float64(arguments["a"]) @ float64(arguments["w"]).mT
        same_kind("the result", result, self.dtype, expected.shape)
        rows_close(result, expected + arguments["bias"] if self.bias else expected, self._bound(budget))


class Linear(ScaledMM):
    """The same product from floats, which a backend may quantize as it goes. `view` is always of those."""

    @property
    def function(self) -> Callable[..., Any]:
        return ops.linear

    def arguments(self) -> Arguments:
        x, w, bias = self._operands(self.view)
        scale = "input_global_scale" if self.a_format is Format.NVFP4 else "input_scale"
        return {"x": x, "w": w, "bias": bias, "activations": self.a_format, scale: self.scale}

    def _bound(self, budget: Budget) -> float:
        return (len(self.shape) > 3 and budget.batched_linear_error) or super()._bound(budget)

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        super().compare(result, arguments | {"a": self._quantized(arguments["x"])}, budget)


def _as_linear(case: ScaledMM, **changes: Any) -> Linear:
    return Linear(**vars(case) | changes)


def _of_any_recipe(case: ScaledMM) -> Iterator[Case]:
    for m in _ROWS:
        sized = replace(case, shape=(m, _N, _K), bias=m in _ROWS_WITH_BIAS, repeats=m == case.shape[0])
        yield sized
        if case.a_format is not None:
            yield _as_linear(sized)
    yield replace(case, shape=(7, 35, _RAGGED_K), layout=LINEAR)
    yield replace(case, shape=(130, 132, _RAGGED_K), dtype=FP16, bias=True, layout=LINEAR)
    for values in (v.bad_rows, v.zero_rows):
        yield replace(case, values=values)
        if case.a_format is not None:
            yield _as_linear(case, values=values)
    yield replace(case, view=v.padded) if case.a_format is None else _as_linear(case, view=v.padded)


def _of_nvfp4(w4a16: ScaledMM, w4a4: ScaledMM) -> Iterator[Case]:
    for case in (w4a16, w4a4):
        yield replace(case, values=v.tiny)
    yield replace(w4a16, joined=True)
    # Prepared, and in no kernel's whole tiles.
    yield replace(w4a16, shape=(37, 144, 320), bias=True)
    yield replace(w4a16, shape=(7, 35, _RAGGED_K), dtype=FP32, bias=True, layout=LINEAR, view=v.unaligned)
    # The sum of the codes is beyond float16.
    yield replace(w4a16, shape=(1, 32, 4096), dtype=FP16, values=v.one_sign)
    # Enough rows to fold even a prepared weight.
    yield replace(w4a16, shape=(2050, _N, 128), bias=True)
    yield replace(w4a16, shape=_FILLS_A_CHIP, dtype=FP16)
    yield replace(w4a16, shape=_IN_CLUSTERS)
    yield replace(w4a16, shape=_IN_TURNS, bias=True)
    yield _as_linear(w4a4, shape=(33, 160, 96), layout=SWIZZLED, scale=37.7)
    yield replace(w4a4, a_format=Format.FP8_TOKEN)


def _of_fp8(w8a16: ScaledMM, w8a8: ScaledMM, tensor: ScaledMM, block: ScaledMM) -> Iterator[Case]:
    own = w8a8.fp8_dtypes[0]
    yield replace(w8a16, fp8_dtypes=(own, other_fp8(own)), shape=(7, 35, 200), dtype=FP32)
    yield replace(w8a16, shape=_IN_TURNS, dtype=FP16, bias=True)
    yield replace(w8a8, fp8_dtypes=(own, other_fp8(own)))
    yield replace(w8a8, fp8_dtypes=(other_fp8(own), own), shape=(1, _N, _K))
    yield replace(w8a8, layout=LINEAR, view=v.padded)
    # ROCm pads rows of this length.
    yield replace(w8a8, shape=(40, 32, 4096), values=v.one_sign)
    yield _as_linear(tensor, scale=0.03)
    for case in (w8a8, block):
        yield replace(case, shape=_FILLS_A_CHIP)
        yield replace(case, shape=_IN_CLUSTERS)
        # K in whole blocks and N not.
        for m in _ROWS[2:]:
            yield _as_linear(case, shape=(m, 136, 384), dtype=FP16, bias=True)


def _batched(w4a4: ScaledMM, tensor: ScaledMM, block: ScaledMM) -> Iterator[Case]:
    yield replace(tensor, shape=(3, 20, 48, 256))
    yield replace(block, shape=(3, 20, 130, 200), bias=True)
    yield _as_linear(w4a4, shape=(3, 20, 35, _RAGGED_K))
    grouped = _as_linear(tensor, a_format=Format.FP8_GROUP)
    yield replace(grouped, shape=(3, 2, 72, 512))
    yield replace(grouped, shape=(3, 37, 72, 128), bias=True, view=v.transposed)
    yield replace(grouped, shape=(3, 37, 72, 200))


def cases(target: Target) -> Iterator[Case]:
    usual = {
        name: ScaledMM(recipe.activations, recipe.weights, (target.fp8_dtype,) * 2, (40, _N, _K))
        for name, recipe in RECIPES.items()
    }
    for case in usual.values():
        yield from _of_any_recipe(case)
    w4a4, tensor, block = usual["nvfp4_w4a4"], usual["fp8_w8a8_tensor"], usual["fp8_w8a8_block"]
    yield from _of_nvfp4(usual["nvfp4_w4a16"], w4a4)
    yield from _of_fp8(usual["fp8_w8a16"], usual["fp8_w8a8"], tensor, block)
    yield from _batched(w4a4, tensor, block)
