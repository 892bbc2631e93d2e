"""The cases of quantize and silu_mul_quantize."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.formats import FP8_DTYPES, Format
from lowprec.formats.layouts import LINEAR, PUBLIC_LAYOUTS, SWIZZLED
from lowprec.platform import Target
from lowprec.selfcheck.budgets import QUANTIZE_ERROR, SILU_BYTES, Budget
from lowprec.selfcheck.cases import values as v
from lowprec.selfcheck.cases.base import BF16, FP16, FP32, Arguments, Case, other_fp8
from lowprec.selfcheck.comparisons import Mismatch, float64, row_errors, rows_close, same_bytes, same_kind
from lowprec.tensor import QuantizedTensor

# Each new width or dtype is another kernel to compile, so the cases share a few.
_USUAL, _RAGGED, _RAGGED_FP8, _RAGGED_TILES = (130, 256), (130, 464), (130, 200), (129, 80)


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


@dataclass(frozen=True)
class Quantize(Case):
    format: Format
    fp8_dtype: torch.dtype | None
    shape: tuple[int, ...] = _USUAL
    dtype: torch.dtype = BF16
    values: v.Values = v.uneven
    view: v.View | None = None
    scale: float | None = None
    layout: str = LINEAR
    group_size: int | None = None
    method: str = "nearest"

    @property
    def function(self) -> Callable[..., Any]:
        return ops.quantize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def words(self) -> tuple[object, ...]:
        return (
            *(self.format, self.group_size, self.fp8_dtype, self.layout != LINEAR and self.layout),
            *(self.method != "nearest" and self.method, self.scale and "static", self.shape, self.dtype),
            *v.described(self.values, self.view),
        )

    def arguments(self) -> Arguments:
        return {
            "x": v.made(self.values, self.shape, self.dtype, self.view),
            "global_scale" if self.format is Format.NVFP4 else "scale": self.scale,
            **{
                name: getattr(self, name)
                for name in ("format", "fp8_dtype", "layout", "group_size", "method")
            },
        }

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


class SiluMulQuantize(Quantize):
    @property
    def function(self) -> Callable[..., Any]:
        return ops.silu_mul_quantize

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        gate, up = arguments["x"].float().chunk(2, -1)
        x = (torch.nn.functional.silu(gate) * up).to(self.dtype)
        expected = ops.quantize(**arguments | {"x": x})
        _same_description(result, expected)
        _padding_is_zero(result)
        _about_as_good(result, expected, x)
        if budget.exact:
            same_bytes("data", result.data, expected.data, SILU_BYTES)
            rows_close(float64(result), float64(expected), QUANTIZE_ERROR)


def _of_any_format(case: Quantize) -> Iterator[Case]:
    yield case
    yield replace(case, shape=_RAGGED if case.format is Format.NVFP4 else _RAGGED_FP8, dtype=FP16)
    for values in (v.zeros, v.zero_rows):
        yield replace(case, values=values)
    # One scale for all leaves no row apart from the bad ones.
    yield replace(case, values=v.bad_rows, needs_exact=case.format is Format.FP8_TENSOR)
    yield replace(case, values=v.tiny, needs_exact=True)
    yield replace(case, shape=(256, 256), values=v.every_bf16, needs_exact=True)
    yield replace(case, shape=(2, 65, 256), view=v.transposed)
    for view in (v.padded, v.transposed, v.expanded):
        yield replace(case, view=view)
    if case.fp8_dtype is not None:
        yield replace(case, fp8_dtype=other_fp8(case.fp8_dtype), values=v.bad_rows, needs_exact=True)


def _of_nvfp4(case: Quantize) -> Iterator[Case]:
    yield replace(case, shape=(1, 256))
    yield replace(case, view=v.unaligned)
    yield replace(case, scale=37.7)
    yield replace(case, shape=(256, 256), values=v.every_bf16, scale=1.0, needs_exact=True)
    yield replace(case, dtype=FP32, values=v.e2m1_ties, scale=1.0, needs_exact=True)
    yield replace(case, method="search", values=v.bad_rows)
    for layout in PUBLIC_LAYOUTS:
        for rows in (1, _RAGGED_TILES[0]):
            yield replace(case, shape=(rows, _RAGGED_TILES[1]), scale=37.7, layout=layout)


def _of_fp8(usual: dict[Format, Quantize]) -> Iterator[Case]:
    tensor, token, group = (
        usual[format] for format in (Format.FP8_TENSOR, Format.FP8_TOKEN, Format.FP8_GROUP)
    )
    for fp8_dtype in FP8_DTYPES:
        static = replace(tensor, fp8_dtype=fp8_dtype, scale=1.0, needs_exact=True)
        yield replace(static, shape=(256, 256), values=v.every_bf16)
        yield replace(static, dtype=FP32, values=v.e4m3_ties)
    yield replace(tensor, scale=0.03)
    yield replace(token, scale=0.03)
    yield replace(token, view=v.unaligned)
    yield replace(token, dtype=FP32, values=v.whole_range, needs_exact=True)
    # Wider than any tile.
    yield replace(token, shape=(2, 33008))
    yield replace(group, group_size=24)


def _fused(usual: dict[Format, Quantize]) -> Iterator[Case]:
    for format, case in usual.items():
        fused = SiluMulQuantize(format, case.fp8_dtype, (130, 2 * _RAGGED[1]))
        yield fused
        yield replace(fused, values=v.far_gates, view=v.padded)
    yield SiluMulQuantize(Format.NVFP4, None, (1, 2 * _RAGGED_TILES[1]), FP16, scale=37.7, layout=SWIZZLED)


def cases(target: Target) -> Iterator[Case]:
    usual = {
        format: Quantize(format, None if format is Format.NVFP4 else target.fp8_dtype) for format in Format
    }
    for case in usual.values():
        yield from _of_any_format(case)
    yield from _of_nvfp4(usual[Format.NVFP4])
    yield from _of_fp8(usual)
    yield from _fused(usual)
