"""The fused SiLU at the ends of its range, and in vLLM's buffers."""

import pytest
import torch

import lowprec
from lowprec import compat
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP8_FORMATS,
    FP16,
    INF,
    NAN,
    assert_rows_close,
    float64,
    gaussian,
    uneven,
)

pytestmark = pytest.mark.usefixtures("fused_quantizer")


@pytest.mark.fault(kind="fused-differs")
@pytest.mark.parametrize("format", ["nvfp4", *FP8_FORMATS])  # an MX scale cannot meet a value exactly
def test_a_far_negative_gate_is_small_and_not_zero(format):
    x = torch.tensor([[-10.0] * 16 + [1.0] * 16], dtype=BF16, device=DEVICE)
    assert float64(lowprec.silu_mul_quantize(x, format))[0].tolist() == pytest.approx(
        [-4.54e-4] * 16, rel=5e-3
    )


@pytest.mark.fault(kind="fused-differs")
def test_every_gate_is_right_up_to_where_exp_overflows():
    gates = torch.arange(2**16).to(torch.int16).view(BF16).float()
    gates = gates[(gates > -88.7) & (gates < 2.0**100) & (gates.abs() > 2**-100)][:, None]
    # Each product is near 1, and has a scale of its own.
    exact = torch.nn.functional.silu(gates.double())
    up = (1 / exact).float()
    q = lowprec.silu_mul_quantize(torch.cat([gates, up], 1).to(DEVICE), "fp8_token")
    assert_rows_close(q.dequantize(), exact * up, 2e-5)


@pytest.mark.fault(kind="leaking-row")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_token"])
def test_extreme_gates_and_an_overflowing_product(format):
    x = gaussian(4, 32, dtype=FP16)
    x[0, :2], x[1, 0], x[2, 16], x[3, ::16] = torch.tensor([-6e4, -100]), NAN, INF, 300
    assert float64(lowprec.silu_mul_quantize(x, format)).isnan().any(1).tolist() == [False, True, True, True]


@pytest.mark.fault(kind="short-buffer")
@pytest.mark.nvidia
# The interpreter takes minutes for so much padding.
@pytest.mark.parametrize(
    "fused_quantizer", ["reference", pytest.param("auto", marks=pytest.mark.gpu)], indirect=True
)
def test_vllms_function_writes_whole_tiles_and_nothing_past_them(fused_quantizer):
    x, arena = uneven(1, 2 * 14336), torch.full((114688 + 64,), 0x7F, dtype=torch.uint8, device=DEVICE)
    result, scales = compat.create_fp4_output_tensors(1, 14336, DEVICE, True)
    assert scales.nbytes == 114688
    result.fill_(1)
    g = torch.tensor([100.0], device=DEVICE)
    with pytest.raises(
        lowprec.LowprecError, match="result_block_scale has 896 bytes, but the result has 114688"
    ):
        compat.silu_and_mul_nvfp4_quant(result, arena[:896].view(torch.int32), x, g)
    assert (result == 1).all() and (arena == 0x7F).all()
    compat.silu_and_mul_nvfp4_quant(result, arena[:114688].view(torch.int32).view(scales.shape), x, g)
    assert (arena[114688:] == 0x7F).all()
    assert (arena[:114688].view(-1, 512)[:, 4:] == 0).all()
    assert (arena[:114688].view(-1, 512)[:, :4] != 0x7F).all()
