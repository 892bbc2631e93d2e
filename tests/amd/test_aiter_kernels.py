"""AITER's quantizers and products, through the adapter and the stand-in."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor, compat
from lowprec.errors import UnsupportedError
from lowprec.testing import assert_within_budget
from tests.amd.support import BATCHED, FP8_OF, TWO_ROUNDINGS, kernels, quantized, with_poisoned_gaps
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    assert_same_bytes,
    assert_same_values,
    exact_product,
    float64,
    gaussian,
    operands,
    raw,
    uneven,
)

pytestmark = pytest.mark.amd
QUANTIZERS = {
    "fp8_tensor": "per_tensor_quant_hip",
    "fp8_token": "per_token_quant_hip",
    "fp8_group": "per_group_quant_hip",
}
PRODUCTS = {"fp8_w8a8": "gemm_a8w8", "fp8_w8a8_tensor": "gemm_a8w8", "fp8_w8a8_block": "gemm_a8w8_blockscale"}
VIEWS = {
    "columns": lambda x: x[:, 64:192],
    "misaligned": lambda x: x.flatten()[1:257].view(2, 128),
    "alternate": lambda x: x[:, ::2],
    "transposed": lambda x: x.t().contiguous().t(),
    "expanded": lambda x: x[:1].expand(3, -1),
    "3-D": lambda x: x.view(2, 6, 128),
    "1-D": lambda x: x[1],
}


def refusal(*call, **options):
    return "; ".join(lowprec.explain(*call, **options).rejected["aiter"])


@pytest.mark.fault(kind="two-maxima")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", QUANTIZERS)
def test_aiter_quantizes_to_the_top_of_the_chips_type(aiter, chip, format, dtype):
    x = uneven(5, 256, dtype=dtype)
    q, ours = lowprec.quantize(x, format), quantized(x, format)
    assert kernels(aiter) == {QUANTIZERS[format]}
    assert (q.data.dtype, q.dtype, q.shape, q.scale.shape) == (FP8_OF[chip], dtype, x.shape, ours.scale.shape)
    assert_within_budget(q.scale, ours.scale.double() * (224 / 240 if chip == "gfx942" else 1), rtol=1e-6)
    assert_within_budget(q, x, rtol=0.06, atol=float(q.scale.max()) * 2**-10)


@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize("group_size", [32, 64])
def test_smaller_groups_have_their_own_scales(group_size):
    x = uneven(3, 192)
    amax = float64(x).view(3, -1, group_size).abs().amax(-1)
    assert_within_budget(lowprec.quantize(x, "fp8_group", group_size=group_size).scale, amax / 240, rtol=1e-6)


@pytest.mark.usefixtures("aiter")
def test_a_given_scale_is_used_and_not_shared():
    x, scale = gaussian(4, 64), torch.tensor([0.25], device=DEVICE)
    q = lowprec.quantize(x, "fp8_tensor", scale=scale)
    assert_same_bytes(q, quantized(x, "fp8_tensor", scale=scale))
    assert q.scale.data_ptr() != scale.data_ptr()


@pytest.mark.usefixtures("chip")
@pytest.mark.parametrize(
    ("format", "scale"), [*((format, None) for format in QUANTIZERS), ("fp8_tensor", 0.25)]
)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_inf_never_become_numbers(format, scale, bad):
    x = gaussian(2, 256)
    x[0, 7] = bad
    assert lowprec.quantize(x, format, scale=scale).data[0, 7].float().isnan()


@pytest.mark.usefixtures("chip")
def test_an_unusable_scale_on_the_gpu_gives_nan(monkeypatch):
    monkeypatch.setattr(lowprec.validation, "check_scale_values", lambda name, scale: None)
    q = lowprec.quantize(gaussian(2, 256), "fp8_tensor", scale=torch.tensor(-0.5, device=DEVICE))
    assert q.data.float().isnan().all() and q.scale.isnan().all()


@pytest.mark.fault(kind="dense-input")
@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize("format", QUANTIZERS)
def test_any_view_gives_the_bytes_of_its_contiguous_copy(format):
    for view in VIEWS.values():
        x = view(uneven(6, 256))
        copy = x.clone(memory_format=torch.contiguous_format)
        assert_same_bytes(lowprec.quantize(x, format), lowprec.quantize(copy, format))


@pytest.mark.fault(kind="zero-block")
@pytest.mark.usefixtures("chip")
@pytest.mark.parametrize("format", QUANTIZERS)
def test_zeros_get_a_positive_scale_though_aiter_has_no_floor(format):
    x = uneven(4, 256)
    x[: 4 if format == "fp8_tensor" else 1] = 0
    q = lowprec.quantize(x, format)
    assert (q.scale > 0).all() and not raw(q.data[0]).any()
    assert_within_budget(q, x, rtol=0.06, share=0.99)


@pytest.mark.parametrize(
    ("x", "format", "options", "reason"),
    [
        ((BF16, 128), "nvfp4", {}, "does not quantize to nvfp4"),
        ((BF16, 128), "fp8_block", {}, "does not quantize to fp8_block"),
        ((FP32, 128), "fp8_token", {}, "16-bit input"),
        ((BF16, 128), "fp8_token", {"fp8_dtype": FN}, "writes only torch.float8_e4m3fnuz"),
        ((BF16, 128), "fp8_token", {"scale": 1.0}, "given scale only for a tensor"),
        ((BF16, 128), "fp8_group", {"group_size": 16}, "group sizes"),
        ((BF16, 192), "fp8_group", {}, "multiple of 128"),
        ((BF16, 100), "fp8_tensor", {}, "multiple of 16"),
    ],
)
def test_what_aiter_cannot_quantize_is_refused_with_the_reason(aiter, x, format, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        lowprec.quantize(gaussian(2, x[1], dtype=x[0]), format, **options)
    assert not aiter.calls


@pytest.mark.fault(kind="offsets")
@pytest.mark.usefixtures("aiter")
def test_more_values_than_aiter_can_index_are_refused():
    with pytest.raises(UnsupportedError, match="at most 2147483647 values"):
        lowprec.quantize(gaussian(1, 32768).expand(65537, -1), "fp8_token")


@pytest.mark.fault(kind="empty-batch")
def test_an_empty_batch_launches_nothing(aiter):
    x, w = gaussian(0, 128), quantized(gaussian(16, 128), "fp8_token")
    assert lowprec.quantize(x, "fp8_token").shape == (0, 128)
    assert lowprec.linear(x, w, activations="fp8_token").shape == (0, 16)
    assert not aiter.calls


@pytest.mark.usefixtures("chip")
@pytest.mark.parametrize(("dtype", "bias_dtype"), [(BF16, None), (FP16, FP16), (BF16, FP32)], ids=str)
@pytest.mark.parametrize("recipe", PRODUCTS)
def test_each_recipe_gets_its_kernel_and_the_exact_product(aiter, recipe, dtype, bias_dtype):
    a, w = operands(recipe, uneven(2, 3, 256, dtype=dtype), uneven(144, 256))
    bias = bias_dtype and (30 * gaussian(288, dtype=bias_dtype))[::2]
    out = lowprec.scaled_mm(a, w, bias)
    assert (kernels(aiter), out.dtype) == ({PRODUCTS[recipe]}, dtype)
    assert_rows_close(out, exact_product(a, w, bias))


@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize("formats", [("fp8_tensor", "fp8_token"), ("fp8_token", "fp8_tensor")], ids=str)
def test_one_scale_is_repeated_for_each_row(formats):
    a, w = quantized(uneven(5, 64), formats[0]), quantized(uneven(32, 64), formats[1])
    assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))


@pytest.mark.fault(kind="scale-order")
@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize("recipe", PRODUCTS)
def test_column_major_codes_and_scales_give_the_same_product(recipe):
    def by_columns(q):
        parts = (part.t().contiguous().t() for part in (q.data, q.scale))
        return QuantizedTensor.from_parts(*parts, q.format)

    a, w = operands(recipe, uneven(3, 256), uneven(256, 256))
    assert_same_values(lowprec.scaled_mm(by_columns(a), by_columns(w)), lowprec.scaled_mm(a, w))


@pytest.mark.usefixtures("chip")
@pytest.mark.parametrize("shape", [(256, 192), (128, 512)], ids=str)
def test_a_prepared_weight_goes_to_the_preshuffled_kernel(aiter, shape):
    a, w = operands("fp8_w8a8", uneven(5, shape[1]), uneven(*shape))
    bias, ready = 30 * gaussian(shape[0]), lowprec.prepare(w)
    assert_rows_close(lowprec.scaled_mm(a, ready), exact_product(a, w))
    assert_rows_close(lowprec.scaled_mm(a, ready, bias), exact_product(a, w, bias), TWO_ROUNDINGS)
    assert kernels(aiter) == {"gemm_a8w8_bpreshuffle"}


@pytest.mark.parametrize("shape", [(256, 128), (256, 224), (48, 512)], ids=str)
def test_a_shape_without_a_preshuffled_kernel_stays_dense_for_the_plain_one(aiter, shape):
    a, w = operands("fp8_w8a8", uneven(5, shape[1]), uneven(*shape))
    ready = lowprec.prepare(w)
    assert ready.data.data_ptr() == w.data.data_ptr()
    assert_rows_close(lowprec.scaled_mm(a, ready), exact_product(a, w))
    assert kernels(aiter) == {"gemm_a8w8"}


@pytest.mark.fault(kind="padded-stride")
def test_the_kernel_that_would_misread_padding_never_gets_it(aiter):
    a, w = operands("fp8_w8a8", uneven(3, 512), uneven(64, 512))
    padded = with_poisoned_gaps(w, 768)
    assert aiter.gemm_a8w8(a.data, padded.data, a.scale, w.scale).isnan().any()
    with pytest.raises(UnsupportedError, match="padded; prepare it again"):
        lowprec.scaled_mm(a, padded)
    assert_rows_close(lowprec.scaled_mm(a, lowprec.prepare(padded)), exact_product(a, w))


@pytest.mark.fault(kind="padded-stride")
def test_the_block_kernel_reads_a_padded_weight_where_it_lies(aiter):
    a, w = operands("fp8_w8a8_block", uneven(3, 512), uneven(64, 512))
    padded = with_poisoned_gaps(w, 768)
    assert_rows_close(lowprec.scaled_mm(a, padded), exact_product(a, w))
    assert aiter.calls[-1].arguments["WQ"].data_ptr() == padded.data.data_ptr()


@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize(
    ("recipe", "shape", "options", "reason"),
    [
        ("fp8_w8a16", (16, 128), {}, "multiplies only"),
        ("nvfp4_w4a4", (16, 128), {}, "multiplies only"),
        ("fp8_w8a8", (16, 128), {"fp8_dtype": FN}, "multiplies only torch.float8_e4m3fnuz"),
        ("fp8_w8a8", (24, 128), {}, "multiples of 16"),
        ("fp8_w8a8", (16, 72), {}, "multiples of 16"),
        ("fp8_w8a8_block", (16, 192), {}, "K of 128"),
    ],
)
def test_what_aiter_cannot_multiply_is_refused_with_the_reason(recipe, shape, options, reason):
    assert reason in refusal(
        lowprec.scaled_mm, *operands(recipe, uneven(2, shape[1]), uneven(*shape), **options)
    )


@pytest.mark.usefixtures("aiter")
def test_float32_output_and_other_groupings_are_refused():
    token, group, block = (quantized(uneven(16, 128), f"fp8_{name}") for name in ("token", "group", "block"))
    assert "16-bit output" in refusal(lowprec.scaled_mm, token, token, out_dtype=FP32)
    assert "groups of 128" in refusal(lowprec.scaled_mm, token, block)
    assert "1x128 by 128x128" in refusal(lowprec.scaled_mm, group, token)


@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize("recipe", PRODUCTS)
def test_a_compiled_layer_gives_eagers_bits(recipe):
    layer = lowprec.nn.Linear(
        operands(recipe, uneven(1, 256), uneven(256, 256))[1],
        None,
        lowprec.formats.recipes.RECIPES[recipe][1],
    )
    torch.compiler.reset()
    x = uneven(3, 256)
    assert_same_values(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def exactly_quantizable(*shape, fp8_dtype):
    """Each group of 32 or more holds FP8 values, AITER's largest among them, times a power of two."""
    codes = (40 * torch.randn(shape)).clamp(-200, 200).to(fp8_dtype).float()
    codes[..., ::32] = torch.finfo(fp8_dtype).max
    return (codes * 2.0 ** torch.randint(-9, -4, (*shape[:-1], 1))).to(DEVICE, BF16)


@pytest.mark.parametrize("bias_shape", [None, (40,), (3, 1, 40)], ids=str)
def test_the_batched_product_quantizes_its_own_input(aiter, chip, bias_shape):
    x, w = exactly_quantizable(3, 5, 160, fp8_dtype=FP8_OF[chip]), quantized(uneven(3, 40, 160), "fp8_tensor")
    bias = bias_shape and 30 * gaussian(*bias_shape)
    with lowprec.override(lowprec_backend="aiter"):
        out = lowprec.linear(x, w, bias, "fp8_group")
    assert_rows_close(out, exact_product(x, w, bias))
    assert kernels(aiter) == {BATCHED}


def test_the_batched_product_reads_and_writes_token_first_in_place(aiter):
    x, w = exactly_quantizable(5, 3, 128, fp8_dtype=FNUZ), quantized(uneven(3, 40, 128), "fp8_tensor")
    out = x.new_empty(5, 3, 40)
    compat.triton_fp8_bmm(x, w.data, w.scale, 64, YQ=out, transpose_bm=True, transpose_bm_in=True)
    assert_rows_close(out.transpose(0, 1), exact_product(x.transpose(0, 1), w))
    given = aiter.calls[-1].arguments
    assert (given["X"].data_ptr(), given["YQ"].data_ptr(), given["group_size"]) == (
        x.data_ptr(),
        out.data_ptr(),
        64,
    )


@pytest.mark.usefixtures("aiter")
def test_the_batched_product_takes_expanded_operands():
    x, w = (
        exactly_quantizable(1, 5, 128, fp8_dtype=FNUZ).expand(3, -1, -1),
        quantized(uneven(16, 128), "fp8_tensor"),
    )
    out = compat.triton_fp8_bmm(x, w.data.expand(3, -1, -1), w.scale)
    assert_rows_close(out, exact_product(x, w))


@pytest.mark.usefixtures("aiter")
def test_a_scale_for_each_batch_never_reaches_the_kernel_that_reads_only_the_first():
    x, w = uneven(2, 4, 128), quantized(uneven(2, 16, 128), "fp8_tensor")
    with pytest.raises(UnsupportedError, match="one weight scale for all batches"):
        compat.triton_fp8_bmm(x, w.data, torch.tensor([1.0, 2.0], device=DEVICE))
    assert "quantizes the input itself" in refusal(lowprec.scaled_mm, quantized(x, "fp8_group"), w)


@pytest.mark.usefixtures("aiter")
@pytest.mark.parametrize("recipe", PRODUCTS)
def test_four_runs_of_an_aiter_product_give_the_same_bits(recipe):
    a, w = operands(recipe, uneven(8, 512), uneven(48, 512))
    first, *others = (raw(lowprec.scaled_mm(a, w)) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)
