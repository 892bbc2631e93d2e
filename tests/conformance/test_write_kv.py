import contextlib

import pytest
import torch

import lowprec
from tests.helpers.paged import indices
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    INF,
    NAN,
    cpu_reference,
    gaussian,
    raw,
    uneven,
)

pytestmark = pytest.mark.usefixtures("kv_writer")
UNTOUCHED = 0x55


def caches(*shape, dtype=FN):
    return torch.full((2, *shape), UNTOUCHED, dtype=torch.uint8, device=DEVICE).view(dtype)


def expected_bytes(x, cache, slots, scale):
    scale = torch.as_tensor(scale).reshape(-1, 1).expand(*x.shape[:2], 1)
    codes = cpu_reference(x, "fp8_token", scale=scale, fp8_dtype=cache.dtype).data.view(torch.uint8)
    flat = torch.full(cache.shape, UNTOUCHED, dtype=torch.uint8).flatten(0, 1)
    for token, slot in enumerate(slots):
        if 0 <= slot < len(flat):
            flat[slot] = codes[token]
    return flat.flatten()


@pytest.mark.fault(kind="padding-entry")
@pytest.mark.parametrize(
    ("heads", "size", "page", "dtype", "fp8_dtype"),
    [(8, 128, 16, BF16, FN), (3, 96, 5, FP16, FNUZ), (1, 64, 1, FP32, FN), (5, 256, 7, BF16, FNUZ)],
)
def test_slots_get_the_bytes_of_quantize_and_nothing_else_changes(heads, size, page, dtype, fp8_dtype):
    key, value = (uneven(6, heads, size, dtype=dtype) for _ in range(2))
    key[0, 0, :5] = torch.tensor([NAN, INF, -INF, 6e4, -1e-7])
    keys, values = caches(9, page, heads, size, dtype=fp8_dtype)
    slots, k_scale = [9 * page - 1, 0, -1, 3, page + 4, -1], 0.01 + torch.rand(heads, device=DEVICE) / 10
    lowprec.write_kv(key, value, keys, values, indices(slots, torch.int64), k_scale=k_scale, v_scale=0.3)
    assert raw(keys).equal(expected_bytes(key, keys, slots, k_scale))
    assert raw(values).equal(expected_bytes(value, values, slots, 0.3))


def test_inputs_and_caches_may_have_any_strides():
    qkv, slots = gaussian(3, 4, 2, 128), [5, 17, 2]
    key, value = qkv[:, 1, :, ::2], qkv[:, 3, :, 1:65]
    keys = caches(3, 2, 8, 64)[0].transpose(1, 2)
    values = caches(3, 2, 64, 8)[0].permute(0, 3, 1, 2)
    lowprec.write_kv(key, value, keys, values, indices(slots).repeat_interleave(2)[::2])
    assert raw(keys.view(torch.uint8)).equal(expected_bytes(key, keys, slots, 1.0))
    assert raw(values.view(torch.uint8)).equal(expected_bytes(value, values, slots, 1.0))


@pytest.mark.parametrize("slot", [8, 2**32 + 1, -2, -(2**32) + 1])
def test_a_slot_out_of_range_writes_nowhere(slot):
    guarded, x = caches(4, 4, 1, 64), gaussian(1, 1, 64)
    with contextlib.suppress(ValueError):
        lowprec.write_kv(x, x, guarded[0, 1:3], guarded[1, 1:3], indices([slot], torch.int64))
    assert (raw(guarded) == UNTOUCHED).all()


@pytest.mark.fault(kind="empty-batch")
def test_no_tokens_change_nothing():
    pair, x = caches(1, 4, 1, 64), gaussian(0, 1, 64)
    lowprec.write_kv(x, x, *pair, indices([]))
    assert (raw(pair) == UNTOUCHED).all()


@pytest.mark.fault(kind="double-rounding")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ], ids=str)
def test_every_16_bit_pattern_is_rounded_once(dtype, fp8_dtype):
    x = torch.arange(65536).to(torch.int16).view(FP16 if dtype == FP16 else BF16).to(dtype)
    # In float32, one step past each pattern is past its tie, by less than float16 can hold.
    x = (x.nextafter(2 * x) if dtype == FP32 else x).view(32, 8, 256).to(DEVICE)
    keys, values = caches(2, 16, 8, 256, dtype=fp8_dtype)
    lowprec.write_kv(x, x, keys, values, indices(range(32)))
    assert raw(keys).equal(expected_bytes(x, keys, range(32), 1.0))
