"""Quantizers take short cuts on NVIDIA, which the interpreter cannot run."""

import pytest
import torch

import lowprec
from tests.helpers.support import BF16, FN, FNUZ, FP16, FP32, cpu_reference, raw

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
numerics = pytest.importorskip("lowprec.backends.triton.codecs.numerics")
pytestmark = [pytest.mark.nvidia, pytest.mark.gpu]


@triton.jit
def quantize_rows(x, codes, scales, FNUZ: tl.constexpr, SM: tl.constexpr):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    places = rows * 128 + tl.arange(0, 128)[None, :]
    q, scale = numerics.quantize_along(tl.load(x + places), 1, FNUZ, SM)
    tl.store(codes + places, q)
    tl.store(scales + rows, scale)


@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ])
def test_every_amax_gives_the_bytes_of_quantize(dtype, fp8_dtype):
    amax = torch.arange(2**15, dtype=torch.int16).view(FP16 if dtype == FP16 else BF16).float()
    amax = amax.nan_to_num(1, 1) * (1 - torch.rand(2**15) / 200 if dtype == FP32 else 1)
    x = (amax[:, None] * (2 * torch.rand(2**15, 128) - 1).index_fill(1, torch.tensor(0), 1)).to("cuda", dtype)
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(len(x), dtype=FP32)
    major, minor = torch.cuda.get_device_capability()
    quantize_rows[(len(x) // 16,)](x, codes, scales, fp8_dtype == FNUZ, 10 * major + minor)
    expected = cpu_reference(x, "fp8_token", fp8_dtype=fp8_dtype)
    assert raw(scales).equal(raw(expected.scale)) and raw(codes).equal(raw(expected.data))


@pytest.mark.parametrize("scale_rule", ["floor", "even", "rceil"])
def test_every_bfloat16_gets_its_mxfp4_code_under_every_scale(scale_rule):
    every = torch.arange(2**16).to(torch.int16).view(BF16).view(1, -1, 16).expand(256, -1, -1)
    powers = (128 * torch.arange(256)).to(torch.int16).view(BF16)
    x = torch.cat([every, powers.view(-1, 1, 1).expand_as(every)], -1).flatten(1).cuda()
    q = lowprec.quantize(x, "mxfp4", scale_rule=scale_rule)
    with lowprec.override(lowprec_backend="reference"):
        expected = lowprec.quantize(x, "mxfp4", scale_rule=scale_rule)
    assert raw(q.scale).equal(raw(expected.scale)) and raw(q.data).equal(raw(expected.data))
