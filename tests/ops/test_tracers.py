"""Tracers, transforms and lazy views give the right result or raise. None may miss a bare launch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import lowprec
from tests.helpers.paged import batch
from tests.helpers.support import BF16, DEVICE, FP32, needs_triton, raw, uneven


@pytest.fixture(autouse=True)
def _on_our_kernels():
    """`reference` is plain torch, which every tracer sees."""
    interpreted = DEVICE == "cpu" and not needs_triton.args[0]
    with lowprec.override(lowprec_backend="triton" if interpreted else "auto"):
        yield


def _layer():
    plain = torch.nn.Linear(128, 16, bias=False, device=DEVICE, dtype=BF16)
    return lowprec.nn.Linear.from_linear(plain, "nvfp4_w4a16")


def _linear():
    w = lowprec.quantize(uneven(16, 128), "fp8_token")
    return lambda x: lowprec.linear(x, w, activations="fp8_token")


def _attention():
    paged = batch([20, 5])
    rest = (paged.key_cache, paged.value_cache, paged.block_tables, paged.kv_lens)
    return lambda x: lowprec.paged_attention(x.reshape(2, 4, 64), *rest).view(x.shape)


def _quantize():
    return lambda x: lowprec.quantize(x, "nvfp4").dequantize()


def _write_kv():
    slots = torch.arange(2, device=DEVICE)

    def write(x):
        keys, values = (x.new_zeros(1, 2, 4, 64, dtype=torch.float8_e4m3fn) for _ in range(2))
        lowprec.write_kv(x.reshape(2, 4, 64), x.reshape(2, 4, 64), keys, values, slots)
        return keys.float()

    return write


DIFFERENTIABLE = [_layer, _linear, _attention]
every_call = pytest.mark.parametrize("make", [*DIFFERENTIABLE, _quantize, _write_kv])


@every_call
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=["real", "pre_dispatch"])
def test_a_graph_from_make_fx_holds_the_kernel(make, options):
    call, (x, other) = make(), uneven(2, 4, 128)
    for _ in range(3):
        call(x)
    assert torch.equal(make_fx(lambda x: call(x), **options)(x)(other), call(other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("make", [_layer, _linear])
def test_a_graph_from_jit_trace_holds_the_kernel(make):
    call, (x, other) = make(), uneven(2, 4, 128)
    assert torch.equal(torch.jit.trace(call, x)(other), call(other))


def test_an_exported_layer_can_still_be_trained_through():
    layer, x = _layer(), uneven(4, 128)
    exported = torch.export.export(layer, (x,), strict=True).module()
    gradients = [torch.autograd.grad(call(x.requires_grad_()).sum(), x)[0] for call in (layer, exported)]
    assert torch.equal(*gradients)


@every_call
def test_a_lazy_negation_keeps_its_sign(make):
    call, x = make(), uneven(4, 128, dtype=FP32)
    call(x)
    assert torch.equal(call(torch._neg_view(x)), call(-x))
    assert torch.equal(call(torch.complex(x, x).conj().imag), call(-x))


def test_a_lazy_bias_and_a_lazy_scale_keep_their_signs():
    x, bias = uneven(4, 128), uneven(1, 128)[0]
    w, scale = lowprec.quantize(uneven(128, 128), "fp8_tensor"), torch.tensor(0.1, device=DEVICE)
    lazy = lowprec.linear(x, w, torch._neg_view(-bias), "fp8_tensor", torch._neg_view(-scale))
    assert torch.equal(lazy, lowprec.linear(x, w, bias, "fp8_tensor", scale))
    codes = [raw(lowprec.quantize(x, "fp8_tensor", scale=s).data) for s in (torch._neg_view(-scale), scale)]
    assert torch.equal(*codes)


def test_a_lazy_zero_is_zero():
    assert not _layer()(torch._efficientzerotensor((4, 128), dtype=BF16, device=DEVICE)).any()


@pytest.mark.parametrize("make", DIFFERENTIABLE)
def test_forward_mode_ad_raises_in_place_of_dropping_the_tangent(make):
    call, (x, tangent) = make(), uneven(2, 4, 128)
    expected, graph = call(x), make_fx(lambda x: call(x))(x)
    with forward_ad.dual_level():
        assert torch.equal(call(x), expected)
        for each in (call, graph):
            with pytest.raises(lowprec.LowprecError, match="Forward-mode"):
                each(forward_ad.make_dual(x, tangent))
    with pytest.raises(lowprec.LowprecError, match="Forward-mode"):
        torch.func.jvp(call, (x,), (tangent,))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_gives_each_samples_result_and_gradient():
    layer, x = _layer(), uneven(2, 4, 128).requires_grad_()
    mapped, looped = torch.vmap(layer)(x), torch.stack([layer(each) for each in x])
    assert torch.equal(mapped, looped)
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (mapped, looped)))
