"""The cases of dequantize. The codes are raw bytes, so every one of them is decoded."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import same_values
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor
from lowprec.testing.budgets import Budget
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, FP16, FP32, Arguments, Case, width_for


@dataclass(frozen=True)
class Dequantize(Case):
    format: Format
    fp8_dtype: torch.dtype | None
    shape: tuple[int, ...]
    dtype: torch.dtype = BF16
    layout: str = LINEAR  # PREPARED: whatever `prepare` makes of it on the device
    view: v.View = v.dense  # of the codes
    change: base.Change = base.unchanged

    @property
    def function(self) -> Callable[..., Any]:
        return QuantizedTensor.dequantize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_judged_by_reference(self) -> bool:
        return self.layout == LINEAR and self.view is v.dense

    def words(self) -> tuple[object, ...]:
        layout = self.layout != LINEAR and self.layout
        return self.format, self.fp8_dtype, layout, self.shape, self.dtype, self.view, self.change

    def arguments(self) -> Arguments:
        q = ops.quantize(v.uneven(self.shape), self.format, fp8_dtype=self.fp8_dtype)
        q = replace(q, data=self.view(v.every_byte(q.data.shape).view(q.data.dtype)))
        if q.scale.itemsize == 1:
            scales = (256 * v.uniform(q.scale.shape)).to(torch.uint8)
            q = replace(q, scale=scales.view(q.scale.dtype))
        if self.layout not in (LINEAR, PREPARED):
            q = q.with_layout(self.layout)
        return {"self": self.change(q), "dtype": self.dtype}

    def on_device(self, arguments: Arguments) -> Arguments:
        return arguments | {"self": ops.prepare(arguments["self"])} if self.layout == PREPARED else arguments

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        q = arguments["self"].with_layout(LINEAR)
        plain = replace(q, data=q.data.contiguous(), scale=q.scale.contiguous())
        same_values(result, plain.dequantize(self.dtype))


def _of_format(format: Format, target: Target) -> Iterator[Case]:
    spec = format.spec
    width = width_for(464 if spec.needs_whole_blocks else 200, format)
    case = Dequantize(format, base.fp8_dtype_for(format, target.fp8_dtype), (130, width))
    yield case
    yield replace(case, dtype=FP32)
    yield replace(case, shape=(2, 130, width), dtype=FP16)
    yield replace(case, shape=(width,), dtype=FP32)
    if case.fp8_dtype is not None:
        yield replace(case, fp8_dtype=base.other_fp8(case.fp8_dtype), dtype=FP32, faults=("fn-as-fnuz",))
    change = base.with_column_major_scales if spec.block_columns else base.unchanged
    yield replace(case, view=v.padded, change=change, faults=("padded-stride", "scale-order"))
    for layout in spec.layouts:
        if layout != LINEAR:
            tiled = replace(case, layout=layout, change=base.with_nan_padding, faults=("scale-padding",))
            yield tiled
            yield replace(tiled, shape=(3, 5, width))
    if len(spec.layouts) > 1:
        prepared = replace(case, shape=(144, 320), dtype=FP16, layout=PREPARED)
        yield prepared
        if spec.has_global_scale:
            yield replace(prepared, change=base.with_row_global_scales)


def cases(target: Target) -> Iterator[Case]:
    for format in Format:
        yield from _of_format(format, target)
