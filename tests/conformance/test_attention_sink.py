"""Behind an attention sink with a small value, the result comes from probabilities below float16's range."""

import pytest
import torch

import lowprec
from lowprec import compat
from tests.helpers.paged import assert_attention_close, exact_attention, indices
from tests.helpers.support import BF16, DEVICE, FN, FP16

pytestmark = pytest.mark.usefixtures("attention")
PAGE = 16
SHORT = 144
LONG = pytest.param(131072, marks=pytest.mark.gpu)


def with_sink(length, tokens, dtype, lead, at=0, sink_value=0.0, head_size=128):
    """Queries, keys and values, where the key `at` leads the others by `lead` nats."""
    query = torch.randn(tokens, 4, head_size, device=DEVICE)
    keys, values = torch.randn(2, length, 1, head_size, device=DEVICE)
    query[..., 0] = head_size**0.5
    keys[..., 0] = 0
    keys[at] = 0
    keys[at, :, 0] = lead
    values[at] *= sink_value
    return query.to(dtype), keys.to(FN), values.to(FN)


def check(query, keys, values, v_scale=1.0):
    """The first and the last query."""
    out = lowprec.paged_attention(
        query,
        keys.unflatten(0, (-1, PAGE)),
        values.unflatten(0, (-1, PAGE)),
        indices([range(len(keys) // PAGE)]),
        indices([len(keys)]),
        v_scale=v_scale,
        cu_query_lens=None if len(query) == 1 else indices([0, len(query)]),
    )
    for token in {0, len(query) - 1}:
        seen = len(keys) - len(query) + token + 1
        expected = exact_attention(query[token][None], keys[:seen], values[:seen]) * v_scale
        assert_attention_close(out[token][None], expected)


@pytest.mark.parametrize("length", [SHORT, LONG])
@pytest.mark.parametrize("tokens", [1, 8], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("lead", "at", "sink_value"), [(16, 0, 0.02), (20, 0, 0.0), (28, 70, 0.0), (80, 0, 0.0), (448, 70, 0.02)]
)
def test_the_bound_holds_behind_a_sink_of_any_strength(length, tokens, lead, at, sink_value):
    check(*with_sink(length, tokens, BF16, lead, at, sink_value))


@pytest.mark.parametrize("length", [SHORT, LONG])
@pytest.mark.parametrize("tokens", [1, 8], ids=["decode", "prefill"])
def test_the_bound_holds_behind_a_sink_for_float16_queries(length, tokens):
    # The scale keeps the result itself in float16's range.
    check(*with_sink(length, tokens, FP16, 28), v_scale=2.0**32)


@pytest.mark.parametrize("tokens", [1, 8], ids=["decode", "prefill"])
def test_the_bound_holds_behind_a_sink_in_a_split_context(tokens):
    check(*with_sink(2080, tokens, BF16, 32))


@pytest.mark.gpu
@pytest.mark.parametrize("lead", [16, 20, 32, 80])
@pytest.mark.parametrize("head_size", [128, 256])
def test_the_bound_holds_behind_a_sink_in_a_long_unsplit_context(lead, head_size):
    check(*with_sink(131072, 8192, BF16, lead, head_size=head_size))


@pytest.mark.parametrize("tokens", [1, 8], ids=["decode", "prefill"])
def test_the_bound_holds_behind_a_sink_in_float16_keys_and_values(tokens):
    query, keys, values = with_sink(SHORT, tokens, FP16, 20)
    keys, values = keys.half(), values.half() * 8192
    out = compat.flash_attn_varlen_func(
        query, keys, values, indices([0, tokens]), indices([0, SHORT]), tokens, SHORT, causal=True
    )
    assert_attention_close(out, exact_attention(query, keys, values))
