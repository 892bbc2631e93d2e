"""The cases of grouped_mm and moe: each recipe on each family of tiles, and each option."""

from collections.abc import Iterator
from dataclasses import replace

from lowprec.accuracy import experts
from lowprec.accuracy import values as v
from lowprec.activations import SwiGLU
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.formats.recipes import RECIPES
from lowprec.platform import Target
from lowprec.testing.cases.base import FP16, FP32, Case, other_fp8, width_for
from lowprec.testing.cases.expert_kinds import GroupedMM, MoE

_GROUPS = (0, 33, 0, 1, 3)
# Tokens, top-k, experts, H and I: one slot a tile, sliced tiles, and groups of several tiles.
_ONE_TOKEN = (1, 2, 3, 192, 64)
_FEW_TOKENS = (5, 2, 3, 64, 64)
_MANY_TOKENS = (90, 2, 3, 64, 64)
# As gpt-oss, which no 128 divides, with the largest tiles and a sort in several chunks.
_LARGE = (1100, 4, 4, 2880, 320)
# The vendors' fused experts take only such sizes.
_VENDORS = (40, 3, 8, 256, 256)
_GPT_OSS = SwiGLU(1.702, 1.5, 1.0)


def _of_grouped(case: GroupedMM) -> Iterator[Case]:
    yield replace(case, bias=True, faults=("idle-expert",))
    k = width_for(200, case.a_format, case.w_format)
    ragged = replace(case, groups=(2, 0, 1, 1), n=35, k=k, layout=LINEAR, faults=("alignment",))
    if case.a_format is None:
        yield replace(ragged, dtype=FP32, view=v.unaligned)
        yield replace(case, backward=True)
    else:
        yield replace(ragged, dtype=FP16, is_quantized=True)


def _of_layer(case: MoE) -> Iterator[Case]:
    yield replace(case, shape=_ONE_TOKEN)
    yield replace(case, shape=_MANY_TOKENS, router=experts.skewed, faults=("idle-expert",))
    yield replace(case, shape=_LARGE, bias=True, repeats=True)
    if case.a_format is not None and case.a_format.spec.takes_static_scale:
        yield replace(case, static=True, router=experts.partly_skipped)


def _of_options(layers: dict[str, MoE]) -> Iterator[Case]:
    nvfp4, mxfp4, fp8 = layers["nvfp4_w4a16"], layers["mxfp4_w4a16"], layers["fp8_w8a8"]
    yield replace(mxfp4, act_fn=_GPT_OSS, bias=True, faults=("dropped-clamp", "routing-weight"))
    yield replace(mxfp4, shape=(20, 2, 3, 96, 96), dtype=FP16, faults=("alignment",))
    yield replace(mxfp4, layout=SWIZZLED)
    yield replace(nvfp4, act_fn="gelu", joined=True, dtype=FP32, faults=("shared-scale", "gate-and-up"))
    yield replace(nvfp4, act_fn="relu2", dtype=FP16, bias=True)
    yield replace(nvfp4, shape=(20, 3, 4, 80, 48), router=experts.one_expert, faults=("repeated-expert",))
    yield replace(nvfp4, shape=(2, 2, 20, 64, 16), router=experts.partly_skipped, faults=("skipped-id",))
    yield replace(nvfp4, values=v.bad_rows, shape=(7, *_FEW_TOKENS[1:]), faults=("leaking-row",))
    yield replace(nvfp4, view=v.unaligned, faults=("dense-input",))
    yield replace(fp8, act_fn="gelu_tanh", fp8_dtype=other_fp8(fp8.fp8_dtype), faults=("fn-as-fnuz",))
    yield replace(
        fp8, weights_on_input=True, router=experts.partly_skipped, bias=True, faults=("routing-weight",)
    )
    yield replace(layers["fp8_w8a16"], shape=(9, 2, 3, 50, 21), bias=True, faults=("alignment",))
    yield replace(
        layers["fp8_w8a8_tensor"], router=experts.partly_skipped, joined=True, faults=("skipped-id",)
    )
    # Gate and up share a block of scales.
    yield replace(layers["fp8_w8a8_block"], shape=(20, 2, 2, 200, 160), faults=("crossed-group",))
    for name in ("fp8_w8a8", "fp8_w8a8_block", "nvfp4_w4a4"):
        fused = replace(layers[name], shape=_VENDORS, static=name == "nvfp4_w4a4")
        yield from (replace(fused, router=router) for router in (experts.skewed, experts.partly_skipped))


def cases(target: Target) -> Iterator[Case]:
    layers = {}
    for name, (w_format, a_format) in RECIPES.items():
        yield from _of_grouped(GroupedMM(a_format, w_format, target.fp8_dtype, groups=_GROUPS, n=64, k=192))
        layers[name] = MoE(a_format, w_format, target.fp8_dtype, shape=_FEW_TOKENS)
        yield from _of_layer(layers[name])
    yield from _of_options(layers)
    for format in (Format.FP8_TENSOR, Format.FP8_BLOCK, Format.NVFP4):
        ragged = GroupedMM(None, format, target.fp8_dtype, groups=(70, 0, 2, 1), n=150, k=144)
        yield replace(ragged, dtype=FP32, backward=True, faults=("alignment",))
