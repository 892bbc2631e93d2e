"""`hopper`'s prefill: when it is chosen, and how it shares out more work than the small cases have."""

import pytest
import torch

import lowprec
from tests.helpers.paged import assert_attention_close, batch
from tests.helpers.support import FNUZ, FP16, FP32, float64, gaussian, needs_nvrtc
from tests.nvidia.hopper_facts import on_hopper

pytestmark = [pytest.mark.nvidia, needs_nvrtc]


@pytest.mark.parametrize(
    ("pages", "options", "reason"),
    [
        ({}, {}, None),
        ({"head_size": 256, "page": 1}, {"window": 9, "return_lse": True}, None),
        ({"query_lens": None}, {}, "no kernel for decode"),
        ({"head_size": 72}, {}, "multiple of 16"),
        ({"dtype": FP32}, {}, "float16 or bfloat16"),
        ({"fp8_dtype": FNUZ}, {}, "must be"),
        ({"value_size": 48}, {}, "value_head_size"),
        ({}, {"softcap": 30.0}, "softcap"),
    ],
)
def test_it_takes_a_prefill_over_fn_pages(pages, options, reason):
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
    paged = batch([700, 90, 300, 0, 1500, 260], [650, 1, 40, 0, 1200, 260], **pages)
    sinks = gaussian(pages["heads"])
    with lowprec.override(lowprec_backend="paged_attention=hopper"):
        out, lse = paged.run(sinks=sinks, return_lse=True, **options)
        assert torch.equal(out, paged.run(sinks=sinks, **options))
    with lowprec.override(lowprec_backend="reference"):
        expected, expected_lse = paged.run(query=paged.query.float(), sinks=sinks, return_lse=True, **options)
    assert_attention_close(out, float64(expected))
    torch.testing.assert_close(lse, expected_lse, rtol=0, atol=1e-2)
