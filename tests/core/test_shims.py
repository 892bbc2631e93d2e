"""The private names of torch that lowprec leans on still mean what they did."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from lowprec import torch_shims
from tests.helpers.support import DEVICE


@pytest.mark.parametrize(
    "context", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu"), forward_ad.dual_level]
)
def test_a_mode_is_noticed_while_it_is_on(context):
    with context():
        assert torch_shims.is_intercepted()
    assert not torch_shims.is_intercepted()


def test_a_transform_is_noticed():
    assert torch.vmap(lambda x: x + torch_shims.is_transformed())(torch.zeros(1)).item() == 1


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
