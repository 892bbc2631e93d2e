"""Every quantizer writes the tiled layouts itself, padding and all, and every dequantizer reads them."""

import pytest
import torch

import lowprec
from tests.helpers.support import (
    DEVICE,
    NAN,
    assert_same_bytes,
    assert_same_values,
    cpu_reference,
    every_tiled_layout,
    float64,
    uneven,
)

pytestmark = [pytest.mark.nvidia, every_tiled_layout]


@pytest.fixture
def dirty_memory(monkeypatch):
    """New tensors start full of 0x7F, the NaN scale."""
    new_empty = torch.Tensor.new_empty

    def dirty(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        tensor.view(-1).view(torch.uint8).fill_(0x7F)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)


@pytest.mark.fault(kind="scale-padding")
@pytest.mark.usefixtures("quantizer", "dirty_memory")
@pytest.mark.parametrize(
    "shape",
    [
        (1, 48),
        (129, 80),
        (90, 48),
        (150, 80),
        (128, 64),
        (3, 5, 272),
        (32,),
        (0, 48),
        pytest.param((64, 7152), marks=pytest.mark.gpu),
        pytest.param((255, 2064), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_byte_is_written(layout, shape):
    x = uneven(*shape)
    x.view(-1)[7:8] = NAN
    q = lowprec.quantize(x, "nvfp4", layout=layout)
    assert_same_bytes(q, cpu_reference(x, "nvfp4", layout=layout))
    assert_same_bytes(q.with_layout("linear"), cpu_reference(x, "nvfp4"))


@pytest.mark.fault(kind="scale-padding")
@pytest.mark.usefixtures("dequantizer")
@pytest.mark.parametrize("shape", [(150, 80), (3, 5, 272)], ids=str)
def test_values_do_not_depend_on_the_layout_or_its_padding(layout, shape):
    q = lowprec.quantize(uneven(*shape), "nvfp4")
    tiled = q.with_layout(layout)
    padding = (
        lowprec.quantize(torch.ones(shape, device=DEVICE), "nvfp4", layout=layout).scale.view(torch.uint8)
        == 0
    )
    tiled.scale.view(torch.uint8)[padding] = 0x7F
    assert_same_values(tiled.dequantize(), float64(q).float())
