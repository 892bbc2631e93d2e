"""The error bounds, and what `lowprec.testing` offers of them."""

import pytest
import torch

import lowprec
from lowprec.accuracy import bounds
from lowprec.testing import assert_gemm_close, assert_rows_close, row_error_bound
from lowprec.testing.budgets import VENDORS
from tests.helpers.support import BF16, FP16, FP32, NAN


def test_no_bound_is_loosened_unseen():
    """Every other test takes its bounds from these, so it would follow a change."""
    assert {name: value for name, value in vars(bounds).items() if name.isupper()} == {
        "GEMM_ERROR": {BF16: 5e-3, FP16: 1e-3, FP32: 5e-4},
        "GEMM_TERMS_ERROR": {BF16: 1e-2, FP16: 2e-3, FP32: 1e-3},
        "COARSE_FP8_ERROR": 1.6e-2,
        "TWO_ROUNDINGS": 1.6,
        "EXPERTS_ROUNDINGS": 2,
        "USUAL_RECODED_ERROR": 1.5e-2,
        "RECODED_ERROR": {8: 1 / 8, 4: 1 / 2},
        "ATTENTION_ERROR": 1e-2,
        "FP8_ATTENTION_ERROR": 0.12,
        "QUANTIZE_ERROR": 5e-2,
        "REQUANTIZED_ERROR": 6e-2,
        "KNOWN_ANSWER_ERROR": 2e-2,
        "SILU_BYTES": 2e-3,
        "SILU_SCALE_ERROR": 2**-7,
    }
    loose = {name: budget.batched_linear_error for name, budget in VENDORS.items()}
    assert loose == {"flashinfer": None, "aiter": 0.1, "torch": None}
    loose = {name: budget.experts_error for name, budget in VENDORS.items()}
    assert loose == {"flashinfer": 0.25, "aiter": 0.15, "torch": None}


def test_each_operation_offers_its_bound_for_a_row():
    assert (row_error_bound(BF16), row_error_bound(FP16, "linear")) == (5e-3, 1e-3)
    assert row_error_bound(FP32, "paged_attention") == 1e-2
    with pytest.raises(lowprec.LowprecError, match="'quantize' has no bound"):
        row_error_bound(BF16, "quantize")
    with pytest.raises(lowprec.LowprecError, match="float64"):
        row_error_bound(torch.float64)


@pytest.mark.parametrize("factor", [1.01, NAN])
def test_one_small_row_that_is_off_is_named(factor):
    expected = torch.randn(1000, 64)
    expected[7] *= 1e-6
    actual = expected.to(BF16)
    assert_rows_close(actual, expected)
    actual[7] *= factor
    with pytest.raises(AssertionError, match=r"\[7[\],]"):
        assert_rows_close(actual, expected)


def test_rows_of_another_shape_are_not_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        assert_rows_close(torch.ones(1, 4), torch.ones(3, 4))


def test_a_gemm_is_judged_by_the_size_of_its_terms_where_they_cancel():
    a, w = torch.tensor([[1000.0, -1000.0], [1.0, 1.0]]), torch.ones(1, 2)
    assert_gemm_close(torch.tensor([[4.0], [5.0]]), a, w, torch.tensor([3.0]))
    for wrong in ([[3.0], [2.0]], [[0.0], [2.01]], [[0.0], [NAN]]):
        with pytest.raises(AssertionError):
            assert_gemm_close(torch.tensor(wrong), a, w)
