"""The cases of quantize and silu_mul_quantize. Each format gets those that its spec allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.bounds import QUANTIZE_ERROR, SILU_BYTES, SILU_SCALE_ERROR
from lowprec.accuracy.comparisons import Mismatch, float64, row_errors, rows_close, same_bytes, same_kind
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR
from lowprec.formats.mx import SCALE_RULES
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor
from lowprec.testing.budgets import Budget
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, FP16, FP32, Arguments, Case, other_fp8, width_for

# Each new width or dtype is another kernel to compile, so the cases share a few.
_ROWS, _WIDTH = 130, 256
_RAGGED, _RAGGED_TILES, _WIDER_THAN_A_TILE = 464, 80, 33008
_EVERY_16_BITS = (256, 256)
# Of each element type, by its name.
_TIES = {"e2m1": v.e2m1_ties, "e4m3": v.e4m3_ties}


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
    shape: tuple[int, ...] = (_ROWS, _WIDTH)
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


class SiluMulQuantize(Quantize):
    """The bytes of the two steps, but for a rare one that exp moves."""

    @property
    def function(self) -> Callable[..., Any]:
        return ops.silu_mul_quantize

    @property
    def is_judged_by_reference(self) -> bool:
        return False

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        x = v.silu_mul(arguments["x"])
        options = {name: value for name, value in arguments.items() if name != "x"}
        expected = ops.quantize(x, **options)
        _same_description(result, expected)
        _padding_is_zero(result)
        _about_as_good(result, expected, x)
        if not budget.exact:
            return
        same_bytes("data", result.data, expected.data, SILU_BYTES)
        if expected.scale.dtype == FP32:
            rows_close(result.scale[..., None], expected.scale[..., None], SILU_SCALE_ERROR, "scales")
        else:
            same_bytes("scale", result.scale, expected.scale, SILU_BYTES)
        rows_close(float64(result), float64(expected), QUANTIZE_ERROR)


def _shapes(case: Quantize) -> Iterator[Case]:
    format = case.format
    yield case
    yield replace(case, shape=(1, _WIDTH))
    yield replace(case, shape=(_WIDTH,))
    yield replace(case, shape=(2, width_for(_WIDER_THAN_A_TILE, format)))
    ragged = width_for(_RAGGED, format) if format.spec.needs_whole_blocks else 200
    yield replace(case, shape=(_ROWS, ragged), dtype=FP16, faults=("alignment",))
    yield replace(case, shape=(5, width_for(1, format)), faults=("alignment",))
    strided = replace(case, faults=("dense-input",))
    yield replace(strided, shape=(2, 65, _WIDTH), view=v.transposed)
    for view in (v.padded, v.unaligned, v.spaced, v.transposed, v.expanded):
        yield replace(strided, view=view)


def _extremes(case: Quantize) -> Iterator[Case]:
    spec = case.format.spec
    for values in (v.zeros, v.zero_rows):
        yield replace(case, values=values, faults=("tiny-tensor", "zero-block"))
    # One scale for all leaves no row apart from the bad ones.
    yield replace(case, values=v.bad_rows, needs_exact=spec.block_rows is None, faults=("leaking-row",))
    exact = replace(case, needs_exact=True)
    yield replace(exact, values=v.tiny, faults=("tiny-tensor",))
    for values in (v.subnormal, v.huge, v.whole_range):
        yield replace(exact, dtype=FP32, values=values, faults=("tiny-tensor",))
    for values, dtype in ((v.every_bf16, BF16), (v.shuffled_bf16, BF16), (v.every_fp16, FP16)):
        yield replace(exact, shape=_EVERY_16_BITS, dtype=dtype, values=values)
    if case.fp8_dtype is not None:
        yield replace(exact, fp8_dtype=other_fp8(case.fp8_dtype), values=v.bad_rows)


def _static(case: Quantize) -> Iterator[Case]:
    spec = case.format.spec
    usual = base.usual_static_scale(case.format)
    yield replace(case, scale=usual)
    saturating = replace(case, needs_exact=True, faults=("no-saturation",))
    if spec.has_global_scale:
        yield replace(saturating, scale=1e5)
        yield replace(saturating, scale=1e-3, faults=("subnormal-scale",))
    else:
        yield replace(saturating, scale=5e-3, scales_vary=True)
    for fp8_dtype in spec.element.dtypes if spec.follows_chip else (None,):
        unscaled = replace(case, fp8_dtype=fp8_dtype, scale=1.0, needs_exact=True)
        yield replace(unscaled, shape=_EVERY_16_BITS, values=v.every_bf16)
        yield replace(
            unscaled, dtype=FP32, values=_TIES[spec.element.name], faults=("ties", "double-rounding")
        )
    yield replace(unscaled, shape=_EVERY_16_BITS, dtype=FP16, values=v.every_fp16)


def _layouts(case: Quantize) -> Iterator[Case]:
    width = width_for(_RAGGED_TILES, case.format)
    scale = base.usual_static_scale(case.format) if base.static_keyword(case.format) else None
    for layout in case.format.spec.layouts:
        tiled = replace(case, layout=layout, faults=("scale-padding",))
        for rows in (1, 129):
            yield replace(tiled, shape=(rows, width), scale=scale)
        yield replace(tiled, shape=(3, 5, width), values=v.bad_rows)
        # In whole tiles, with no padding.
        yield replace(tiled, shape=(128, _WIDTH), scale=scale)


def _searches(case: Quantize) -> Iterator[Case]:
    search = replace(case, method="search", shape=(37, _WIDTH))
    yield replace(search, values=v.bad_rows)
    yield replace(search, dtype=FP16, values=v.zero_rows, layout=case.format.spec.layouts[-1])
    # Their scales are at either end of the range.
    for scale in (0.02, 3000.0) if case.format.spec.has_global_scale else (None,):
        yield replace(search, dtype=FP32, scale=scale)


def _scale_rules(case: Quantize) -> Iterator[Case]:
    """Each block's amax is another bfloat16, so that every threshold of a rule is met."""
    for scale_rule in SCALE_RULES:
        yield replace(case, scale_rule=scale_rule, values=v.every_amax, needs_exact=True, faults=("ties",))
    yield replace(case, scale_rule="floor", method="search", shape=(37, _WIDTH))


def _fused(case: Quantize) -> Iterator[Case]:
    format = case.format
    width = 2 * width_for(_RAGGED, format)
    fused = SiluMulQuantize(format, case.fp8_dtype, (_ROWS, width), faults=("fused-differs",))
    yield fused
    yield replace(fused, values=v.far_gates, view=v.padded, faults=("fused-differs", "leaking-row"))
    yield replace(fused, shape=(2, 2 * width_for(_WIDER_THAN_A_TILE, format)))
    yield replace(fused, shape=(2, 3, width), dtype=FP16, view=v.transposed, faults=("dense-input",))
    few = replace(fused, shape=(5, width))
    yield replace(few, dtype=FP32, view=v.spaced, faults=("dense-input",))
    scale = base.usual_static_scale(format) if base.static_keyword(format) else None
    for layout in format.spec.layouts:
        yield replace(few, view=v.unaligned, scale=scale, layout=layout)
    if case.fp8_dtype is not None:
        group_size = 64 if format.spec.takes_group_size else None
        yield replace(few, fp8_dtype=other_fp8(case.fp8_dtype), group_size=group_size)


def cases(target: Target) -> Iterator[Case]:
    for format in Format:
        spec = format.spec
        case = Quantize(format, base.fp8_dtype_for(format, target.fp8_dtype))
        yield from _shapes(case)
        yield from _extremes(case)
        if base.static_keyword(format):
            yield from _static(case)
        if len(spec.layouts) > 1:
            yield from _layouts(case)
        if spec.can_search:
            yield from _searches(case)
        if spec.scale_rule:
            yield from _scale_rules(case)
        if spec.takes_group_size:
            for group_size in (1, 24, 64, 1000, 2**40):
                yield replace(case, shape=(7, _RAGGED), group_size=group_size)
        yield from _fused(case)
