"""The recipes that `hopper` runs, how many CTAs of each cluster size an H100 holds, and hard weights."""

import pytest
import torch

import lowprec
from lowprec.backends.nvidia.hopper.tiles import Source
from lowprec.formats import recipes
from lowprec.interfaces import Operand
from lowprec.ops.experts.problems import grouped_problem
from lowprec.platform import parse_target, real_target
from tests.helpers.support import BF16, DEVICE, FN, gaussian, uneven

WEIGHT_ONLY = {
    "fp8_w8a16": Source.W8A16,
    "nvfp4_w4a16": Source.NVFP4,
    "mxfp4_w4a16": Source.MXFP4,
    "mxfp8_w8a16": Source.MXFP8,
}
RECIPES = ("fp8_w8a8", "fp8_w8a8_block", *WEIGHT_ONLY)
EXPERTS_RECIPES = (
    "nvfp4_w4a16",
    "mxfp4_w4a16",
    "fp8_w8a16",
    "fp8_w8a8",
    "fp8_w8a8_block",
    "mxfp4_w4a8_token",
)
H100 = {1: 132, 2: 132, 3: 117, 4: 120}
on_hopper = pytest.mark.skipif(
    DEVICE == "cpu" or real_target(torch.device(DEVICE, 0)).sm != 90, reason="needs a Hopper GPU"
)


def every_mx_value(format):
    """An identity, a weight whose row r has every finite code under the scale byte r, and their product."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    if format == "mxfp8":
        codes = codes.masked_fill(codes.view(FN).float().isnan(), 0).repeat(2).view(FN)
    scale = torch.arange(256, device=DEVICE).to(torch.uint8)[:, None].repeat(1, 16)
    w = lowprec.QuantizedTensor.from_parts(codes.repeat(256, 1), scale.view(torch.float8_e8m0fnu), format)
    with lowprec.override(lowprec_backend="reference"):
        values = w.dequantize(torch.float32).to(BF16)
    # An infinite weight meets the zeros of the identity.
    expected = values.masked_fill(values.isinf().any(1, keepdim=True), torch.nan)
    return torch.eye(512, device=DEVICE, dtype=BF16), lowprec.prepare(w), expected


def stack_of(recipe, experts, n, k, **options):
    weights = (
        lowprec.quantize(uneven(n, k) / k**0.5, recipes.RECIPES[recipe].weights, **options)
        for _ in range(experts)
    )
    return lowprec.prepare(lowprec.stack(weights))


def experts_problem(recipe):
    x, activations = gaussian(1, 128), recipes.RECIPES[recipe].activations
    a = lowprec.quantize(x, activations) if activations else x
    return grouped_problem(parse_target("sm_90"), Operand.of(a), 1, stack_of(recipe, 1, 128, 128), None, BF16)
