"""AITER's attention, through the adapter and the stand-in. Unused slots and table entries are poison."""

import pytest
import torch

import lowprec
from lowprec import compat
from lowprec.backends.amd.aiter import attention
from lowprec.errors import UnsupportedError
from tests.amd.support import kernels
from tests.helpers import paged
from tests.helpers.paged import assert_attention_close, exact_attention, indices, starts_of
from tests.helpers.support import DEVICE, FN, FNUZ, FP16, FP32, assert_same_values, gaussian, needs_triton

pytestmark = [pytest.mark.amd, pytest.mark.usefixtures("aiter")]
PAGED, VARLEN = "paged_attention_v1", "flash_attn_varlen_func"
decode_and_prefill = pytest.mark.parametrize("query_lens", [None, [2, 3, 1]], ids=["decode", "prefill"])


def batch(kv_lens, query_lens=None, **options):
    return paged.batch(kv_lens, query_lens, **{"fp8_dtype": FNUZ} | options)


def rows_of(sequence, query_lens):
    counts = torch.tensor(query_lens or [1, 1, 1])
    return torch.arange(len(counts)).repeat_interleave(counts) == sequence


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ({}, PAGED),
        ({"head_size": 128, "page": 5, "dtype": FP16, "fp8_dtype": FN}, PAGED),
        ({"heads": 3, "kv_heads": 1, "page": 64}, PAGED),
        ({"head_size": 96}, VARLEN),
        ({"heads": 17, "kv_heads": 1}, VARLEN),
    ],
    ids=str,
)
def test_decode_takes_the_paged_kernel_where_it_fits(aiter, shape, kernel):
    batch([17, 300, 1, 32], **shape).check()
    assert kernels(aiter) == {kernel}


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 2, 20, 1000])
def test_a_batch_may_mix_prefill_decode_and_idle_sequences(aiter, causal, window):
    batch([40, 33, 9, 7, 2], [40, 1, 0, 3, 5]).check(causal=causal, window=window, softmax_scale=0.2)
    assert kernels(aiter) == {VARLEN}


@pytest.mark.parametrize("head_size", [64, 96])
@pytest.mark.parametrize("window", [1, 16, 21])
def test_decode_sees_only_its_window(window, head_size):
    batch([50, 3, 16], head_size=head_size).check(window=window)


@decode_and_prefill
def test_pages_that_the_window_has_left_may_be_freed(query_lens):
    case = batch([50, 60, 40], query_lens)
    expected = case.exact(window=8)
    case.block_tables[:, :2] = -1
    assert_attention_close(case.run(window=8), expected)


@pytest.mark.fault(kind="dropped-kv-scale")
@decode_and_prefill
def test_the_scales_are_applied(query_lens):
    case = batch([17, 5, 20], query_lens)
    case.query, case.k_scale, case.v_scale = case.query / 8, 0.25, 2.0
    case.check()


@decode_and_prefill
def test_a_sharp_softmax_is_as_accurate_as_a_flat_one(query_lens):
    batch([40, 90, 20], query_lens).check(softmax_scale=1.0)


@decode_and_prefill
@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_keys_and_values_may_lie_outside_the_range_of_float16(query_lens, size):
    case = batch([17, 5, 20], query_lens)
    case.query, case.k_scale, case.v_scale = case.query / size, case.k_scale * size, case.v_scale * size
    case.check()


@pytest.mark.fault(kind="stale-slot")
@decode_and_prefill
def test_stale_slots_give_the_output_of_zeros_there(query_lens):
    case = batch([17, 17, 17], query_lens)
    with_nan = case.check()
    for cache in (case.key_cache, case.value_cache):
        cache.view(torch.uint8).masked_fill_(cache.float().isnan(), 0)
    assert_same_values(with_nan, case.run())


@pytest.mark.fault(kind="padding-entry")
@decode_and_prefill
@pytest.mark.parametrize("kv_lens", [[5, 0, 3], [5, 3, 0], [0, 0, 0]], ids=str)
def test_a_sequence_of_length_0_gives_0(kv_lens, query_lens):
    out = batch(kv_lens, query_lens).check()
    assert not out.cpu()[rows_of(kv_lens.index(0), query_lens)].any()


def test_tokens_past_the_last_sequence_give_0():
    case = batch([9, 4], [3, 2])
    case.query = torch.cat((case.query, case.query[:2]))
    assert not case.check()[5:].any()


@pytest.mark.fault(kind="vanishing-weights")
@pytest.mark.parametrize("query_lens", [None, [1]], ids=["decode", "prefill"])
def test_small_probabilities_do_not_vanish(query_lens):
    keys, query = torch.zeros(256, 16, 1, 64), torch.zeros(1, 1, 64)
    keys[0, 0, 0, 0], query[..., 0] = 8, 8
    caches = (part.to(FNUZ).to(DEVICE) for part in (keys, torch.ones_like(keys)))
    tables, starts = indices([list(range(256))]), query_lens and starts_of(query_lens)
    out = paged.Batch(query.to(DEVICE, FP16), *caches, tables, indices([4096]), 1.0, 1.0, starts).run()
    assert_same_values(out, torch.ones_like(out))


@decode_and_prefill
@pytest.mark.parametrize(
    ("field", "value"), [("block_tables", 10**6), ("block_tables", -1), ("kv_lens", 10**6), ("kv_lens", -3)]
)
def test_a_page_or_length_out_of_range_spoils_only_its_own_sequence(query_lens, field, value):
    case = batch([20, 30, 7], query_lens)
    expected, is_bad = case.exact(), rows_of(1, query_lens)
    getattr(case, field).view(3, -1)[1, 0] = value
    out = case.run().cpu()
    assert out[is_bad].isnan().all()
    assert_attention_close(out[~is_bad], expected[~is_bad])


@pytest.mark.parametrize(
    ("starts", "spoiled"),
    [
        ([0, 2, 10**6, -4], [2, 3, 4, 5]),
        ([0, 2, 4, 9], [4, 5]),
        ([0, 2, 6, 2**32 + 6], []),
        ([-1, 2, 4, 6], [0, 1]),
        ([0, 2, 1, 6], [1, 2, 3, 4, 5]),
        ([0, 2, -1, 6], [0, 1, 2, 3, 4, 5]),
    ],
    ids=str,
)
def test_bad_query_starts_give_nan_in_the_tokens_of_their_sequences(starts, spoiled):
    case = batch([9, 8, 7], [2, 2, 2] if starts[2] == 4 else [2, 4, 0])
    expected, out = case.exact(), case.run(cu_query_lens=indices(starts, torch.int64)).cpu()
    is_bad = torch.tensor([token in spoiled for token in range(6)])
    assert out[is_bad].isnan().all()
    assert_attention_close(out[~is_bad], expected[~is_bad])


@decode_and_prefill
def test_strided_caches_and_queries_and_int64_indices_give_the_same_bits(query_lens):
    case = batch([20, 30, 7], query_lens)
    expected = case.check()
    for name in ("key_cache", "value_cache", "query"):
        setattr(case, name, getattr(case, name).transpose(1, 2).contiguous().transpose(1, 2))
    case.block_tables, case.kv_lens = case.block_tables.long(), case.kv_lens.long()
    assert_same_values(case.run(), expected)


@decode_and_prefill
def test_under_capture_no_size_depends_on_the_lengths(aiter, monkeypatch, query_lens):
    def sizes(kv_lens):
        batch(kv_lens, query_lens).check(window=25)
        return {name: getattr(value, "shape", value) for name, value in aiter.calls[-1].arguments.items()}

    monkeypatch.setattr(attention, "is_capturing", lambda device: True)
    assert sizes([48, 48, 48]) == sizes([3, 33, 0])


@pytest.mark.parametrize(
    ("shape", "options", "flags", "reason"),
    [
        ({"dtype": FP32}, {}, {}, "16-bit queries"),
        ({"head_size": 20}, {}, {}, "multiples of 8"),
        ({"head_size": 264}, {}, {}, "up to 256"),
        ({"value_size": 32}, {}, {}, "only as 192 and 128"),
        ({}, {"softcap": 30.0}, {}, "does not implement softcap"),
        ({}, {"window": 1}, {}, "window of one key"),
        ({}, {}, {"vllm_rocm_fp8_mfma_page_attn": True}, "asks for FP8 GEMMs"),
    ],
)
def test_what_aiter_cannot_attend_is_refused_with_the_reason(aiter, shape, options, flags, reason):
    with lowprec.override(**flags), pytest.raises(UnsupportedError, match=reason):
        batch([5], [2], **shape).run(**options)
    assert not aiter.calls


@decode_and_prefill
@pytest.mark.parametrize("shape", [{}, {"head_size": 192, "value_size": 128}], ids=["64", "192 and 128"])
def test_sinks_and_log_sums_come_from_aiters_own_log_sums(aiter, query_lens, shape):
    case, sinks = batch([40, 2, 0], query_lens, **shape), torch.tensor([-torch.inf, 1, 4, 40], device=DEVICE)
    for options in ({"sinks": sinks}, {"return_lse": True}, {"sinks": sinks, "return_lse": True}):
        case.check(**options)
    case.block_tables[1, 0] = -1
    assert case.run(**options)[1].isnan().all(1).cpu().equal(rows_of(1, query_lens))
    assert kernels(aiter) == {VARLEN}


@needs_triton
def test_a_call_whose_copy_could_pass_a_gibibyte_is_left_to_the_kernel_that_reads_pages():
    case = batch([5, 9])
    entries = 2**30 // (2 * 16 * 2 * 128 * 2)
    with lowprec.override(lowprec_backend="auto"):
        small, large = (
            case.explain(block_tables=case.block_tables[:, :1].expand(2, width))
            for width in (entries, entries + 1)
        )
    assert (small.backend, large.backend) == ("aiter", "triton")
    assert large.rejected["aiter"] == ["its copy of the keys and values could pass 1 GiB"]


def test_packed_16_bit_keys_reach_aiter_through_compat(aiter):
    q, k, v = gaussian(7, 4, 64), gaussian(80, 2, 64), gaussian(80, 2, 64)
    out = compat.flash_attn_varlen_func(q, k, v, starts_of([3, 4]), starts_of([70, 10]), 4, 70, causal=True)
    expected = exact_attention(q[:3], k[:70], v[:70]), exact_attention(q[3:], k[70:], v[70:])
    assert_attention_close(out, torch.cat(expected))
    assert kernels(aiter) == {VARLEN}


def test_a_query_that_requires_a_gradient_gives_the_same_bits():
    case = batch([9, 4], [3, 2])
    expected = case.check()
    assert_same_values(case.run(query=case.query.requires_grad_()).detach(), expected)
