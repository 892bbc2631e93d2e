"""The bound on a GEMM's error that holds on any data: against the summed magnitudes of its terms."""

import pytest
import torch

import lowprec
from tests.helpers.support import BF16, DEVICE, FP16, FP32, gaussian, operands

RECIPES = ("fp8_w8a8", "fp8_w8a8_block", "fp8_w8a16", "nvfp4_w4a16", "nvfp4_w4a4")
every_case = pytest.mark.parametrize(
    ("recipe", "dtype", "m", "n"),
    [
        *((recipe, FP16, 8, 4) for recipe in RECIPES),
        *(
            pytest.param(recipe, dtype, m, n, marks=pytest.mark.gpu)
            for recipe in RECIPES
            for dtype in (BF16, FP16, FP32)
            for m, n in ((1024, 4), (1024, 256))
        ),
    ],
    ids=str,
)


def assert_within_terms_bound(recipe, x, weight):
    a, w = operands(recipe, x, weight)
    lowprec.testing.assert_gemm_close(lowprec.scaled_mm(a, w), a, w)


@every_case
def test_the_bound_holds_where_outlier_channels_cancel(multiplier, recipe, dtype, m, n):
    x = gaussian(m, 1024, dtype=dtype)
    x[:, 5::200] = (x[:, 5::200] * 0.3 + 1) * 1000
    assert_within_terms_bound(recipe, x, gaussian(n, 1024) * 0.02)


@every_case
def test_the_bound_holds_where_one_term_dwarfs_many_of_its_sign(multiplier, recipe, dtype, m, n):
    """Each small term is just under the last bit that a coarse FP8 tensor core keeps beside the large one."""
    x = torch.full((m, 128), 1.875 / 448, device=DEVICE, dtype=dtype)
    weight = torch.full((n, 128), 4 / 448, device=DEVICE)
    x[:, 0] = weight[:, 0] = 256 / 448
    # These set the scales, and meet zeros.
    x[:, -2:] = torch.tensor([1, 0])
    weight[:, -2:] = torch.tensor([0, 1])
    assert_within_terms_bound(recipe, x, weight)
