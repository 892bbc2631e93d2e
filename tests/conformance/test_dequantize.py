"""Every dequantizer gives the values that the formats define."""

import pytest
import torch

from lowprec import QuantizedTensor
from tests.helpers.oracle import E2M1, e4m3_values
from tests.helpers.support import (
    DEVICE,
    FN,
    FNUZ,
    assert_same_values,
    every_byte,
    prepared,
)

pytestmark = pytest.mark.usefixtures("dequantizer")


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
