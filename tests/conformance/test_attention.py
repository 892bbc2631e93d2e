"""Attention with bad indices, with poison in the cache, and with answers that are known."""

import pytest
import torch

import lowprec
from lowprec.accuracy.bounds import FP8_ATTENTION_ERROR
from tests.conformance.backends import COMPLETE
from tests.helpers.paged import assert_attention_close, batch, indices, starts_of
from tests.helpers.support import DEVICE, FN, NAN

pytestmark = pytest.mark.usefixtures("attention")
# With no other chip's kernels, for a test that names its own chip.
on_own_kernels = pytest.mark.parametrize("attention", COMPLETE[:2], indirect=True)


def test_many_sequences_work():
    batch([1 + 37 * i % 300 for i in range(1100 if DEVICE == "cuda" else 34)], heads=1, kv_heads=1).check()


@pytest.mark.fault(kind="dropped-kv-scale")
@pytest.mark.parametrize("lengths", [([20], None), ([20], [20])], ids=["decode", "prefill"])
def test_scales_given_as_numbers_are_applied(lengths):
    paged = batch(*lengths)
    paged.query, paged.k_scale, paged.v_scale = paged.query / 8, 0.25, 2.0
    paged.check()


@pytest.mark.fault(kind="stale-slot")
@pytest.mark.parametrize("query_lens", [None, [17]], ids=["decode", "prefill"])
def test_nan_in_the_unused_slots_of_a_page_gives_the_bits_of_zeros_there(query_lens):
    paged = batch([17], query_lens)
    with_nan = paged.check()
    for cache in (paged.key_cache, paged.value_cache):
        cache.view(torch.uint8).masked_fill_(cache.float().isnan(), 0)
    assert paged.run().equal(with_nan)


@pytest.mark.fault(kind="padding-entry")
def test_a_query_with_no_key_and_a_token_of_no_sequence_give_zero():
    assert not batch([5, 0]).check()[1].any()
    paged = batch([3, 0, 9], [20, 2, 12])
    paged.cu_query_lens[-1] = 24
    out = paged.check()
    assert not out[:17].any() and not out[20:22].any() and not out[24:].any()


@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_a_lone_sequence_may_own_few_of_the_tokens(tokens):
    paged = batch([30], [20])
    paged.cu_query_lens[-1] = tokens
    assert not paged.check()[tokens:].any()


def test_pages_that_the_window_has_left_are_not_read():
    paged = batch([100, 100], [1, 20])
    expected = paged.exact(window=10)
    paged.key_cache.view(torch.uint8)[paged.block_tables[:, 4].long(), :7] = 0x7F
    paged.block_tables[:, :4] = -1
    assert_attention_close(paged.run(window=10), expected)


def test_nan_in_one_sequence_stays_there():
    paged = batch([20, 20, 20], [1, 12, 1])
    expected = paged.exact()
    paged.value_cache.view(torch.uint8)[paged.block_tables[1, 0].long(), 0] = 0x7F
    paged.query[0] = NAN
    out = paged.run()
    assert out[:13].isnan().all()
    assert_attention_close(out[13:], expected[13:])


@pytest.mark.parametrize("query_lens", [None, [1, 12]], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_tables", -1),
        ("block_tables", 8),
        ("block_tables", 2**32),
        ("kv_lens", -3),
        ("kv_lens", 2**32 + 5),
    ],
)
def test_an_index_out_of_range_raises_or_gives_nan(attention, query_lens, name, value):
    paged = batch([40, 40], query_lens)
    expected, indices = paged.exact(), getattr(paged, name).long()
    indices[(1,) * indices.ndim] = value
    if attention == "reference":
        with pytest.raises(ValueError, match=rf"{name}\[1\].* {value}"):
            paged.run(**{name: indices})
    else:
        out = paged.run(**{name: indices})
        assert out[1:].isnan().all()
        assert_attention_close(out[:1], expected[:1])


@pytest.mark.parametrize("starts", [[0, 3, 2, 5], [0, 2, 4, 9], [0, 1, -1, 5]])
def test_bad_query_starts_raise_or_give_nan(attention, starts):
    paged = batch([9, 9, 9], [2, 2, 1])
    if attention == "reference":
        with pytest.raises(ValueError, match="must rise from 0"):
            paged.run(cu_query_lens=indices(starts))
    else:
        assert paged.run(cu_query_lens=indices(starts))[4].isnan().all()


@pytest.mark.fault(kind="empty-batch")
def test_empty_batches_give_empty_results():
    paged = batch([4], [0])
    assert paged.run().shape == (0, 4, 64)
    nothing = {"block_tables": paged.block_tables[:0], "kv_lens": indices([])}
    assert paged.run(cu_query_lens=starts_of([]), **nothing).shape == (0, 4, 64)


@pytest.fixture(params=["gfx942", "gfx950"])
def fp8_products(request):
    with (
        lowprec.testing.pretend(request.param) as target,
        lowprec.override(vllm_rocm_fp8_mfma_page_attn=True),
    ):
        yield target.fp8_dtype


def one_strong_key(fp8_dtype):
    paged = batch([4096], heads=1, kv_heads=1, fp8_dtype=fp8_dtype)
    keys = torch.zeros(paged.key_cache.shape, device=DEVICE)
    keys[paged.block_tables[0, 3].long(), 5, 0, 0] = 8
    paged.key_cache, paged.value_cache = keys.to(fp8_dtype), torch.ones_like(keys).to(fp8_dtype)
    out = paged.run(query=torch.ones_like(paged.query), k_scale=1.0, v_scale=1.0, softmax_scale=1.0)
    return out.float()


@pytest.mark.fault(kind="vanishing-weights")
def test_small_probabilities_all_count():
    assert (one_strong_key(FN) == 1).all()


@pytest.mark.fault(kind="vanishing-weights")
@pytest.mark.amd
@on_own_kernels
def test_small_probabilities_all_count_in_fp8_products(fp8_products):
    assert (one_strong_key(fp8_products) == 1).all()


@pytest.mark.amd
@on_own_kernels
@pytest.mark.parametrize("lengths", [([1, 17, 150], None), ([45, 6], [18, 1])], ids=["decode", "mixed"])
def test_the_fp8_products_flag_trades_accuracy(fp8_products, lengths):
    paged = batch(*lengths, fp8_dtype=fp8_products)
    rough = paged.check(FP8_ATTENTION_ERROR)
    with lowprec.override(vllm_rocm_fp8_mfma_page_attn=False):
        assert not paged.check().equal(rough)


@on_own_kernels
@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx90a", marks=pytest.mark.amd)])
def test_the_fp8_products_flag_does_nothing_without_amds_fp8_unit(arch):
    paged = batch([20])
    expected = paged.run()
    with lowprec.testing.pretend(arch), lowprec.override(vllm_rocm_fp8_mfma_page_attn=True):
        assert paged.run().equal(expected)
