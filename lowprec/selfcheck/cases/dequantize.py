"""The cases of dequantize. The codes are raw bytes, so every one of them is decoded."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.formats import FP8_DTYPES, NVFP4_BLOCK, Format
from lowprec.formats.layouts import LINEAR, PREPARED, PUBLIC_LAYOUTS
from lowprec.platform import Target
from lowprec.selfcheck.budgets import Budget
from lowprec.selfcheck.cases import values as v
from lowprec.selfcheck.cases.base import BF16, FP16, FP32, Arguments, Case
from lowprec.selfcheck.comparisons import same_values
from lowprec.tensor import QuantizedTensor, rearranged


@dataclass(frozen=True)
class Dequantize(Case):
    format: Format
    fp8_dtype: torch.dtype | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = LINEAR

    @property
    def function(self) -> Callable[..., Any]:
        return QuantizedTensor.dequantize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def words(self) -> tuple[object, ...]:
        return self.format, self.fp8_dtype, self.layout != LINEAR and self.layout, self.shape, self.dtype

    def arguments(self) -> Arguments:
        q = ops.quantize(v.uneven(self.shape), self.format, fp8_dtype=self.fp8_dtype)
        q = replace(q, data=v.every_byte(q.data.shape).view(q.data.dtype))
        if self.format is Format.NVFP4:
            q = replace(q, scale=torch.randint(256, q.scale.shape, dtype=torch.uint8).view(q.scale.dtype))
        return {"self": rearranged(q, self.layout), "dtype": self.dtype}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        same_values(result, self.run(arguments))


def cases(target: Target) -> Iterator[Case]:
    for layout in PUBLIC_LAYOUTS:
        yield Dequantize(
            Format.NVFP4, None, (130, 29 * NVFP4_BLOCK), FP32 if layout == LINEAR else BF16, layout
        )
    yield Dequantize(Format.NVFP4, None, (144, 320), FP16, PREPARED)
    for fp8_dtype in FP8_DTYPES:
        yield Dequantize(Format.FP8_TOKEN, fp8_dtype, (130, 200), FP32)
    yield Dequantize(Format.FP8_TENSOR, target.fp8_dtype, (130, 200), FP16)
    yield Dequantize(Format.FP8_GROUP, target.fp8_dtype, (130, 200), BF16)
    yield Dequantize(Format.FP8_BLOCK, target.fp8_dtype, (2, 130, 200), BF16)
