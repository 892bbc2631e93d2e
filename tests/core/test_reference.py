"""The reference backend, which judges the others, against the definitions."""

import pytest
import torch

import lowprec
from tests.helpers import oracle
from tests.helpers.support import (
    assert_rows_close,
    every_recipe,
    exact_product,
    gaussian,
    operands,
    raw,
    uneven,
)


def test_nvfp4_follows_the_formulas():
    x = uneven(32, 256).cpu()
    x[0] *= 1e-5  # subnormal and zero scales
    codes, scales, g = oracle.nvfp4(x.float().numpy())
    q = lowprec.quantize(x, "nvfp4")
    assert q.global_scale.item() == g
    assert raw(q.scale).tolist() == scales
    assert raw(q.data).tolist() == [
        low | high << 4 for low, high in zip(codes[::2], codes[1::2], strict=True)
    ]


@pytest.mark.parametrize(
    ("format", "rows", "columns"),
    [("fp8_tensor", 130, 136), ("fp8_token", 1, 136), ("fp8_group", 1, 128), ("fp8_block", 128, 128)],
)
def test_fp8_follows_the_formulas(format, rows, columns):
    x = uneven(130, 136).cpu()
    q, scales = lowprec.quantize(x, format), []
    for top in range(0, 130, rows):
        for left in range(0, 136, columns):
            part = slice(top, top + rows), slice(left, left + columns)
            codes, scale = oracle.fp8(x[part].float().numpy(), by_reciprocal=format == "fp8_tensor")
            assert raw(q.data[part]).tolist() == codes
            scales.append(scale)
    assert q.scale.flatten().tolist() == scales


@every_recipe
@pytest.mark.parametrize("bias_shape", [(24,), (3, 1, 24)])
def test_a_batched_product_is_one_product_for_each_batch(recipe, bias_shape):
    a, w = operands(recipe, uneven(3, 5, 160), uneven(3, 24, 160))
    bias = gaussian(*bias_shape)
    with lowprec.override(lowprec_backend="reference"):
        assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias))


def test_autocast_does_not_reach_inside_a_product():
    x, w = operands("nvfp4_w4a16", uneven(300, 128), uneven(256, 128))
    expected = lowprec.scaled_mm(x, w)
    with torch.autocast(x.device.type, torch.float16):
        assert torch.equal(lowprec.scaled_mm(x, w), expected)
