"""vLLM's cache functions and AITER's attention function."""

import pytest
import torch

import lowprec
from lowprec import compat
from lowprec.accuracy.paged import log_sums_close
from tests.helpers.paged import assert_attention_close, batch, exact_attention, indices, starts_of
from tests.helpers.support import BF16, DEVICE, FN, FNUZ, FP16, FP32, NAN, gaussian, needs_triton, raw

QUERY_LENS, KV_LENS = [20, 0, 1, 5], [70, 3, 64, 5]


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", FNUZ), ("sm_90", FN)])
def test_a_uint8_cache_holds_the_chips_fp8_type(arch, dtype):
    key, value, slots = gaussian(4, 2, 64), gaussian(4, 2, 64), indices([3, -1, 9], torch.int64)
    ours, theirs = torch.zeros(2, 2, 3, 4, 2, 64, dtype=torch.uint8, device=DEVICE)
    with lowprec.testing.pretend(arch):
        compat.reshape_and_cache_flash(
            key, value, *ours, slots, "fp8", torch.tensor(0.25), torch.tensor([2.0])
        )
    lowprec.write_kv(key[:3], value[:3], *theirs.view(dtype), slots, 0.25, 2.0)
    assert ours.equal(theirs) and ours.any()


@pytest.mark.parametrize("slots", [[-1, 7, 0], [-1, -1, -1], [2, 8, -1]])
def test_auto_copies_and_skips_slots_outside_the_cache(slots):
    new, cache = gaussian(2, 3, 2, 64), gaussian(2, 2, 4, 2, 64)
    expected = cache.clone()
    for token, slot in enumerate(slots):
        if 0 <= slot < 8:
            expected[:, slot // 4, slot % 4] = new[:, token]
    compat.reshape_and_cache_flash(*new, *cache, indices(slots), "auto", 9.0, 9.0)
    assert cache.equal(expected)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("fp8_e5m2", torch.uint8, "fp8_e5m2"),
        ("auto", torch.uint8, "pass 'fp8'"),
        ("fp8", BF16, "not torch.bfloat16"),
    ],
)
def test_a_cache_type_that_contradicts_its_name_raises(name, dtype, message):
    cache = torch.zeros(2, 1, 4, 2, 64, dtype=dtype, device=DEVICE)
    with pytest.raises(ValueError, match=message):
        compat.reshape_and_cache_flash(*gaussian(2, 1, 2, 64), *cache, indices([0]), name, 1.0, 1.0)


def shuffled(keys, values):
    (pages, page, heads, size), x = keys.shape, 16 // keys.itemsize
    keys = keys.view(pages, page, heads, size // x, x).permute(0, 2, 3, 1, 4)
    values = values.view(pages, page // x, x, heads, -1).permute(0, 3, 1, 4, 2)
    return [part.reshape(pages, page, heads, -1) for part in (keys, values)]


def gather(paged, layout, dtype=BF16, dequant=True, function=compat.cp_mha_gather_cache):
    """Tokens 3 to 39 of the first sequence, and all of the second."""
    caches, out = (
        (paged.key_cache, paged.value_cache),
        torch.full((2, 60, 2, 64), 7.0, device=DEVICE).to(dtype),
    )
    function(
        *(caches if layout == "NHD" else shuffled(*caches)),
        *(out[0], out[1], paged.block_tables, paged.k_scale, paged.v_scale, starts_of([37, 20])),
        *(indices([0] * 37 + [1] * 20), indices([3, 0]), dequant, layout, 57),
    )
    assert (out[:, 57:].float() == 7).all()
    return out[:, :57].cpu()


def gathered_history(paged):
    return torch.cat((torch.stack(paged.history(0))[:, 3:], torch.stack(paged.history(1))), 1)


@pytest.mark.parametrize("layout", ["NHD", "SHUFFLE"])
@pytest.mark.parametrize(("fp8_dtype", "dtype"), [(FN, BF16), (FNUZ, FP16), (BF16, FP32)])
def test_a_gather_dequantizes_with_each_heads_scale(layout, fp8_dtype, dtype):
    paged = batch([40, 20], fp8_dtype=fp8_dtype)
    assert gather(paged, layout, dtype).equal(gathered_history(paged).float().to(dtype))


@pytest.mark.parametrize("layout", ["NHD", "SHUFFLE"])
@pytest.mark.parametrize("dtype", [FN, BF16])
def test_a_gather_without_dequant_copies(layout, dtype):
    paged = batch([40, 20], fp8_dtype=dtype)
    out, paged.k_scale, paged.v_scale = gather(paged, layout, dtype, dequant=False), 1.0, 1.0
    assert out.double().equal(gathered_history(paged))


def test_a_gather_marks_tokens_on_a_page_out_of_range():
    paged = batch([40, 20])
    paged.block_tables[1, 1] = 999
    assert gather(paged, "NHD").isnan().all(3).all(2).all(0).tolist() == [False] * 53 + [True] * 4


def test_a_gather_names_what_it_cannot_read():
    paged = batch([40, 20])
    with pytest.raises(ValueError, match="Unknown kv_cache_layout 'HND'"):
        gather(paged, "HND")
    with pytest.raises(ValueError, match="key's dtype"):
        gather(paged, "NHD", FN)
    paged.key_cache, paged.value_cache = (
        paged.key_cache.view(torch.uint8),
        paged.value_cache.view(torch.uint8),
    )
    with pytest.raises(ValueError, match="which FP8 type"):
        gather(paged, "NHD")


def varlen(dtype=BF16):
    k, v = gaussian(2, sum(KV_LENS), 2, 64, dtype=dtype)
    tensors = {"q": gaussian(sum(QUERY_LENS), 4, 64, dtype=dtype), "k": k, "v": v}
    starts = {"cu_seqlens_q": starts_of(QUERY_LENS), "cu_seqlens_k": starts_of(KV_LENS)}
    return tensors | starts | {"max_seqlen_q": 1, "max_seqlen_k": 1}


def exact_varlen(call, **options):
    parts = zip(call["q"].split(QUERY_LENS), call["k"].split(KV_LENS), call["v"].split(KV_LENS), strict=True)
    return torch.cat([exact_attention(*sequence, **options) for sequence in parts])


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("reference", FP32), *(pytest.param("triton", dtype, marks=needs_triton) for dtype in (BF16, FP16))],
)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"causal": False}),
        ({"causal": True, "softmax_scale": 0.3, "min_seqlen_q": 9}, {"softmax_scale": 0.3}),
        ({"causal": True, "window_size": (6, -1, 0)}, {"window": 7}),
        ({"window_size": (0, 0)}, {"window": 1}),
    ],
)
def test_varlen_attention_matches_float64_whatever_the_hints(backend, dtype, theirs, ours):
    call = varlen(dtype)
    out = torch.full_like(call["q"], NAN)
    with lowprec.override(lowprec_backend=backend):
        assert compat.flash_attn_varlen_func(**call, **theirs, out=out) is out
    assert_attention_close(out, exact_varlen(call, **ours))


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_triton)])
def test_varlen_attention_takes_a_sink_a_cap_and_narrower_values_and_gives_log_sums_by_head(backend):
    q, k, v, sinks = gaussian(20, 4, 64), gaussian(30, 2, 64), gaussian(30, 2, 40), 3 + gaussian(4)
    options = {"causal": True, "logits_soft_cap": 1.5, "sink_ptr": sinks, "return_lse": True}
    with lowprec.override(lowprec_backend=backend):
        out, lse = compat.flash_attn_varlen_func(q, k, v, starts_of([20]), starts_of([30]), 20, 30, **options)
    expected, expected_lse = exact_attention(q, k, v, sinks=sinks, softcap=1.5, return_lse=True)
    assert_attention_close(out, expected)
    log_sums_close(lse.cpu(), expected_lse.T, 1e-3)


@pytest.mark.parametrize(("name", "dtype"), [("auto", BF16), ("fp8", FN)])
@pytest.mark.parametrize("layout", ["NHD", "SHUFFLE"])
def test_narrower_values_are_cached_and_gathered_again(name, dtype, layout):
    new = [gaussian(3, 2, size).to(FN).to(BF16) for size in (48, 32)]
    caches = [x.new_zeros(2, 16, *x.shape[1:]).to(dtype) for x in new]
    compat.reshape_and_cache_flash(*new, *caches, indices([16, 17, 18]), name, 1.0, 1.0)
    out = [torch.empty_like(x) for x in new]
    places = (starts_of([3]), indices([0] * 3), indices([0]))
    caches = caches if layout == "NHD" else shuffled(*caches)
    compat.cp_mha_gather_cache(*caches, *out, indices([[1]]), 1.0, 1.0, *places, True, layout, 3)
    assert all(map(torch.equal, out, new))


def test_varlen_attention_reads_pages_by_block_table():
    paged = batch(KV_LENS, QUERY_LENS, fp8_dtype=BF16)
    paged.query, paged.k_scale, paged.v_scale = paged.query / 32, 1.0, 1.0
    pages = {
        "q": paged.query,
        "k": paged.key_cache,
        "v": paged.value_cache,
        "block_table": paged.block_tables,
    }
    assert_attention_close(compat.flash_attn_varlen_func(**varlen() | pages, causal=True), paged.exact())


@pytest.mark.parametrize(
    "option",
    [
        {"dropout_p": 0.1},
        {"logits_soft_cap": -30.0},
        {"alibi_slopes": torch.ones(4)},
        {"bias": torch.zeros(1)},
        {"sink_ptr": torch.ones(3, device=DEVICE)},
        {"window_size": (4, 4)},
        {"window_size": (4, 0, 2)},
        {"out": torch.zeros(1, device=DEVICE)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_wrong_or_not_implemented_raises(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        compat.flash_attn_varlen_func(**varlen(), **option)


def test_lengths_past_the_keys_are_not_made_up():
    call = varlen()
    call["cu_seqlens_k"][-1] += 1
    with lowprec.override(lowprec_backend="reference"), pytest.raises(ValueError, match=r"kv_lens\[3\]"):
        compat.flash_attn_varlen_func(**call)


def test_the_three_functions_trace():
    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    call, paged = varlen(), batch([40, 20])
    assert compiled(compat.flash_attn_varlen_func)(**call).equal(compat.flash_attn_varlen_func(**call))
    assert gather(paged, "SHUFFLE", function=compiled(compat.cp_mha_gather_cache)).equal(gather(paged, "NHD"))
    results, new = [], gaussian(2, 1, 2, 64)
    for function in (compat.reshape_and_cache_flash, compiled(compat.reshape_and_cache_flash)):
        caches = [torch.zeros(1, 4, 2, 64, dtype=torch.uint8, device=DEVICE) for _ in range(2)]
        function(*new, *caches, indices([2]), "fp8", 0.5, 2.0)
        results.append(raw(torch.stack(caches)))
    assert results[0].equal(results[1]) and results[0].any()
