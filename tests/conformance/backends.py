"""Which backends the conformance tests run on. None of them may refuse a test's call."""

from importlib.util import find_spec

import pytest
import torch

import lowprec
from lowprec.backends import BACKENDS
from lowprec.testing.chips import can_run_kernels_of, is_here
from lowprec.testing.plugin import vendor_mark
from tests.helpers.support import DEVICE, RECIPES_BY_KERNEL, operands

# Our kernels with another chip's instructions and tiles.
_AS_OTHER_CHIPS = [
    pytest.param(f"triton-as-{chip}", marks=[vendor_mark(chip), pytest.mark.slow])
    for chip in ("gfx90a", "sm_80")
    if can_run_kernels_of(chip) and not is_here(chip) and (DEVICE == "cuda" or chip == "gfx90a")
]
KERNELS = ["triton", *_AS_OTHER_CHIPS] if find_spec("triton") else []
COMPLETE = ["reference", *KERNELS]


def beside_reference(fixture):
    """For a test whose right answer is the reference's on the CPU."""
    return pytest.mark.parametrize(fixture, COMPLETE if DEVICE == "cuda" else KERNELS, indirect=True)


def backends_taking(recipe):
    """Those that take a 16-bit GEMM in whole tiles. test_refusals.py pins them for each chip."""
    x = torch.ones(128, 128, dtype=torch.bfloat16, device=DEVICE)
    a, w = operands(recipe, x, x)

    def takes(name):
        with lowprec.override(lowprec_backend=f"scaled_mm={name}"):
            return lowprec.explain(lowprec.scaled_mm, a, lowprec.prepare(w)).backend == name

    return [name for name in BACKENDS if takes(name)]


def every_gemm(*recipes, but=()):
    """Each recipe on each backend that takes it, the vendors' too. The test must keep to whole tiles."""
    pairs = [
        (name, recipe)
        for recipe in recipes or RECIPES_BY_KERNEL
        for name in backends_taking(recipe)
        if name not in but
    ]
    return pytest.mark.parametrize(("multiplier", "recipe"), pairs, indirect=["multiplier"])
