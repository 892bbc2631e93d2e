"""The cases of quantize and its fused forms. Each format gets those that its spec allows."""

from collections.abc import Iterator
from dataclasses import replace

from lowprec.accuracy import values as v
from lowprec.formats import FN, Format
from lowprec.formats.layouts import SWIZZLED
from lowprec.formats.mx import SCALE_RULES
from lowprec.platform import Target
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, FP16, FP32, Case, other_fp8, width_for
from lowprec.testing.cases.quantize_kinds import (
    ROWS,
    WIDTH,
    CompiledGelu,
    GatedQuantize,
    NormQuantize,
    Quantize,
)

_RAGGED, _RAGGED_TILES, _WIDER_THAN_A_TILE = 464, 80, 33008
_EVERY_16_BITS = (256, 256)
# Of each element type, by its name.
_TIES = {"e2m1": v.e2m1_ties, "e4m3": v.e4m3_ties}


def _shapes(case: Quantize) -> Iterator[Case]:
    format = case.format
    yield case
    yield replace(case, shape=(1, WIDTH))
    yield replace(case, shape=(WIDTH,))
    yield replace(case, shape=(2, width_for(_WIDER_THAN_A_TILE, format)))
    ragged = width_for(_RAGGED, format) if format.spec.needs_whole_blocks else 200
    yield replace(case, shape=(ROWS, ragged), dtype=FP16, faults=("alignment",))
    yield replace(case, shape=(5, width_for(1, format)), faults=("alignment",))
    strided = replace(case, faults=("dense-input",))
    yield replace(strided, shape=(2, 65, WIDTH), view=v.transposed)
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
        yield replace(tiled, shape=(128, WIDTH), scale=scale)


def _searches(case: Quantize) -> Iterator[Case]:
    search = replace(case, method="search", shape=(37, WIDTH))
    yield replace(search, values=v.bad_rows)
    yield replace(search, dtype=FP16, values=v.zero_rows, layout=case.format.spec.layouts[-1])
    # Their scales are at either end of the range.
    for scale in (0.02, 3000.0) if case.format.spec.has_global_scale else (None,):
        yield replace(search, dtype=FP32, scale=scale)


def _scale_rules(case: Quantize) -> Iterator[Case]:
    """Each block's amax is another bfloat16, so that every threshold of a rule is met."""
    for scale_rule in SCALE_RULES:
        yield replace(case, scale_rule=scale_rule, values=v.every_amax, needs_exact=True, faults=("ties",))
    yield replace(case, scale_rule="floor", method="search", shape=(37, WIDTH))


def _fused(case: Quantize) -> Iterator[Case]:
    format = case.format
    width = 2 * width_for(_RAGGED, format)
    fused = GatedQuantize(format, case.fp8_dtype, (ROWS, width), faults=("fused-differs",))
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


def _fused_gelu(case: Quantize) -> Iterator[Case]:
    """It shares all but the activation with the fused SiLU."""
    shape = (20, 2 * width_for(_RAGGED, case.format))
    activation = "gelu" if case.format.spec.has_tensor_scale else "gelu_tanh"
    yield GatedQuantize(case.format, case.fp8_dtype, shape, activation=activation, faults=("fused-differs",))


def _fused_norm(case: Quantize) -> Iterator[Case]:
    format = case.format
    norm = NormQuantize(format, case.fp8_dtype, (5, width_for(_RAGGED, format)), faults=("fused-differs",))
    static = replace(norm, scale=base.usual_static_scale(format) if base.static_keyword(format) else None)
    # A row cannot find a tensor's scale, so only a given one is fused.
    fused = static if format.spec.has_tensor_scale else norm
    if static != norm:
        yield norm if fused is static else static
    yield replace(fused, has_residual=True, values=v.bad_rows, view=v.padded, faults=("leaking-row",))
    yield replace(fused, shape=(2, 2, WIDTH), dtype=FP16, weight_dtype=FP32, view=v.transposed)
    if format is Format.FP8_TOKEN:
        yield replace(fused, dtype=FP16, weight_dtype=BF16, weight_size=2.0**-18)
    yield replace(fused, shape=(4, 8192), dtype=FP32, values=v.zero_rows, faults=("zero-block",))
    if len(format.spec.layouts) > 1:
        yield replace(fused, shape=(3, 96), layout=SWIZZLED, method="search", faults=("scale-padding",))
    if format.spec.takes_group_size:
        for group_size in (24, 64, 1024):
            yield replace(fused, group_size=group_size, fp8_dtype=other_fp8(case.fp8_dtype or FN))


def _on_hopper() -> Iterator[Case]:
    # Rows enough for the norm to give each thread more values, and to prefetch.
    wide = NormQuantize(Format.FP8_TOKEN, FN, (1100, 4096), has_residual=True)
    yield from (wide, replace(wide, format=Format.MXFP4, fp8_dtype=None, has_residual=False))
    yield replace(wide, format=Format.NVFP4, fp8_dtype=None, scale=base.usual_static_scale(Format.NVFP4))
    # Rows in two pieces, and with padding in the second.
    yield replace(wide, format=Format.MXFP4, fp8_dtype=None, shape=(1100, 2880), layout=SWIZZLED)
    yield replace(
        wide,
        format=Format.NVFP4,
        fp8_dtype=None,
        shape=(600, 5120),
        scale=base.usual_static_scale(Format.NVFP4),
        values=v.bad_rows,
    )
    yield replace(wide, format=Format.FP8_GROUP, values=v.bad_rows)
    yield CompiledGelu(Format.FP8_TOKEN, FN, (7, 8200), values=v.bad_rows, prefix=3072)
    yield CompiledGelu(Format.FP8_TOKEN, FN, (2, 2, 4101), dtype=FP16, view=v.padded)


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
        yield from _fused_gelu(case)
        yield from _fused_norm(case)
    if target.sm == 90:
        yield from _on_hopper()
