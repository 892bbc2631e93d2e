"""Arguments as vLLM and SGLang really pass them are read rightly, or refused."""

import pytest
import torch

from lowprec import compat
from lowprec.errors import ArgumentError
from tests.helpers.paged import indices
from tests.helpers.support import BF16, DEVICE, FN, FP16, gaussian

E8M0 = torch.float8_e8m0fnu


@pytest.mark.parametrize(("per_token", "shape"), [(True, (4, 1)), (False, (1,))])
def test_sglangs_fourth_argument_asks_for_a_scale_for_each_token(per_token, shape):
    assert compat.scaled_fp8_quant(gaussian(4, 256), None, None, per_token)[1].shape == shape


@pytest.mark.parametrize(
    ("arguments", "options", "strides"),
    [
        ((True,), {}, (1, 3)),
        ((True, True, False), {}, (1, 4)),
        ((False, True), {}, (2, 1)),
        ((FN, True, True, False), {}, (1, 4)),
        ((), {"column_major_scales": True, "scale_tma_aligned": True, "scale_ue8m0": False}, (1, 4)),
    ],
    ids=str,
)
def test_sglangs_group_quantizer_gets_the_strides_that_it_asks_for(arguments, options, strides):
    _, scale = compat.per_token_group_quant_fp8(gaussian(3, 256), 128, 1e-10, *arguments, **options)
    assert scale.stride() == strides


@pytest.mark.parametrize(
    ("arguments", "options"),
    [((True, True, True), {}), ((FN, True, True, True), {}), ((), {"scale_ue8m0": True})],
)
def test_sglangs_packed_scales_are_refused(arguments, options):
    with pytest.raises(ArgumentError, match="scale_ue8m0"):
        compat.per_token_group_quant_fp8(gaussian(3, 256), 128, 1e-10, *arguments, **options)


def test_a_buffer_in_the_place_that_older_vllm_had_for_it_is_refused():
    x = gaussian(3, 256)
    with pytest.raises(ArgumentError, match="out_q="):
        compat.per_token_group_quant_fp8(x, 128, 1e-10, None, False, x.to(FN))


def test_attention_refuses_other_libraries_eighth_argument_and_takes_none_for_no_window():
    x, starts = gaussian(4, 2, 64), indices([0, 4])
    arguments = (x, x, x, starts, starts, 4, 4)
    for eighth in (indices([2]), 0.1):
        with pytest.raises(ArgumentError, match="AITER's order"):
            compat.flash_attn_varlen_func(*arguments, eighth)
    plain = compat.flash_attn_varlen_func(*arguments)
    assert torch.equal(compat.flash_attn_varlen_func(*arguments, window_size=None), plain)


@pytest.mark.parametrize(
    ("dtype", "name", "other"), [(BF16, "bfloat16", "float16"), (FP16, "float16", "bfloat16")]
)
def test_a_16_bit_cache_may_be_named_by_its_type(dtype, name, other):
    x = gaussian(4, 2, 64, dtype=dtype)
    caches = x.new_zeros(2, 1, 4, 2, 64)
    compat.reshape_and_cache_flash(x, x, *caches, indices(range(4)), name, 1.0, 1.0)
    assert (caches == x).all()
    with pytest.raises(ArgumentError, match=f"kv_cache_dtype is '{other}'"):
        compat.reshape_and_cache_flash(x, x, *caches, indices(range(4)), other, 1.0, 1.0)


def test_a_scale_for_each_head_takes_an_empty_batch():
    codes, _ = compat.scaled_fp8_quant(gaussian(0, 256), torch.ones(2, device=DEVICE), group_shape=(-1, 128))
    assert codes.shape == (0, 256)


def test_e8m0_scales_are_doubled_for_fnuz_and_their_bare_bytes_refused():
    weight = gaussian(128, 256).to(FN)
    scale = torch.tensor([[0.25, 2.0]], device=DEVICE).to(E8M0)
    _, doubled, _ = compat.normalize_e4m3fn_to_e4m3fnuz(weight, scale)
    assert (doubled.dtype, doubled.float().tolist()) == (E8M0, [[0.5, 4.0]])
    with pytest.raises(ArgumentError, match="float8_e8m0fnu"):
        compat.normalize_e4m3fn_to_e4m3fnuz(weight, scale.view(torch.uint8))
