"""A bad scale on a GPU cannot be refused without a sync, so it gives NaN."""

import pytest
import torch

import lowprec
from lowprec import compat, validation
from tests.helpers.paged import assert_attention_close, batch, indices
from tests.helpers.support import BF16, DEVICE, FN, gaussian

UNUSABLE = [0.0, -0.5, torch.inf, torch.nan, 2.0**-127, 2.0**127]
KEYWORDS = {"nvfp4": "global_scale", "fp8_tensor": "scale", "fp8_token": "scale", "fp8_group": "scale"}


@pytest.fixture(autouse=True)
def unread_scales(monkeypatch):
    """Lets a CPU's scales through to the kernels, as a GPU's are."""
    if DEVICE == "cpu":
        monkeypatch.setattr(validation, "check_scale_values", lambda name, scale: None)


def on_device(value):
    return torch.tensor(value, device=DEVICE)


def is_all_nan(x):
    return bool(x.float().isnan().all())


@pytest.mark.parametrize("format", [*KEYWORDS, "fp8_block"])
def test_quantize_gives_nan(quantizer, format):
    x = gaussian(3, 128)
    x[0] = 0
    for bad in UNUSABLE:
        q = lowprec.quantize(x, format, **{KEYWORDS.get(format, "scale"): on_device(bad)})
        assert is_all_nan(q.dequantize())
        # Some callers keep these alone, beside their own scale.
        assert is_all_nan(q.scale if format == "nvfp4" else q.data)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_silu_mul_quantize_gives_nan(fused_quantizer, format):
    for bad in UNUSABLE:
        q = lowprec.silu_mul_quantize(gaussian(3, 128), format, **{KEYWORDS[format]: on_device(bad)})
        assert is_all_nan(q.dequantize())


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_the_padding_of_spoiled_scales_stays_zero(quantizer, method):
    q = lowprec.quantize(
        gaussian(3, 48), "nvfp4", global_scale=on_device(-1.0), layout="128x4", method=method
    )
    assert q.scale.float().isnan().sum() == q.scale.view(torch.uint8).count_nonzero() == 9


def test_one_bad_scale_spoils_its_row_alone_and_the_extreme_usable_ones_none(quantizer):
    scale = on_device([[2.0**-126], [0.0], [2.0**126]])
    q = lowprec.quantize(gaussian(3, 128), "fp8_token", scale=scale)
    assert q.data.float().isnan().sum(1).tolist() == [0, 128, 0]
    assert scale[1] == 0


@pytest.mark.parametrize("rows", [2, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", KEYWORDS)
def test_linear_gives_nan_where_it_quantizes_its_input_itself(multiplier, format, rows):
    x = gaussian(rows, 128)
    w = lowprec.quantize(gaussian(32, 128), "fp8_block" if format == "fp8_group" else format)
    # A GEMM fuses the quantizer only where that would be Triton's.
    others = "reference" if multiplier == "reference" else "triton"
    with lowprec.override(lowprec_backend=f"{others},scaled_mm={multiplier}"):
        w = lowprec.prepare(w)
        for bad in UNUSABLE[:3]:
            scale = {f"input_{KEYWORDS[format]}": on_device(bad)}
            assert is_all_nan(lowprec.linear(x, w, activations=format, **scale))


def test_write_kv_gives_nan_in_the_heads_with_a_bad_scale(kv_writer):
    x = gaussian(2, 2, 64)
    for bad in UNUSABLE:
        keys, values = torch.zeros(2, 1, 2, 2, 64, device=DEVICE).to(FN)
        lowprec.write_kv(x, x, keys, values, indices([0, 1]), on_device([bad, 1]), on_device([1, bad]))
        assert is_all_nan(keys[:, :, 0]) and is_all_nan(values[:, :, 1])
        assert torch.equal(keys[0, :, 1].float(), x[:, 1].to(FN).float())


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize(("kv_lens", "query_lens"), [([5], None), ([300], None), ([40], [20])])
def test_attention_gives_nan_in_the_heads_with_a_bad_scale(attention, name, kv_lens, query_lens):
    paged = batch(kv_lens, query_lens)
    expected = paged.exact()
    for bad in UNUSABLE[:2]:
        getattr(paged, name)[0] = bad
        out = paged.run()
        assert is_all_nan(out[:, :2])
        assert_attention_close(out[:, 2:], expected[:, 2:])


@pytest.mark.gpu
@pytest.mark.parametrize("format", KEYWORDS)
def test_a_scale_that_goes_bad_after_a_capture_gives_nan(format):
    x = gaussian(64, 256)
    w = lowprec.prepare(
        lowprec.quantize(gaussian(256, 256), "fp8_block" if format == "fp8_group" else format)
    )
    scale = on_device(1.0)
    options = {"activations": format, f"input_{KEYWORDS[format]}": scale}
    expected = lowprec.linear(x, w, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = lowprec.linear(x, w, **options)
    graph.replay()
    assert torch.equal(out, expected)
    scale.neg_()
    graph.replay()
    assert is_all_nan(out)


@pytest.mark.parametrize("bad", UNUSABLE)
def test_compat_gives_nan(bad):
    x = gaussian(4, 128)
    scale = on_device(bad)
    assert is_all_nan(compat.scaled_fp8_quant(x, scale)[0])
    assert is_all_nan(compat.scaled_fp8_quant(x, scale_ub=scale, use_per_token_if_dynamic=True)[0])
    assert is_all_nan(compat.scaled_fp4_quant(x, scale, is_sf_swizzled_layout=False)[1])
    codes, scales = compat.scaled_fp4_quant(x, on_device(1.0))
    assert is_all_nan(compat.cutlass_scaled_fp4_mm(codes, codes, scales, scales, scale, BF16))

    cache = x.view(1, 4, 1, 128).to(FN)
    key, value = torch.zeros_like(x).view(4, 1, 128), torch.zeros_like(x).view(4, 1, 128)
    places = (indices([0, 4]), indices([0] * 4), indices([0]))
    compat.cp_mha_gather_cache(
        cache, cache, key, value, indices([[0]]), scale, scale, *places, True, "NHD", 4
    )
    assert is_all_nan(key) and is_all_nan(value)
