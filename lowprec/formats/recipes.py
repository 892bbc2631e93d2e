"""The named pairs of a weight format and an activation format."""

from typing import NamedTuple

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import Format


class Recipe(NamedTuple):
    weights: Format
    activations: Format | None


RECIPES = {
    "nvfp4_w4a16": Recipe(Format.NVFP4, None),
    "nvfp4_w4a4": Recipe(Format.NVFP4, Format.NVFP4),
    "fp8_w8a16": Recipe(Format.FP8_TOKEN, None),
    "fp8_w8a8": Recipe(Format.FP8_TOKEN, Format.FP8_TOKEN),
    "fp8_w8a8_tensor": Recipe(Format.FP8_TENSOR, Format.FP8_TENSOR),
    "fp8_w8a8_block": Recipe(Format.FP8_BLOCK, Format.FP8_GROUP),
    "mxfp4_w4a16": Recipe(Format.MXFP4, None),
    "mxfp4_w4a8": Recipe(Format.MXFP4, Format.MXFP8),
    "mxfp4_w4a8_token": Recipe(Format.MXFP4, Format.FP8_TOKEN),
    "mxfp4_w4a4": Recipe(Format.MXFP4, Format.MXFP4),
    "mxfp8_w8a16": Recipe(Format.MXFP8, None),
    "mxfp8_w8a8": Recipe(Format.MXFP8, Format.MXFP8),
}


def parse_recipe(name: str) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise ArgumentError(f"Unknown recipe {name!r}: {suggest(name, RECIPES)}")
    return RECIPES[name]
