"""The benchmark of `generate` with the FP8 cache, on a tiny model."""

from functools import partial

import pytest

import lowprec
from lowprec.bench import kv_cache
from lowprec.bench.results import BF16, OURS
from tests.check.planted import Planted
from tests.kv_cache.support import attentive, tokens


@pytest.mark.parametrize("form", ["eager", pytest.param("compiled", marks=pytest.mark.gpu)])
def test_both_caches_are_timed(monkeypatch, form):
    monkeypatch.setattr(kv_cache, "medians_in_turns", partial(kv_cache.medians_in_turns, rounds=1))
    result = kv_cache.compare(attentive(), form, tokens(1, 6), new_tokens=3)
    assert set(result.microseconds) == {OURS, BF16} and result.row_error < 1e-2


def test_a_wrong_attention_is_not_timed(register):
    register("doubles", Planted("paged_attention", lambda right, *arguments: 2 * right(*arguments)))
    with pytest.raises(lowprec.LowprecError, match="it was not timed"):
        kv_cache.compare(attentive(), "eager", tokens(1, 6), new_tokens=3)
