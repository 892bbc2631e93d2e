"""The backends agree for any shape, strides and values."""

from dataclasses import replace

import pytest
import torch

import lowprec
from lowprec.backends.triton.gemm.tiles import SMALLEST_BLOCK_K
from lowprec.formats import scale_shape
from lowprec.formats.recipes import RECIPES
from tests.conformance.backends import beside_reference
from tests.helpers import strategies as any_
from tests.helpers.paged import UNTOUCHED, batch, caches, indices
from tests.helpers.strategies import for_all, st
from tests.helpers.support import (
    DEVICE,
    FP16,
    INF,
    NAN,
    ROW_ERROR,
    assert_same_bytes,
    assert_same_values,
    cpu_reference,
    exact_product,
    float64,
    prepared,
    raw,
)

pytestmark = pytest.mark.slow
# On a GPU, nearly each example compiles a kernel.
EXAMPLES = 12 if DEVICE == "cuda" else 25
heads_and_pages = (
    st.sampled_from([(2, 64, 16), (1, 17, 3)])
    if DEVICE == "cuda"
    else st.tuples(st.integers(1, 3), st.integers(1, 80), st.integers(1, 20))
)


def expected_bytes(x, cache, slots, scale):
    scale = torch.as_tensor(scale).reshape(-1, 1).expand(*x.shape[:2], 1)
    codes = cpu_reference(x, "fp8_token", scale=scale, fp8_dtype=cache.dtype).data.view(torch.uint8)
    flat = torch.full(cache.shape, UNTOUCHED, dtype=torch.uint8).flatten(0, 1)
    for token, slot in enumerate(slots):
        if 0 <= slot < len(flat):
            flat[slot] = codes[token]
    return flat.flatten()


def quantized(draw, x, format):
    """With any options, and then any strides in its parts."""
    with lowprec.override(lowprec_backend="reference"):
        q = lowprec.quantize(x, format, **draw(any_.quantize_options(format)))
    return replace(q, data=draw(any_.strided(q.data)), scale=draw(any_.strided(q.scale)))


@beside_reference("quantizer")
@for_all(EXAMPLES, data=st.data(), format=any_.formats, dtype=any_.float_dtypes, is_static=st.booleans())
def test_any_tensor_is_quantized_to_the_references_bytes(quantizer, data, format, dtype, is_static):
    shape = (*data.draw(any_.leading_sizes()), data.draw(any_.widths(format)))
    x = data.draw(any_.tensors(shape, dtype).flatmap(any_.strided))
    options = data.draw(any_.quantize_options(format))
    spec = lowprec.Format(format).spec
    if spec.can_search:
        options["method"] = data.draw(st.sampled_from(["nearest", "search"]))
    if spec.has_global_scale:
        options["global_scale"] = data.draw(any_.scales) if is_static else None
    elif is_static and spec.takes_static_scale:
        group_size = options["group_size"] or (128 if format in ("fp8_group", "fp8_block") else None)
        scale = torch.full(scale_shape(lowprec.Format(format), shape, group_size), data.draw(any_.scales))
        scale.view(-1)[::2] = data.draw(any_.scales)
        options["scale"] = data.draw(any_.strided(scale.to(DEVICE)))
    assert_same_bytes(lowprec.quantize(x, format, **options), cpu_reference(x, format, **options))


@beside_reference("dequantizer")
@for_all(
    EXAMPLES, data=st.data(), format=any_.formats, dtypes=st.tuples(any_.float_dtypes, any_.float_dtypes)
)
def test_any_tensor_is_dequantized_to_the_references_values(dequantizer, data, format, dtypes):
    shape = (*data.draw(any_.leading_sizes()), data.draw(any_.widths(format)))
    q = quantized(data.draw, data.draw(any_.tensors(shape, dtypes[0])), format)
    assert_same_values(q.dequantize(dtypes[1]), float64(q).float().to(dtypes[1]))


@for_all(
    EXAMPLES,
    data=st.data(),
    pair=st.sampled_from([tuple(recipe) for recipe in RECIPES.values()])
    | st.tuples(any_.formats, st.none() | any_.formats),
    dtype=any_.float_dtypes,
    n=st.sampled_from([128, 16]) | st.integers(1, 140),
    batches=st.sampled_from([(), (), (), (1,), (3,)]),
)
def test_any_gemm_is_close_to_float64(multiplier, data, pair, dtype, n, batches):
    def values(*shape):
        # Beyond these magnitudes a result would leave its type's range.
        exponents = (-1, 0) if dtype == FP16 else (-25, 25)
        return data.draw(any_.tensors(shape, dtype, exponents, st.sampled_from([0, -0.0, NAN, INF])))

    k = data.draw(any_.widths(*pair))
    rows = (*batches, data.draw(st.integers(1, 40))) if batches else data.draw(any_.leading_sizes(70))
    x, w = values(*rows, k), quantized(data.draw, values(*batches, n, k), pair[0])
    a = (
        data.draw(any_.strided(x.nan_to_num(NAN, NAN)))
        if pair[1] is None
        else quantized(data.draw, x, pair[1])
    )
    w = prepared(w) if not batches and data.draw(st.booleans()) else w
    bias = data.draw(st.none() | any_.strided(values(n).nan_to_num(0, 0)))
    if multiplier != "reference":
        any_.hypothesis.assume(w.format == "nvfp4" or (w.group_size or 0) % SMALLEST_BLOCK_K == 0)
    out, exact = float64(lowprec.scaled_mm(a, w, bias)), exact_product(a, w, bias)
    assert torch.equal(out.isnan(), exact.isnan())
    # A short row may cancel, so its error is judged by the sizes of its terms.
    sizes = exact_product(float64(a).abs(), float64(w).abs(), None if bias is None else bias.abs())
    least_step = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    allowed = (ROW_ERROR[dtype] * sizes + least_step).nan_to_num(0).norm(dim=-1)
    assert ((out - exact).nan_to_num(0).norm(dim=-1) <= allowed).all()


@for_all(EXAMPLES, data=st.data(), sizes=heads_and_pages, dtype=any_.float_dtypes, fp8_dtype=any_.fp8_dtypes)
def test_any_tokens_are_written_with_the_bytes_of_quantize(kv_writer, data, sizes, dtype, fp8_dtype):
    (heads, size, page), scale = sizes, data.draw(any_.scales)
    slots = data.draw(st.lists(st.integers(-3, 3 * page - 1), min_size=1, max_size=6, unique=True))
    key, value = (
        data.draw(any_.tensors((len(slots), heads, size), dtype).flatmap(any_.strided)) for _ in "kv"
    )
    keys, values = (data.draw(any_.strided(cache)) for cache in caches(3, page, heads, size, dtype=fp8_dtype))
    lowprec.write_kv(key, value, keys, values, data.draw(any_.strided(indices(slots))), scale)
    assert raw(keys.view(torch.uint8)).equal(expected_bytes(key, keys, slots, scale))
    assert raw(values.view(torch.uint8)).equal(expected_bytes(value, values, slots, 1.0))


@for_all(
    EXAMPLES // 2,
    data=st.data(),
    sizes=heads_and_pages,
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 24)), min_size=1, max_size=3),
    group=st.sampled_from([1, 3]),
    dtypes=st.fixed_dictionaries({"dtype": any_.float_dtypes, "fp8_dtype": any_.fp8_dtypes}),
    mask=st.fixed_dictionaries({"causal": st.booleans(), "window": st.sampled_from([None, 1, 21])}),
)
def test_any_batch_is_attended_as_in_float64(attention, data, sizes, lengths, group, dtypes, mask):
    (kv_heads, size, page), (kv_lens, query_lens) = sizes, map(list, zip(*lengths, strict=True))
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    # One value of a row may cancel, but not many.
    shape = {"heads": group * kv_heads, "kv_heads": kv_heads, "head_size": max(size, 16), "page": page}
    paged = batch(kv_lens, data.draw(st.sampled_from([query_lens, None])), **shape, **dtypes)
    for name, part in vars(paged).items():
        if part is not None and part.numel() and data.draw(st.booleans()):
            setattr(paged, name, data.draw(any_.strided(part)))
    paged.check(**mask)
