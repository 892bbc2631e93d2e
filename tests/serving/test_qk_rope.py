"""The kernel before Qwen3's attention, against float64 and FlashAttention's own write to its cache."""

from types import SimpleNamespace

import pytest
import torch

from lowprec.errors import UnsupportedError
from tests.helpers.support import BF16, DEVICE, FP16
from tests.serving.engines import ON_CPU

EPS = 1e-3
PAGES, PAGE_SIZE, POSITIONS = 5, 48, 300
# The last two tokens have no slot.
SLOTS = [PAGES * PAGE_SIZE - 1, 0, -1, PAGE_SIZE, 101]
TOKENS = len(SLOTS) + 2


def by_heads(*shape, **options):
    return torch.randn(shape, **options)


def by_slots(pages, heads, slots, width, **options):
    return torch.randn(pages, slots, heads, width, **options).transpose(1, 2)


def among_layers(pages, *page, **options):
    return torch.randn(pages, 3, *page, **options)[:, 1]


def arguments(heads=4, kv_heads=2, size=32, dtype=BF16, layout=by_heads):
    torch.manual_seed(0)
    options = {"dtype": dtype, "device": DEVICE}
    magnitudes = 10 ** (3 * torch.rand(TOKENS, heads + 2 * kv_heads, 1, device=DEVICE) - 2)
    angles = 7 * torch.rand(POSITIONS, size // 2, device=DEVICE)
    return {
        "qkv": (magnitudes * torch.randn(*magnitudes.shape[:2], size, **options)).to(dtype).flatten(1),
        "q_weight": torch.randn(size, **options),
        "k_weight": torch.randn(size, **options),
        "table": torch.cat([angles.cos(), angles.sin()], 1).to(dtype),
        "positions": torch.tensor([9, 0, POSITIONS - 1, 5, 5, 77, 1, 2], device=DEVICE)[1:],
        "cache": layout(PAGES, kv_heads, PAGE_SIZE, 2 * size, **options),
        "slots": torch.tensor([7, *SLOTS], device=DEVICE)[1:],
    }


def run(heads, given):
    from lowprec.integrations.vllm import qk_rope

    bound = qk_rope.bind((heads, EPS), *given.values())
    first, second = (bound(*given.values()) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    return second


def exact(x, weight, given):
    x = x.double()
    x = x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.double()
    turns = torch.complex(*given["table"][given["positions"], None].double().chunk(2, -1))
    turned = torch.complex(*x.chunk(2, -1)) * turns
    return torch.cat([turned.real, turned.imag], -1)


def assert_rounded_once(actual, expected):
    rounding = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), expected, rtol=rounding, atol=2e-6)


def written_by_vllm(key, value, cache, slots, monkeypatch):
    from vllm.v1.attention.backends import flash_attn

    def write(key, value, keys, values, slots, *unused):
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                place = divmod(slot, keys.shape[1])
                keys[place], values[place] = key[token], value[token]

    if ON_CPU:
        monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", write, raising=False)
    one = torch.ones((), device=DEVICE)
    backend = SimpleNamespace(attn_type="decoder", head_size=key.shape[-1], kv_cache_dtype="auto")
    layer = SimpleNamespace(_k_scale=one, _v_scale=one)
    flash_attn.FlashAttentionImpl.do_kv_cache_update(backend, layer, key, value, cache, slots)
    return cache


@pytest.mark.parametrize("layout", [by_heads, by_slots, among_layers])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"), [(32, 8, 128, BF16), (5, 1, 64, FP16), (2, 2, 256, BF16)]
)
def test_it_rounds_once_and_writes_where_flash_attention_would(
    heads, kv_heads, size, dtype, layout, monkeypatch
):
    given = arguments(heads, kv_heads, size, dtype, layout)
    qkv, cache, slots = given["qkv"].clone(), given["cache"].clone(), given["slots"]
    q, k, v = qkv.view(TOKENS, -1, size).split([heads, kv_heads, kv_heads], 1)
    assert_rounded_once(run(heads, given), exact(q, given["q_weight"], given))
    assert given["qkv"].equal(qkv)

    is_real = slots >= 0
    keys = given["cache"][slots // PAGE_SIZE, :, slots % PAGE_SIZE, :size]
    assert_rounded_once(keys[is_real], exact(k, given["k_weight"], given)[: len(slots)][is_real])
    assert given["cache"].equal(written_by_vllm(keys, v, cache, slots, monkeypatch))


def test_with_no_cache_it_gives_the_same_queries():
    given = arguments()
    assert run(4, given | {"cache": None, "slots": None}).equal(run(4, given))


def test_a_nan_stays_in_its_head_and_a_position_outside_the_table_gives_nan():
    given = arguments()
    given["qkv"][0, 32] = torch.nan
    given["positions"][1:3] = torch.tensor([POSITIONS, -1])
    expected = torch.zeros(TOKENS, 4, 32, dtype=torch.bool, device=DEVICE)
    expected[0, 1] = expected[1:3] = True
    assert run(4, given).isnan().equal(expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cache", lambda cache: cache.view(torch.uint8), "KV cache is torch.uint8"),
        ("cache", lambda cache: cache.transpose(1, 2), r"KV cache is .* \(5, 48, 2, 64\)"),
        ("cache", lambda cache: cache.mT.contiguous().mT, "KV cache is .* with strides"),
        ("qkv", lambda qkv: qkv.T.contiguous().T, "contiguous tensors"),
        ("positions", lambda positions: positions.repeat(3, 1), "a position a token"),
    ],
)
def test_another_layout_is_refused(name, change, message):
    given = arguments()
    with pytest.raises(UnsupportedError, match=message):
        run(4, given | {name: change(given[name])})


@pytest.mark.skipif(ON_CPU, reason="the interpreter compiles nothing")
def test_the_run_without_a_cache_compiles_all_that_requests_need(monkeypatch):
    import triton

    given = arguments(heads=6)
    run(6, given | {"cache": None, "slots": None, "positions": given["positions"].clone()})
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(1))
    for layout in (by_heads, by_slots):
        given = arguments(heads=6, layout=layout)
        run(6, given)
        run(6, given | {name: given[name][:1] for name in ("qkv", "positions", "slots")})
    assert not compiled
    run(7, arguments(heads=7))
    assert compiled
