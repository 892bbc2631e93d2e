"""The cases of the dense GEMMs: for each recipe, each pair of formats and particular kernels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lowprec.accuracy import values as v
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.formats.recipes import RECIPES
from lowprec.platform import Target
from lowprec.testing.cases import base
from lowprec.testing.cases.base import BF16, FP16, FP32, Case, other_fp8, width_for
from lowprec.testing.cases.gemm_kinds import GatedLinear, Linear, ScaledMM

# One count for each family of tiles, and none that fills its tile.
_ROWS, _ROWS_WITH_BIAS = (1, 13, 40, 100, 300), (13, 100)
_FEW_ROWS, _USUAL_ROWS = 3, 40
# In whole blocks, as vendors' kernels need, and deep enough for split-K.
_N, _K = 256, 1152
_RAGGED_K = 464
# The largest tiles are chosen only where there are enough of them.
_FILLS_A_CHIP = (520, 4240, 256)
# Hopper's CTAs then multicast both operands, and go round their pipeline.
_IN_CLUSTERS = (250, 6128, _K)
# Persistent CTAs then take several tiles, and not all as many.
_IN_TURNS = (1030, 8208, 256)


def _as_linear(case: ScaledMM, **changes: Any) -> Linear:
    return Linear(**vars(case) | changes)


def _both_ways(case: ScaledMM) -> Iterator[Case]:
    yield case
    if case.a_format is not None:
        yield _as_linear(case)


def _width(case: ScaledMM, k: int) -> int:
    return width_for(k, case.a_format, case.w_format)


def _shapes(case: ScaledMM) -> Iterator[Case]:
    for m in _ROWS:
        sized = replace(case, shape=(m, _N, _K), bias=m in _ROWS_WITH_BIAS, repeats=m == _USUAL_ROWS)
        yield from _both_ways(sized)
    ragged = replace(case, layout=LINEAR, faults=("alignment",))
    k = _width(case, _RAGGED_K)
    yield replace(ragged, shape=(7, 35, k))
    yield replace(ragged, shape=(130, 132, k), dtype=FP16, bias=True)
    yield replace(ragged, shape=(20, 35, k), dtype=FP32, bias=True)
    for m in (_FEW_ROWS, _USUAL_ROWS):
        # As short as the formats allow, and in no whole number of 16 bytes.
        yield replace(ragged, shape=(m, 50, _width(case, 1)))
        yield replace(ragged, shape=(m, 17, _width(case, 1368)), out_dtype=FP32)
    yield replace(case, shape=(_FEW_ROWS, _N, _K), odd_bias=True)
    yield replace(case, shape=(3, 20, 40, _width(case, 208)), odd_bias=True)


def _extremes(case: ScaledMM) -> Iterator[Case]:
    # A short K will do, and is quicker in Triton's interpreter.
    for m in (7, _USUAL_ROWS):
        short = replace(case, shape=(m, _N, 256))
        yield from _both_ways(replace(short, values=v.bad_rows, faults=("leaking-row",)))
    yield from _both_ways(replace(short, values=v.zero_rows, faults=("zero-block",)))
    yield replace(short, values=v.zeros, faults=("tiny-tensor",))
    yield replace(short, values=v.tiny, faults=("tiny-tensor",))
    yield replace(short, joined=True, faults=("shared-scale",))
    strided = replace(short, view=v.padded, faults=("dense-input",))
    yield strided if case.a_format is None else _as_linear(strided)
    for m in (_FEW_ROWS, _USUAL_ROWS):
        yield replace(case, shape=(m, 32, 16384), out_dtype=FP32, values=v.one_sign, faults=("narrow-sum",))


def _operands(case: ScaledMM) -> Iterator[Case]:
    """What else the operands of this recipe may look like."""
    spec = case.w_format.spec
    for m in (_FEW_ROWS, _USUAL_ROWS):
        small = replace(case, shape=(m, 144, 320))
        if case.a_format is None:
            for view in (v.unaligned, v.spaced, v.transposed, v.expanded):
                yield replace(small, view=view, faults=("dense-input",))
        elif spec.follows_chip:
            yield replace(small, layout=LINEAR, view=v.padded, faults=("padded-stride",))
        if spec.has_global_scale:
            yield replace(small, change=base.with_row_global_scales)
        for layout in spec.layouts[1:]:
            a_layout = layout if case.a_format is case.w_format else LINEAR
            tiled = replace(case, shape=(m, 150, _width(case, 208)), layout=layout, a_layout=a_layout)
            # A vendor's kernel multiplies the padding, and is promised zeros there.
            poisoned = replace(
                tiled, change=base.with_nan_padding, needs_exact=True, faults=("scale-padding",)
            )
            yield poisoned if m == _FEW_ROWS else tiled
    if spec.block_columns and spec.scale_dtype == FP32:
        yield replace(case, change=base.with_column_major_scales, faults=("scale-order",))


def _of_every_pair(case: ScaledMM) -> Iterator[Case]:
    for w_format in Format:
        for a_format in (None, *Format):
            yield replace(case, a_format=a_format, w_format=w_format, shape=(18, 144, 320), out_dtype=FP32)


def _of_nvfp4(w4a16: ScaledMM, w4a4: ScaledMM) -> Iterator[Case]:
    # Prepared, and in no kernel's whole tiles.
    yield replace(w4a16, shape=(37, 144, 320), bias=True)
    yield replace(w4a16, shape=(7, 35, _RAGGED_K), dtype=FP32, bias=True, layout=LINEAR, view=v.unaligned)
    # The sum of the codes is beyond float16.
    yield replace(w4a16, shape=(1, 32, 4096), dtype=FP16, values=v.one_sign, faults=("narrow-sum",))
    # Enough rows to fold even a prepared weight.
    yield replace(w4a16, shape=(2050, _N, 128), bias=True)
    yield replace(w4a16, shape=(300, _N, 128), values=v.tiny, faults=("tiny-tensor",))
    yield replace(w4a16, shape=_FILLS_A_CHIP, dtype=FP16)
    yield replace(w4a16, shape=_IN_CLUSTERS)
    yield replace(w4a16, shape=_IN_TURNS, bias=True)
    yield _as_linear(w4a4, shape=(33, 160, 96), layout=SWIZZLED, scale=37.7)
    yield replace(w4a4, shape=(300, _N, 128), change=base.with_row_global_scales)
    yield replace(w4a4, shape=(2, 20, 20, 64), layout=SWIZZLED, change=base.with_row_global_scales)
    yield replace(w4a4, a_format=Format.FP8_TOKEN)


def _of_fp8(w8a16: ScaledMM, w8a8: ScaledMM, tensor: ScaledMM, block: ScaledMM) -> Iterator[Case]:
    other = other_fp8(w8a8.w_fp8_dtype)
    yield replace(w8a16, w_fp8_dtype=other, shape=(7, 35, 200), dtype=FP32)
    yield replace(w8a16, shape=(2050, _N, 128), values=v.tiny, faults=("tiny-tensor",))
    yield replace(w8a16, shape=_IN_TURNS, dtype=FP16, bias=True)
    for m in (_FEW_ROWS, _USUAL_ROWS):
        mixed = replace(w8a8, shape=(m, 48, 256), faults=("fn-as-fnuz",))
        yield replace(mixed, a_fp8_dtype=other)
        yield replace(mixed, w_fp8_dtype=other)
        yield replace(mixed, a_fp8_dtype=other, w_fp8_dtype=other)
        grouped = replace(block, w_format=Format.FP8_GROUP, shape=(m, 48, 400), faults=("crossed-group",))
        for a_group_size, w_group_size in ((32, 64), (256, 96), (24, 128)):
            yield replace(grouped, a_group_size=a_group_size, w_group_size=w_group_size)
    # ROCm pads rows of this length.
    yield replace(w8a8, shape=(40, 32, 4096), values=v.one_sign)
    yield _as_linear(tensor, scale=0.03)
    for case in (w8a8, block):
        yield replace(case, shape=_FILLS_A_CHIP)
        yield replace(case, shape=_IN_CLUSTERS)
        yield _as_linear(case, shape=(1028, *_IN_TURNS[1:]), bias=True)
        # K in whole blocks and N not.
        for m in _ROWS[2:]:
            yield _as_linear(case, shape=(m, 136, 384), dtype=FP16, bias=True)


def _of_mx_weights(case: ScaledMM) -> Iterator[Case]:
    """A weight-only recipe, on each family of tiles. Quantized inputs are widened for the same kernels."""
    for m in _ROWS:
        yield replace(case, shape=(m, _N, _K), bias=m in _ROWS_WITH_BIAS, repeats=m == _USUAL_ROWS)
    yield replace(case, shape=_FILLS_A_CHIP, out_dtype=FP32)
    ragged = replace(case, layout=LINEAR, faults=("alignment",))
    k = _width(case, _RAGGED_K)
    yield replace(ragged, shape=(7, 35, k), dtype=FP16, view=v.unaligned)
    yield replace(ragged, shape=(20, 35, k), dtype=FP32, bias=True)
    yield replace(ragged, shape=(_USUAL_ROWS, 50, _width(case, 1)))
    yield replace(case, shape=(130, 144, 320), dtype=FP16, bias=True)
    yield replace(case, shape=(3, 20, 40, _width(case, 208)), odd_bias=True)
    tiled = replace(case, shape=(_FEW_ROWS, 150, _width(case, 208)), layout=SWIZZLED)
    yield replace(tiled, change=base.with_nan_padding, needs_exact=True, faults=("scale-padding",))


def _of_mx(case: ScaledMM) -> Iterator[Case]:
    if case.a_format is None:
        yield from _of_mx_weights(case)
    else:
        yield _as_linear(case, shape=(1, 32, _K))
        yield from _both_ways(replace(case, shape=(_USUAL_ROWS, 32, _K)))
        yield _as_linear(case, shape=(20, 35, _width(case, _RAGGED_K)), layout=LINEAR, dtype=FP16, bias=True)
        yield _as_linear(case, shape=(3, 20, 40, _width(case, 208)), odd_bias=True)
    # In the shape of `_of_every_pair`, whose kernels these share.
    short = replace(case, shape=(18, 144, 320), out_dtype=FP32)
    yield replace(short, values=v.bad_rows, faults=("leaking-row",))
    yield replace(short, values=v.zero_rows, faults=("zero-block",))
    yield replace(short, values=v.tiny, faults=("tiny-tensor",))


def _of_mx_on_hopper(w4a16: ScaledMM, w8a16: ScaledMM, token: ScaledMM) -> Iterator[Case]:
    for m in (13, 100):
        yield replace(w8a16, shape=(m, 132, 1536), bias=True)
    for case in (w4a16, w8a16):
        yield replace(case, shape=(*_IN_TURNS[:2], 512))
    # The first becomes FP8 inside the GEMM, and the second in a pass before it.
    for shape in ((200, 16368, 320), (1030, 208, 320)):
        yield _as_linear(token, shape=shape, bias=True)
        yield replace(token, shape=shape, values=v.wide_rows)


def _gated(*recipes: ScaledMM) -> Iterator[Case]:
    nvfp4, mxfp4, w8a16 = (GatedLinear(**vars(case)) for case in recipes)
    for case in (nvfp4, mxfp4):
        yield replace(case, shape=(1, 96, 320), bias=True, faults=("gate-and-up",))
        yield replace(case, shape=(_IN_TURNS[0], 8224, _IN_TURNS[2]), bias=True, joined=case is nvfp4)
    # Hopper's persistent tiles for a decode step, in each width.
    for m, n, dtype in ((20, 32736, BF16), (_USUAL_ROWS, 24576, FP16), (100, 16352, BF16)):
        yield replace(nvfp4, shape=(m, n, 256), dtype=dtype)
    yield replace(
        nvfp4, shape=(_FEW_ROWS, 64, 128), act_fn="gelu_tanh", joined=True, faults=("shared-scale",)
    )
    yield replace(nvfp4, shape=(7, 64, 256), values=v.bad_rows, faults=("leaking-row",))
    # The gate ends inside a band of prepared rows.
    yield replace(nvfp4, shape=(_FEW_ROWS, 48, 128), dtype=FP32, faults=("alignment",))
    yield replace(w8a16, shape=(20, 70, 128), act_fn="gelu", view=v.spaced, odd_bias=True)


def _batched(w4a4: ScaledMM, tensor: ScaledMM, block: ScaledMM) -> Iterator[Case]:
    yield replace(tensor, shape=(3, 20, 48, 256))
    yield replace(block, shape=(3, 70, 130, 200), bias=True)
    yield _as_linear(w4a4, shape=(3, 20, 35, _RAGGED_K))
    yield replace(w4a4, shape=(3, _FEW_ROWS, 40, 208), bias=True)
    for m in (_FEW_ROWS, 20):
        yield replace(w4a4, a_format=None, shape=(3, m, 32, 128))
    grouped = _as_linear(tensor, a_format=Format.FP8_GROUP)
    yield replace(grouped, shape=(3, 2, 72, 512))
    yield replace(grouped, shape=(3, 37, 72, 128), bias=True, view=v.transposed)
    yield replace(grouped, shape=(3, 37, 72, 200))
    other = other_fp8(tensor.w_fp8_dtype)
    in_other_type = replace(grouped, a_fp8_dtype=other, w_fp8_dtype=other)
    yield replace(in_other_type, w_format=Format.FP8_TOKEN, shape=(2, 5, 33, 200), dtype=FP16, odd_bias=True)
    yield replace(grouped, w_format=Format.FP8_BLOCK, shape=(2, 70, 130, 300))
    in_short_groups = replace(grouped, w_format=Format.FP8_GROUP, a_group_size=32, w_group_size=32)
    yield replace(in_short_groups, shape=(2, 20, 16, 96), dtype=FP32)
    for case in (_as_linear(w4a4), grouped):
        fused = replace(case, shape=(2, 7, 16, 256), needs_exact=True)
        yield replace(fused, values=v.bad_rows, faults=("leaking-row",))
        yield replace(fused, values=v.tiny, faults=("tiny-tensor",))
        yield replace(fused, values=v.zeros, faults=("tiny-tensor", "zero-block"))


def cases(target: Target) -> Iterator[Case]:
    fp8_dtype = target.fp8_dtype
    usual = {
        name: ScaledMM(recipe.activations, recipe.weights, fp8_dtype, fp8_dtype, (_USUAL_ROWS, _N, _K))
        for name, recipe in RECIPES.items()
    }
    for case in usual.values():
        if case.w_format.spec.family == "mx":
            yield from _of_mx(case)
        else:
            yield from _shapes(case)
            yield from _extremes(case)
            yield from _operands(case)
    w4a4, tensor, block = usual["nvfp4_w4a4"], usual["fp8_w8a8_tensor"], usual["fp8_w8a8_block"]
    yield from _of_every_pair(tensor)
    yield from _of_nvfp4(usual["nvfp4_w4a16"], w4a4)
    yield from _of_fp8(usual["fp8_w8a16"], usual["fp8_w8a8"], tensor, block)
    yield from _gated(usual["nvfp4_w4a16"], usual["mxfp4_w4a16"], usual["fp8_w8a16"])
    if target.sm == 90:
        yield from _of_mx_on_hopper(usual["mxfp4_w4a16"], usual["mxfp8_w8a16"], usual["mxfp4_w4a8_token"])
    yield from _batched(w4a4, tensor, block)
