"""`hopper`'s attention: when it is chosen, and how it shares out more work than the small cases have."""

import pytest
import torch

import lowprec
from lowprec.backends.nvidia.hopper.attention import HopperAttention
from lowprec.interfaces import Cache, Sequences
from lowprec.interfaces.attention import tensors_of
from lowprec.ops.attention_problems import Options, attention_problem
from lowprec.platform import real_target
from tests.helpers.paged import assert_attention_close, batch, indices
from tests.helpers.support import FNUZ, FP16, FP32, float64, gaussian, needs_nvrtc
from tests.nvidia.hopper_facts import on_hopper

pytestmark = [pytest.mark.nvidia, needs_nvrtc]


def check(paged, **options):
    sinks = gaussian(paged.query.shape[1])
    with lowprec.override(lowprec_backend="paged_attention=hopper"):
        out, lse = paged.run(sinks=sinks, return_lse=True, **options)
        assert torch.equal(out, paged.run(sinks=sinks, **options))
    with lowprec.override(lowprec_backend="reference"):
        expected, expected_lse = paged.run(query=paged.query.float(), sinks=sinks, return_lse=True, **options)
    assert_attention_close(out, float64(expected))
    torch.testing.assert_close(lse, expected_lse, rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    ("pages", "options", "reason"),
    [
        ({}, {}, None),
        ({"head_size": 256, "page": 1}, {"window": 9, "return_lse": True}, None),
        ({"query_lens": None, "heads": 32, "page": 48}, {"window": 9, "return_lse": True}, None),
        ({"query_lens": None, "head_size": 256}, {}, "heads of up to 128"),
        ({"query_lens": None, "page": 8}, {}, "pages of a multiple of 16"),
        ({"query_lens": None, "heads": 34}, {}, "up to 16 heads"),
        ({"head_size": 72}, {}, "multiple of 16"),
        ({"dtype": FP32}, {}, "float16 or bfloat16"),
        ({"fp8_dtype": FNUZ}, {}, "must be"),
        ({"value_size": 48}, {}, "value_head_size"),
        ({}, {"softcap": 30.0}, "softcap"),
    ],
)
def test_it_takes_attention_over_fn_pages(pages, options, reason):
    with lowprec.testing.pretend("sm_90"):
        choice = batch([40], **{"query_lens": [20]} | pages).explain(**options)
    assert choice.backend == ("triton" if reason else "hopper")
    assert not reason or reason in choice.rejected["hopper"][0]


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("pages", "options"),
    [
        ({"head_size": 128, "heads": 28, "kv_heads": 4}, {}),
        ({"head_size": 80, "page": 1, "heads": 16, "kv_heads": 16, "dtype": FP16}, {"window": 150}),
        ({"head_size": 192, "page": 12, "heads": 16, "kv_heads": 8}, {"causal": False}),
    ],
)
def test_a_cta_takes_tile_after_tile_of_a_mixed_batch(pages, options):
    check(batch([700, 90, 300, 0, 1500, 260], [650, 1, 40, 0, 1200, 260], **pages), **options)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("sequences", [1, 7, 100, 600, 1100])
@pytest.mark.parametrize(
    ("pages", "options"),
    [
        ({"head_size": 128, "heads": 21, "kv_heads": 3}, {}),
        ({"head_size": 80, "page": 48, "heads": 16, "kv_heads": 1, "dtype": FP16}, {"window": 700}),
        ({"head_size": 48, "page": 32, "heads": 2, "kv_heads": 2}, {}),
    ],
)
def test_the_decode_and_the_merge_agree_on_the_chunks_of_uneven_contexts(sequences, pages, options):
    lengths = [5000, 0, 1300, 257, 16, 1, 2999, *(37 * i % 90 for i in range(sequences))][:sequences]
    check(batch(lengths[::-1], **pages), **options)


@pytest.mark.gpu
@on_hopper
def test_the_decodes_probabilities_have_float16s_precision():
    batch([3, 40, 900], dtype=FP16).check(bound=5e-4)


@pytest.mark.gpu
@on_hopper
def test_a_bound_decode_runs_on_each_calls_own_tensors():
    def arguments(kv_len):
        paged = batch([600])
        cache = Cache(paged.key_cache, paged.value_cache, paged.k_scale, paged.v_scale)
        return gaussian(*paged.query.shape), cache, Sequences(paged.block_tables, indices([kv_len]), None)

    first, second = arguments(9), arguments(598)
    target = real_target(first[0].device)
    plan = HopperAttention().plan(attention_problem(target, *first, Options(0.2, True, None)))
    bound = plan.bind(*first, 0.2)
    assert bound(*tensors_of(*second)).equal(plan(*second, 0.2))
