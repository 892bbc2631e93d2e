"""The fused quantizer gives the bytes of the two steps, but for a rare code that exp moves by one."""

import pytest
import torch

import lowprec
from lowprec import compat
from tests.conformance.test_quantize import VIEWS
from tests.helpers.support import (
    BF16,
    DEVICE,
    FNUZ,
    FP16,
    FP32,
    INF,
    NAN,
    assert_rows_close,
    assert_same_bytes,
    cpu_reference,
    every_format,
    every_tiled_layout,
    float64,
    gaussian,
    raw,
    uneven,
)

pytestmark = pytest.mark.usefixtures("fused_quantizer")


def check(x, format, **options):
    gate, up = x.cpu().float().chunk(2, -1)
    expected = cpu_reference((gate * gate.sigmoid() * up).to(x.dtype).to(DEVICE), format, **options)
    q = lowprec.silu_mul_quantize(x, format, **options)
    assert (q.shape, q.scale.shape, q.layout, q.dtype) == (
        expected.shape,
        expected.scale.shape,
        expected.layout,
        x.dtype,
    )
    assert (raw(q.data) != raw(expected.data)).sum() <= q.data.numel() // 500
    if format == "nvfp4":
        assert (raw(q.scale) != raw(expected.scale)).sum() <= q.scale.numel() // 500
    else:
        torch.testing.assert_close(q.scale.cpu(), expected.scale, rtol=2**-7, atol=0)
    return q, expected


@pytest.mark.fault(kind="fused-differs")
@every_format
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((130, 928), BF16), ((2, 3, 288), FP16), ((5, 288), FP32), ((1, 34816), BF16)],
    ids=str,
)
def test_dynamic_scales(format, shape, dtype):
    q, expected = check(uneven(*shape, dtype=dtype), format)
    assert_rows_close(float64(q), float64(expected), 2e-2)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {"global_scale": 30.0}),
        ("fp8_tensor", {"scale": 0.1}),
        ("fp8_token", {"fp8_dtype": FNUZ}),
        ("fp8_group", {"group_size": 64}),
    ],
)
def test_options_and_a_strided_input(format, options):
    check(uneven(9, 1024)[:, 32:320], format, **options)


@pytest.mark.nvidia
@every_tiled_layout
def test_layouts(layout):
    check(uneven(150, 160), "nvfp4", global_scale=30.0, layout=layout)


@pytest.mark.fault(kind="fused-differs")
@every_format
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
    assert float64(check(x, format)[0]).isnan().any(1).tolist() == [False, True, True, True]


@pytest.mark.fault(kind="empty-batch")
@every_format
def test_an_empty_batch(format):
    assert lowprec.silu_mul_quantize(gaussian(0, 256), format).shape == (0, 128)


@pytest.mark.fault(kind="short-buffer")
@pytest.mark.nvidia
def test_vllms_function_writes_whole_tiles_and_nothing_past_them(fused_quantizer):
    if DEVICE == "cpu" and fused_quantizer != "reference":
        pytest.skip("the interpreter takes minutes for so much padding")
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


@pytest.mark.fault(kind="dense-input")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_bytes_of_its_contiguous_copy(format, view):
    x = VIEWS[view](uneven(32, 256))
    assert_same_bytes(lowprec.silu_mul_quantize(x, format), lowprec.silu_mul_quantize(x.contiguous(), format))
