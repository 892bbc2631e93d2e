"""Empty tensors give results of the right shape. No backend is handed one."""

import pytest
import torch

import lowprec
from tests.helpers.support import every_format, every_recipe, every_tiled_layout, gaussian, operands

pytestmark = pytest.mark.fault(kind="empty-batch")


@every_format
@pytest.mark.parametrize("shape", [(0, 128), (0, 3, 128), (3, 0, 128), (3, 0)], ids=str)
def test_an_empty_tensor_gives_empty_parts(format, shape):
    q = lowprec.quantize(gaussian(*shape), format)
    assert q.shape == q.dequantize().shape == shape


@every_tiled_layout
def test_no_rows_need_no_tile_of_scales(layout):
    q = lowprec.quantize(gaussian(0, 48), "nvfp4", layout=layout)
    assert (q.scale.numel(), q.with_layout("linear").shape) == (0, (0, 48))


@every_format
def test_an_empty_batch_of_gates_gives_half_the_width(format):
    assert lowprec.silu_mul_quantize(gaussian(0, 256), format).shape == (0, 128)


@every_recipe
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((0, 128), (16, 128)),
        ((2, 0, 128), (16, 128)),
        ((3, 128), (0, 128)),
        ((3, 0), (16, 0)),
        ((0, 3, 128), (0, 16, 128)),
    ],
    ids=str,
)
def test_empty_operands_give_the_right_shape(recipe, x_shape, w_shape):
    bias = gaussian(w_shape[-2])
    out = lowprec.scaled_mm(*operands(recipe, gaussian(*x_shape), gaussian(*w_shape)), bias)
    assert torch.equal(out, bias.expand(*x_shape[:-1], w_shape[-2]))
