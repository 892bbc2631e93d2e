import pytest
import torch

import lowprec
from tests.helpers.support import (
    BF16,
    FN,
    FP16,
    FP32,
    INF,
    NAN,
    assert_same_bytes,
    cpu_reference,
    float64,
    uneven,
)

pytestmark = pytest.mark.usefixtures("quantizer")


def block_errors(q, x):
    return (float64(q) - float64(x)).unflatten(-1, (-1, 16)).square().sum(-1)


@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "linear"), (FP16, "128x4"), (FP32, "linear")])
@pytest.mark.parametrize("global_scale", [None, 0.02, 3000.0])
def test_a_search_gives_the_same_bytes_everywhere(dtype, layout, global_scale):
    x = uneven(37, 272, dtype=dtype)
    x[0, :64], x[1, 3], x[2, 20], x[3] = 0, NAN, -INF, x[3] / 4096
    options = {"method": "search", "layout": layout, "global_scale": global_scale}
    assert_same_bytes(lowprec.quantize(x, "nvfp4", **options), cpu_reference(x, "nvfp4", **options))


def test_each_block_gets_the_best_of_the_nearby_scales():
    x = uneven(16, 256)
    nearest, found = lowprec.quantize(x, "nvfp4"), lowprec.quantize(x, "nvfp4", method="search")
    codes = (nearest.scale.view(torch.uint8).cpu().int()[..., None] + torch.arange(-2, 7)).clamp(0, 126)
    scales = codes.to(torch.uint8).view(FN).double() / nearest.global_scale.item()
    levels = scales[..., None, None] * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    misses = (float64(x).abs().view(16, 16, 1, 16, 1) - levels).square().amin(-1)
    torch.testing.assert_close(block_errors(found, x), misses.sum(-1).amin(-1), rtol=1e-4, atol=0)
    assert (block_errors(found, x) < block_errors(nearest, x)).float().mean() > 0.5


def test_fp8_has_nothing_to_search():
    x = uneven(4, 128)
    assert_same_bytes(lowprec.quantize(x, "fp8_token", method="search"), lowprec.quantize(x, "fp8_token"))
