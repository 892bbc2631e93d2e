"""`assert_within_budget`, and the budgets that quantizers and products keep."""

import pytest
import torch

import lowprec
from lowprec.errors import ArgumentError
from lowprec.testing import assert_within_budget, pretend
from tests.amd.support import each_own_backend
from tests.helpers.support import (
    DEVICE,
    FNUZ,
    FP16,
    INF,
    NAN,
    every_fp8_format,
    gaussian,
    operands,
    raw,
    uneven,
)

pytestmark = pytest.mark.amd


def off_by(*errors, count=1000):
    """Values of 4, the first few of them wrong; and the right ones."""
    expected = torch.full((count,), 4.0, device=DEVICE)
    return expected + torch.tensor([*errors] + [0] * (count - len(errors)), device=DEVICE), expected


@pytest.mark.parametrize(
    ("enough", "too_little"),
    [
        ({"atol": 2}, {"atol": 1.99}),
        ({"rtol": 0.5}, {"rtol": 0.49}),
        ({"atol": 1, "rtol": 0.25}, {"atol": 1, "rtol": 0.24}),
        ({"share": 0.997}, {"share": 0.998}),
        ({"atol": 1, "share": 0.999}, {"atol": 1}),
        ({"share": 0.9, "hard_atol": 2}, {"share": 0.9, "hard_atol": 1.99}),
        ({"share": 0.9, "hard_rtol": 0.5}, {"share": 0.9, "hard_rtol": 0.0}),
        (
            {"share": 0, "hard_atol": 0.5, "share_past_hard": 0.002},
            {"share": 0, "hard_atol": 0.5, "share_past_hard": 0.001},
        ),
    ],
    ids=str,
)
def test_a_budget_holds_at_its_bound_and_fails_just_inside(enough, too_little):
    actual, expected = off_by(0.5, -1, 2)
    assert_within_budget(actual, expected, **enough)
    with pytest.raises(AssertionError, match="Of 1000 elements"):
        assert_within_budget(actual, expected, **too_little)


def test_a_failure_prints_the_counts_and_the_statistics():
    with pytest.raises(AssertionError) as failure:
        assert_within_budget(*off_by(*[1] * 18, 2, 8), atol=0.5, share=0.99, hard_atol=4)
    assert str(failure.value).splitlines() == [
        "Of 1000 elements, 980 (98.000%) are within atol=0.5, rtol=0.0, and 99.000% must be. "
        "1 (0.100%) are past the hard bound, and 0.000% may be. 0 are NaN or Inf on one side alone.",
        "Absolute error: max 8, mean 0.028, p99 1, p99.9 2",
        "Relative error: max 2, mean 0.007, p99 0.25, p99.9 0.5",
    ]


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_nan_or_inf_must_be_on_both_sides_whatever_the_budget(poison):
    poisoned, clean = off_by(poison)
    assert_within_budget(poisoned, poisoned.clone())
    for pair in ((poisoned, clean), (clean, poisoned), (poisoned, off_by(-INF if poison == INF else INF)[0])):
        with pytest.raises(AssertionError, match="1 are NaN or Inf on one side alone"):
            assert_within_budget(*pair, atol=1e9, share=0)


def test_shapes_are_not_broadcast():
    with pytest.raises(AssertionError, match=r"shapes differ: \(0, 1\) and \(0,\)"):
        assert_within_budget(torch.ones(0, 1), torch.ones(0))
    assert_within_budget(torch.ones(0), torch.ones(0))


@pytest.mark.parametrize(
    "change",
    [{"share": 99}, {"share_past_hard": -0.1}, {"atol": -1}, {"hard_rtol": NAN}, {"actual": [4.0]}],
    ids=str,
)
def test_a_senseless_budget_is_refused(change):
    with pytest.raises(ArgumentError, match=f"^{next(iter(change))} must be"):
        assert_within_budget(**{"actual": torch.ones(1), "expected": torch.ones(1)} | change)


@each_own_backend
@every_fp8_format
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_gaussian_round_trip_has_99_percent_within_6_percent(backend, format, chip):
    x = gaussian(16, 512)
    with pretend(chip), lowprec.override(lowprec_backend=backend):
        q = lowprec.quantize(x, format)
    assert_within_budget(
        q, x, rtol=0.06, share=0.99, hard_rtol=1 / 16, hard_atol=float(q.scale.max()) * 2**-10
    )
    with pytest.raises(AssertionError, match="must be"):
        assert_within_budget(q, x, rtol=0.03, share=0.99)


@each_own_backend
@pytest.mark.parametrize("recipe", ["fp8_w8a8", "fp8_w8a8_block"])
def test_four_runs_of_a_product_give_the_same_bits(backend, recipe):
    a, w = operands(recipe, uneven(2, 2048, dtype=FP16), uneven(16, 2048), fp8_dtype=FNUZ)
    with lowprec.override(lowprec_backend=backend):
        first, *others = (raw(lowprec.scaled_mm(a, w)) for _ in range(4))
    assert first.any() and all(torch.equal(first, other) for other in others)
