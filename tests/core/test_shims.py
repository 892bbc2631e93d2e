"""The private names of torch that lowprec leans on still mean what they did."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import lowprec
from lowprec import torch_shims
from tests.helpers.support import DEVICE


@pytest.mark.parametrize(
    "context", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu"), forward_ad.dual_level]
)
def test_a_mode_is_noticed_while_it_is_on(context):
    with context():
        assert torch_shims.is_watched()
    assert not torch_shims.is_watched()


def test_a_transform_is_noticed():
    assert torch.vmap(lambda x: x + torch_shims.is_watched())(torch.zeros(1)).item() == 1


def test_the_guard_passes_like_tensors_and_no_others():
    x = torch.ones(4, 4)
    fits = torch_shims.tensor_guard([x])
    others = (
        x[:3],
        x.t(),
        x.half(),
        x.to("meta"),
        torch._neg_view(x),
        x.clone().requires_grad_(),
        x.to_sparse(),
    )
    assert fits(torch.zeros(4, 4)) and not any(map(fits, others))
    assert torch_shims.tensor_guard([x, x]) is None


@pytest.mark.parametrize("operator", ["gemm", "quantize", "rms_norm_quantize"])
def test_a_compiled_call_does_not_enter_the_dispatcher(operator):
    w, x = lowprec.quantize(torch.randn(16, 32), "fp8_token"), torch.randn(4, 32)
    call = {
        "gemm": lambda x: lowprec.linear(x, w),
        "quantize": lambda x: lowprec.silu_mul_quantize(x, "fp8_token").scale,
        "rms_norm_quantize": lambda x: lowprec.rms_norm_quantize(x, x[0], "fp8_token", eps=0.1).scale,
    }[operator]
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert compiled(x).equal(call(x))
    for function, tensor, enters in ((compiled, x, False), (call, torch._neg_view(x), True)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function(tensor)
        assert any(event.name == f"lowprec::{operator}" for event in profile.events()) == enters


@pytest.mark.parametrize(
    "named",
    [
        {"searches": False, "scale_rule": "floor", "activation": "gelu"},
        {"activation": "gelu", "scale_rule": "floor", "searches": False},
        {"scale_rule": "floor", "activation": "gelu"},
    ],
)
def test_named_arguments_keep_their_meaning_past_the_dispatcher(named):
    x = torch.randn(64, 256)
    expected = lowprec.gelu_mul_quantize(x, "mxfp4", scale_rule="floor")
    data, _ = torch.ops.lowprec.quantize.default(x, None, "mxfp4", "linear", None, None, True, **named)
    assert data.equal(expected.data)


def test_autocast_is_noticed():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch_shims.is_any_autocast_on()
    assert not torch_shims.is_any_autocast_on()


def test_the_allocator_gives_new_tensors_of_the_examples_form():
    like = torch.empty(3, 5, dtype=torch.float16, device="meta").t()
    allocate = torch_shims.allocator(like, torch.device(DEVICE))
    first, second = allocate(), allocate()
    assert (first.shape, first.stride(), first.dtype, first.device.type) == (
        (5, 3),
        (1, 5),
        like.dtype,
        DEVICE,
    )
    assert first.data_ptr() != second.data_ptr()
    assert callable(torch._C._dynamo.guards._empty_strided_cuda)
