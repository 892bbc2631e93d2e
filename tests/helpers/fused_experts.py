"""Layers of experts at the sizes that the vendors' fused kernels take."""

from dataclasses import replace

import torch

import lowprec
from lowprec.accuracy import experts
from lowprec.accuracy import values as v
from lowprec.formats.recipes import RECIPES
from lowprec.platform import real_target
from lowprec.testing import trial
from lowprec.testing.cases.expert_kinds import MoE
from lowprec.testing.chips import default_device
from tests.helpers.support import assert_rows_close, float64

VARIANTS = {
    "even": {},
    "repeated ids": {"router": experts.one_expert},
    "skipped ids": {"router": experts.partly_skipped},
    "NaN and Inf": {"values": v.bad_rows},
    "zeros": {"values": v.zero_rows},
    "gaps": {"view": v.unaligned},
}


def layer(recipe, **changes):
    """The arguments of `moe`, with stacks that are prepared under the flags in force."""
    weights, activations = RECIPES[recipe]
    device = default_device()
    case = MoE(activations, weights, real_target(device).fp8_dtype, shape=(7, 3, 4, 256, 128))
    case = replace(case, **{"static": recipe == "nvfp4_w4a4"} | changes)
    with lowprec.override(lowprec_backend="reference"), v.seeded():
        arguments = case.arguments()
    return case.on_device(
        torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: trial._copy(x, device), arguments)
    )


def assert_is_the_references(result, arguments, bound):
    with lowprec.override(lowprec_backend="reference"):
        expected = float64(lowprec.moe(**arguments))
    is_finite = expected.isfinite().all(-1)
    assert torch.equal(float64(result).isfinite().any(-1), is_finite)
    assert_rows_close(result[is_finite], expected[is_finite], bound)
