"""A decode step starts its compiled kernels directly, on each call's own tensors."""

import ctypes
import gc
import weakref

import pytest
import torch
from torch.utils._pytree import tree_map_only

import lowprec
from lowprec.interfaces import Cache, Sequences
from lowprec.ops import attention, attention_step
from lowprec.ops.attention_problems import Options
from tests.helpers.paged import batch, indices
from tests.helpers.support import DEVICE, gaussian, needs_triton, raw
from tests.kv_cache.support import attentive, generate, tokens

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore:`past_key_values`")]


class Interpreted:
    """Stands for a compiled kernel: it takes every argument in order, and a tensor by its address."""

    def __init__(self, kernel, named):
        self.kernel = kernel
        self.like = [
            tree_map_only(
                torch.Tensor,
                lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
                named.get(name),
            )
            for name in kernel.arg_names
        ]

    def starter(self, grid):
        def retyped(like, value):
            if isinstance(like, tuple):
                return like._make(map(retyped, like, value))
            if not isinstance(like, torch.Tensor):
                return value
            size = like.untyped_storage().nbytes()
            memory = torch.frombuffer((ctypes.c_char * size).from_address(value), dtype=like.dtype)
            return memory.as_strided(like.shape, like.stride())

        assert self.kernel.arg_names[-1] == "SM"
        return lambda *arguments: self.kernel[grid](*map(retyped, self.like, arguments[:-1]), 0)


@pytest.fixture
def through_jit(monkeypatch):
    """The kernels that went through Triton's JIT."""
    from lowprec.backends.triton.attention import launches

    kernels, launch = [], launches.launch

    def counted(kernel, *arguments, **named):
        kernels.append(kernel)
        return launch(kernel, *arguments, **named) or Interpreted(kernel, named)

    monkeypatch.setattr(launches, "launch", counted)
    if DEVICE == "cpu":
        monkeypatch.setattr(launches, "starter", Interpreted.starter)
    with lowprec.override(lowprec_backend="triton"):
        yield kernels


def step(kv_len, view=lambda x: x, size=1, **options):
    paged = batch([260], heads=2, kv_heads=1, head_size=32, value_size=48)
    cache = Cache(paged.key_cache, paged.value_cache, paged.k_scale, paged.v_scale)
    new = [view(size * gaussian(1, 1, width)) for width in (32, 48)]
    page = paged.block_tables[:, (kv_len - 1) // 16].long()
    sequences = Sequences(paged.block_tables, indices([kv_len]), None)
    return (
        paged.query,
        *new,
        cache,
        page * 16 + (kv_len - 1) % 16,
        sequences,
        Options(0.2, True, None, **options),
    )


def assert_as_in_two_calls(arguments, grows_scales, through_jit):
    query, key, value, cache, slots, sequences, options = arguments
    twin = Cache(*(part.clone() for part in cache))
    out = attention_step.decode(*arguments, grows_scales)
    launched = len(through_jit)
    attention.append(key, value, twin, slots, grows_scales)
    assert out.equal(attention.attend(query, twin, sequences, options))
    assert all(raw(ours).equal(raw(theirs)) for ours, theirs in zip(cache, twin, strict=True))
    through_jit.clear()
    return launched


@pytest.mark.parametrize("grows_scales", [True, False])
def test_a_later_step_passes_the_jit_by_and_has_the_same_bytes(through_jit, grows_scales):
    first, second = (
        step(kv_len, size=size, sinks=gaussian(2), softcap=3.0) for kv_len, size in ((9, 1), (258, 100))
    )
    assert assert_as_in_two_calls(first, grows_scales, through_jit) > 0
    assert assert_as_in_two_calls(second, grows_scales, through_jit) == 0


def test_other_options_and_tensors_that_need_a_copy_do_not_take_a_bound_step(through_jit):
    def spaced(x):
        return x.repeat_interleave(2, -1)[..., ::2]

    for arguments in (step(5), step(5, softcap=0.5), step(5, view=spaced), step(6, view=spaced)):
        assert assert_as_in_two_calls(arguments, True, through_jit) > 0


def test_a_bound_step_keeps_no_tensor_alive(through_jit):
    arguments = step(5)
    out = attention_step.decode(*arguments, True)
    storages = [weakref.ref(each.untyped_storage()) for each in (out, arguments[0], *arguments[3])]
    del arguments, out
    gc.collect()
    assert not any(storage() for storage in storages)


def test_generate_binds_once_for_all_its_tokens(through_jit):
    model, prompt = attentive(), tokens(1, 3)
    generate(model, prompt, max_new_tokens=2, min_new_tokens=2)
    through_jit.clear()
    generate(model, prompt, max_new_tokens=1, min_new_tokens=1)
    of_a_prefill = len(through_jit)
    generate(model, prompt, max_new_tokens=4, min_new_tokens=4)
    assert len(through_jit) == 2 * of_a_prefill
