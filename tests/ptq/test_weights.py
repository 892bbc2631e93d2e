"""Quantizing a weight apart from its model."""

import pytest
import torch

import lowprec
from lowprec.formats.recipes import RECIPES, parse_recipe
from lowprec.ptq import weights
from tests.helpers.support import assert_same_bytes


@pytest.mark.parametrize("format", sorted({parse_recipe(recipe).weights for recipe in RECIPES}))
@pytest.mark.parametrize("magnitude", [0, 1e-30, 0.37, 1e30])
@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_slices_of_rows_give_the_bytes_of_one_call(monkeypatch, format, magnitude, chip):
    monkeypatch.setattr(weights, "_CPU_SLICE_VALUES", 5000)
    weight = (torch.randn(160, 300, device="cpu") * magnitude).bfloat16().t()
    with lowprec.testing.pretend(chip), lowprec.override(lowprec_backend="reference"):
        for method in ("nearest", "search") if format.spec.can_search else ("nearest",):
            sliced = weights.quantize_weight(weight, format, method, None)
            assert_same_bytes(sliced, lowprec.quantize(weight, format, method=method))
