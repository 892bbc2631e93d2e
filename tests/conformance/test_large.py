"""Offsets past 2^31, and more rows than the short axes of a grid have programs."""

import os
from dataclasses import replace

import pytest
import torch

import lowprec
from lowprec.formats import as_bits, scale_shape
from lowprec.formats.recipes import RECIPES
from lowprec.testing.trial import fresh_memory_poisoned
from tests.conformance.backends import every_gemm
from tests.helpers.paged import assert_attention_close, batch, indices
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FP16,
    FP32,
    ROW_ERROR,
    assert_rows_close,
    assert_same_bytes,
    cpu_reference,
    every_format,
    every_recipe,
    every_tiled_layout,
    exact_product,
    float64,
    operands,
    raw,
    uneven,
)

pytestmark = pytest.mark.gpu
# Their product is 2^31.
TALL, WIDE = 65536, 32768
MANY, MORE = 70000, 262141
BLOCK = 128
_NEEDED_BYTES, _AT_ONCE = 12 * 2**30, 3


def on_triton(fixture):
    """The reference needs too much memory or time, and other chips' tiles have the same addresses."""
    return pytest.mark.parametrize(fixture, ["triton"], indirect=True)


@pytest.fixture
def room(tmp_path_factory):
    """Workers that share a GPU take turns, and give the memory back."""
    fcntl, worker = pytest.importorskip("fcntl"), os.environ.get("PYTEST_XDIST_WORKER", "gw0")
    with (tmp_path_factory.getbasetemp().parent / f"room-{int(worker[2:]) % _AT_ONCE}").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < _NEEDED_BYTES:
            pytest.skip("needs 12 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()


def noise(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def by_reference(function, *arguments, **options):
    with lowprec.override(lowprec_backend="reference"):
        return function(*arguments, **options)


def below_zeros(value, zeros):
    """`value`, a tensor or a quantized one, under that many rows of zeros."""

    def under(part, shape, fill):
        whole = as_bits(part).new_full(shape, fill)
        whole[-len(part) :] = as_bits(part)
        return whole.view(part.dtype)

    shape = (zeros + value.shape[0], value.shape[1])
    if torch.is_tensor(value):
        return under(value, shape, 0)
    data = under(value.data, (shape[0], value.data.shape[1]), 0)
    return replace(
        value, data=data, scale=under(value.scale, scale_shape(value.format, shape, value.group_size), 1)
    )


def assert_zeros(x):
    # A comparison would allocate as much again.
    assert (x.amin().item(), x.amax().item()) == (0, 0)


def assert_last_row_is(q, alone):
    for name in ("data", "scale"):
        assert torch.equal(raw(getattr(q, name)[-1:]), raw(getattr(alone, name))), name
    assert q.global_scale is None or q.global_scale.item() == alone.global_scale.item()


def small_operands(recipe, m, n, k):
    """Many rows of bfloat16 would go to torch's own GEMM. `hopper` takes MX in nothing else."""
    dtype = FP16 if RECIPES[recipe].activations is None and not recipe.startswith("mx") else BF16
    return operands(recipe, noise(m, k, dtype=dtype), noise(n, k))


@pytest.mark.fault(kind="offsets")
@on_triton("quantizer")
@pytest.mark.usefixtures("quantizer", "room")
@every_format
def test_a_row_past_two_billion_values_is_quantized_as_it_is_alone(format):
    x = noise(TALL + 1, WIDE)
    x[-1, -1] = 100  # so the scale of the whole tensor comes from that row too
    assert_last_row_is(lowprec.quantize(x, format), cpu_reference(x[-1:], format))


@pytest.mark.fault(kind="offsets")
@on_triton("fused_quantizer")
@pytest.mark.usefixtures("fused_quantizer", "room")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_token"])
def test_a_gated_row_past_two_billion_values_is_quantized_as_it_is_alone(format):
    x = noise(TALL + 1, WIDE)
    x[-1, :: WIDE // 2] = 100
    assert_last_row_is(lowprec.silu_mul_quantize(x, format), lowprec.silu_mul_quantize(x[-1:], format))


@pytest.mark.fault(kind="offsets")
@on_triton("dequantizer")
@pytest.mark.usefixtures("dequantizer", "room")
@every_format
def test_rows_past_two_billion_values_are_dequantized(format):
    q = lowprec.quantize(noise(BLOCK, WIDE), format)
    values = below_zeros(q, TALL).dequantize(BF16)
    assert torch.equal(values[TALL:], by_reference(q.dequantize, BF16))
    assert_zeros(values[:TALL])


@pytest.mark.fault(kind="offsets")
@pytest.mark.usefixtures("multiplier", "long_sums", "room")
@every_gemm(but=["reference"])
@pytest.mark.parametrize("large", ["input", "result"])
def test_a_gemms_rows_past_two_billion_values_are_right(recipe, large):
    a, w = small_operands(recipe, BLOCK, *((BLOCK, WIDE) if large == "input" else (WIDE, BLOCK)))
    out = lowprec.scaled_mm(below_zeros(a, TALL), w)
    assert_rows_close(out[TALL:], exact_product(a, w))
    assert_zeros(out[:TALL])


@pytest.mark.fault(kind="offsets")
@pytest.mark.usefixtures("multiplier", "long_sums", "room")
@every_gemm(but=["reference"])
def test_a_weights_rows_past_two_gibibytes_are_right(recipe):
    a, w = small_operands(recipe, 40, BLOCK, WIDE)
    out = lowprec.scaled_mm(a, below_zeros(w, 2 * TALL))
    assert_rows_close(out[:, 2 * TALL :], exact_product(a, w))
    assert_zeros(out[:, : 2 * TALL])


@pytest.mark.fault(kind="offsets")
@on_triton("attention")
@pytest.mark.usefixtures("attention", "room")
def test_a_page_past_two_gibibytes_is_written_and_read():
    paged, last = batch([16], [16], heads=16, kv_heads=8, head_size=128), 2 * TALL + 5
    expected, (key, value) = paged.exact(), (part.to(DEVICE, FP32) for part in paged.history(0))
    paged.key_cache, paged.value_cache = torch.empty(2, last + 1, 16, 8, 128, dtype=FN, device=DEVICE)
    slots = indices(range(16 * last, 16 * last + 16))
    with lowprec.override(lowprec_backend="auto"):
        lowprec.write_kv(key, value, paged.key_cache, paged.value_cache, slots, paged.k_scale, paged.v_scale)
    paged.block_tables[:] = last
    assert_attention_close(paged.run(), expected)
    assert_attention_close(paged.run(query=paged.query[-1:], cu_query_lens=None), expected[-1:])


@pytest.mark.fault(kind="grid-axis")
@on_triton("quantizer")
@every_format
def test_any_count_of_rows_or_batches_is_quantized(quantizer, format):
    for shape in ((MANY, 128), (MORE, 128), (MANY, 1, 128)):
        x = noise(*shape)
        assert_same_bytes(lowprec.quantize(x, format), by_reference(lowprec.quantize, x, format))


@pytest.mark.fault(kind="grid-axis")
@pytest.mark.usefixtures("fused_quantizer")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_token"])
def test_any_count_of_gated_rows_is_quantized(format):
    for rows in (MANY, MORE):
        x = noise(rows, 256)
        x[-1, ::128] = 100
        assert_last_row_is(lowprec.silu_mul_quantize(x, format), lowprec.silu_mul_quantize(x[-1:], format))


@pytest.mark.fault(kind="grid-axis")
@on_triton("dequantizer")
@pytest.mark.usefixtures("dequantizer")
@every_format
def test_any_count_of_rows_or_batches_is_dequantized(format):
    for shape in ((MANY, 128), (MORE, 128), (MANY, 1, 128)):
        q = lowprec.quantize(noise(*shape), format)
        assert torch.equal(q.dequantize(), by_reference(q.dequantize))


@pytest.mark.fault(kind="grid-axis")
@pytest.mark.usefixtures("kv_writer")
def test_any_count_of_tokens_is_written():
    x, caches = noise(MANY, 1, 64), torch.empty(2, MANY // 16, 16, 1, 64, dtype=FN, device=DEVICE)
    lowprec.write_kv(x, x, *caches, torch.arange(MANY, device=DEVICE))
    codes = lowprec.quantize(x, "fp8_tensor", scale=1.0, fp8_dtype=FN).data
    assert torch.equal(raw(caches), raw(codes).repeat(2))


@pytest.mark.fault(kind="grid-axis")
@on_triton("attention")
def test_any_count_of_sequences_is_attended(attention):
    query, cache = noise(MANY, 1, 64), noise(MANY, 1, 1, 64).to(FN)
    pages = torch.arange(MANY, dtype=torch.int32, device=DEVICE)
    out = lowprec.paged_attention(query, cache, cache, pages[:, None], torch.ones_like(pages))
    # With one key, the result is its value.
    assert_attention_close(out, float64(cache[:, 0].float()))


def assert_multiplied(recipe, x_shape, w_shape):
    # Terms of one sign, because among so many short rows some would cancel.
    a, w = operands(recipe, noise(*x_shape).abs(), noise(*w_shape).abs())
    exact = (a if torch.is_tensor(a) else a.dequantize()).double() @ w.dequantize().double().mT
    errors = (lowprec.scaled_mm(a, w) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.max() < ROW_ERROR[BF16]


@pytest.mark.fault(kind="grid-axis")
@pytest.mark.usefixtures("long_sums")
@every_gemm()
def test_any_count_of_rows_is_multiplied(recipe):
    for rows in (MANY, MORE):
        assert_multiplied(recipe, (rows, 128), (128, 128))


@pytest.mark.fault(kind="grid-axis")
@pytest.mark.usefixtures("multiplier")
@every_recipe
def test_any_count_of_batches_is_multiplied(recipe):
    assert_multiplied(recipe, (MANY, 1, 32), (MANY, 16, 32))


@on_triton("quantizer")
@every_format
def test_a_million_values_of_a_real_width_get_the_bytes_of_the_cpu(quantizer, format):
    x = uneven(260, 4096)
    assert_same_bytes(lowprec.quantize(x, format), cpu_reference(x, format))


@on_triton("quantizer")
@every_tiled_layout
@pytest.mark.parametrize("shape", [(64, 7152), (255, 2064)], ids=str)
def test_every_byte_of_many_tiles_of_scales_is_written(quantizer, layout, shape):
    x = uneven(*shape)
    with fresh_memory_poisoned():
        q = lowprec.quantize(x, "nvfp4", layout=layout)
    assert_same_bytes(q, cpu_reference(x, "nvfp4", layout=layout))
