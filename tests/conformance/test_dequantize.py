"""Every dequantizer gives the values that the formats define."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from tests.helpers.oracle import E2M1, e4m3_values
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    assert_same_values,
    every_byte,
    every_format,
    float64,
    prepared,
    uneven,
)

pytestmark = pytest.mark.usefixtures("dequantizer")


@every_format
@pytest.mark.parametrize(
    ("shape", "dtype"), [((130, 464), FP32), ((130, 464), BF16), ((2, 131, 48), FP16), ((48,), FP32)], ids=str
)
def test_values_equal_those_of_the_reference_on_a_cpu(format, shape, dtype):
    q = lowprec.quantize(uneven(*shape), format)
    assert_same_values(q.dequantize(dtype), float64(q).float().to(dtype))


@pytest.mark.fault(kind="subnormal-scale")
@pytest.mark.parametrize("layout", [prepared, lambda q: q], ids=["prepared", "linear"])
def test_every_nvfp4_byte_under_every_scale_byte(layout):
    data, scale = every_byte().repeat(256, 1), every_byte()[:, None].repeat(1, 32)
    q = layout(QuantizedTensor.from_parts(data, scale, "nvfp4", global_scale=3.0))
    codes = torch.tensor([E2M1[byte >> shift & 15] for byte in range(256) for shift in (0, 4)])
    assert_same_values(q.dequantize(), torch.tensor(e4m3_values(FN))[:, None] * codes / torch.tensor(3.0))


@pytest.mark.fault(kind="fn-as-fnuz")
@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ])
def test_every_fp8_byte(fp8_dtype):
    q = QuantizedTensor.from_parts(every_byte().view(fp8_dtype), torch.ones(1, device=DEVICE), "fp8_tensor")
    assert_same_values(q.dequantize(), torch.tensor(e4m3_values(fp8_dtype)))
    assert q.dequantize()[0x38] == (1 if fp8_dtype == FN else 0.5)


def test_each_row_may_have_its_own_global_scale():
    q, rows = lowprec.quantize(uneven(48, 192), "nvfp4"), torch.rand(48, 1, device=DEVICE) + 1
    q = QuantizedTensor.from_parts(q.data, q.scale, "nvfp4", global_scale=rows)
    assert_same_values(prepared(q).dequantize(), float64(q).float())


@pytest.mark.fault(kind="padded-stride")
@pytest.mark.fault(kind="scale-order")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_group"])
def test_strided_parts_read_as_their_copies(format):
    q = lowprec.quantize(uneven(6, 256), format)
    data = q.data.view(torch.uint8).repeat(1, 2)[:, : q.data.shape[1]].view(q.data.dtype)
    strided = QuantizedTensor.from_parts(
        data, q.scale.t().contiguous().t(), format, global_scale=q.global_scale
    )
    assert_same_values(strided.dequantize(), float64(q).float())
