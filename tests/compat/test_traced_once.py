"""vLLM traces a graph once with the rows left open, and then runs every batch through it with no guards."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from lowprec import compat
from tests.helpers.paged import indices
from tests.helpers.support import BF16, DEVICE, FN, gaussian, raw

WIDTH = 256
SCALE = torch.tensor(0.5, device=DEVICE)
HEAD_SCALES = torch.tensor([0.02, 0.03], device=DEVICE)
WEIGHT = gaussian(32, WIDTH)


def row_scales(x):
    return x.float().abs().amax(1, keepdim=True) / 448


def fp4_buffers(x, width):
    return compat.create_fp4_output_tensors(x.shape[0], width, x.device, True)


def fp4_into_buffers(x):
    output, output_scale = fp4_buffers(x, WIDTH)
    return compat.scaled_fp4_quant(x, SCALE, output=output, output_scale=output_scale)


def silu_fp4(x):
    buffers = fp4_buffers(x, WIDTH // 2)
    compat.silu_and_mul_nvfp4_quant(*buffers, x, SCALE)
    return buffers


def converted_scales(x):
    _, scales = compat.scaled_fp4_quant_sm103(x, SCALE)
    converted = torch.empty_like(scales)
    compat.convert_sf_layout_sm103_to_sm100(converted, scales)
    return scales, converted


def fp4_gemm(x):
    a, a_scales = compat.scaled_fp4_quant(x, compat.nvfp4_global_scale(x))
    b, b_scales = compat.scaled_fp4_quant(WEIGHT, SCALE)
    return (compat.cutlass_scaled_fp4_mm(a, b, a_scales, b_scales, SCALE, BF16),)


def fp8_bmm(x):
    weights = WEIGHT.view(2, 32, -1).to(FN)
    batches = x.unflatten(1, (2, -1))
    return (compat.triton_fp8_bmm(batches, weights, SCALE, transpose_bm=True, transpose_bm_in=True),)


def starts(x):
    return torch.arange(2, device=DEVICE) * x.shape[0]


def attention(x):
    heads = x.unflatten(1, (4, -1))
    return (compat.flash_attn_varlen_func(heads, heads, heads, starts(x), starts(x), 1, 1, causal=True),)


def written_and_gathered(x, kv_cache_dtype):
    heads = x.unflatten(1, (4, -1))
    caches = [x.new_zeros(20, 16, 4, 64, dtype=FN if kv_cache_dtype == "fp8" else BF16) for _ in range(2)]
    slots = torch.arange(x.shape[0], device=DEVICE)
    compat.reshape_and_cache_flash(heads, heads, *caches, slots, kv_cache_dtype, SCALE, SCALE)
    key, value = torch.empty_like(heads), torch.empty_like(heads)
    table = torch.arange(20, device=DEVICE)[None]
    places = (starts(x), 0 * slots, 0 * starts(x))
    compat.cp_mha_gather_cache(*caches, key, value, table, SCALE, SCALE, *places, True, "NHD", x.shape[0])
    return key, value


CALLS = {
    "padded": lambda x: compat.scaled_fp8_quant(x, num_token_padding=17),
    "padded tokens": lambda x: compat.scaled_fp8_quant(x, None, 17, SCALE, True),
    "padded static": lambda x: compat.scaled_fp8_quant(x, SCALE, 17),
    "head scales": lambda x: compat.scaled_fp8_quant(x, HEAD_SCALES, group_shape=(-1, 128)),
    "row scales": lambda x: compat.scaled_fp8_quant(x, row_scales(x)),
    "flat row scales": lambda x: compat.scaled_fp8_quant(x, row_scales(x)[:, 0], group_shape=(1, -1)),
    "column-major": lambda x: compat.per_token_group_quant_fp8(x, 128, column_major_scales=True),
    "aligned": lambda x: compat.per_token_group_quant_fp8(x, 128, 1e-10, None, True, True, use_ue8m0=True),
    "transposed": lambda x: compat.group_fp8_quant(x, 128, True),
    "fp8 bmm": fp8_bmm,
    "fp4": lambda x: compat.scaled_fp4_quant(x, SCALE, padded_n=WIDTH + 32),
    "fp4 trtllm": lambda x: compat.scaled_fp4_quant(x, SCALE, backend="flashinfer-trtllm"),
    "fp4 buffers": fp4_into_buffers,
    "fp4 shuffled": lambda x: compat.nvfp4_quantize_fenced(x, SCALE, compat.SfLayout.layout_128x4, True),
    "silu fp4": silu_fp4,
    "converted scales": converted_scales,
    "fp4 gemm": fp4_gemm,
    "attention": attention,
    "fp8 cache": lambda x: written_and_gathered(x, "fp8"),
    "16-bit cache": lambda x: written_and_gathered(x, "bfloat16"),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced_once(function, *examples, backend="aot_eager"):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)
    for example in examples:
        torch._dynamo.mark_dynamic(example, 0)
    compiled(*examples)
    return torch.compiler.set_stance("fail_on_recompile")(compiled)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert 1 in ours.shape or ours.stride() == theirs.stride()
        assert torch.equal(raw(ours), raw(theirs))


@pytest.mark.parametrize("traced_rows", [7, 256])
@pytest.mark.parametrize("name", CALLS)
def test_a_graph_traced_once_is_right_for_every_row_count(name, traced_rows):
    compiled = traced_once(CALLS[name], gaussian(traced_rows, WIDTH))
    for rows in (1, 5, 32, 33, 130, 256):
        x = gaussian(rows, WIDTH)
        assert_same(compiled(x), CALLS[name](x))


@pytest.mark.slow
def test_inductor_keeps_the_shapes_that_depend_on_the_row_count():
    def quantize(x):
        return (*CALLS["padded"](x), *CALLS["aligned"](x), *CALLS["fp4 trtllm"](x))

    compiled = traced_once(quantize, gaussian(128, WIDTH), backend="inductor")
    for rows in (3, 33):
        x = gaussian(rows, WIDTH)
        assert_same(compiled(x), quantize(x))


@pytest.mark.parametrize(("dtype", "kv_cache_dtype"), [(torch.uint8, "fp8"), (BF16, "auto")])
def test_a_write_traced_without_padding_takes_a_padded_batch(dtype, kv_cache_dtype):
    cache = torch.zeros(2, 2, 16, 2, 16, dtype=dtype, device=DEVICE)

    def write(key, slots):
        compat.reshape_and_cache_flash(key, key, cache[0], cache[1], slots, kv_cache_dtype, SCALE, SCALE)

    compiled = traced_once(write, gaussian(8, 2, 16), indices([-1] * 8))
    key, slots = gaussian(5, 2, 16), indices([3, 20, 4])
    compiled(key, slots)
    written = cache.clone()
    cache.zero_()
    write(key, slots)
    assert written.any() and torch.equal(written, cache)


@pytest.mark.filterwarnings("ignore::lowprec.LowprecWarning")
def test_a_compiled_write_does_not_rewrite_a_whole_uint8_cache():
    key, slots = gaussian(3, 2, 16), indices([0, 1, 2])

    def write(cache):
        compat.reshape_and_cache_flash(key, key, cache[0], cache[1], slots, "fp8", SCALE, SCALE)

    def generated_kernels(cache):
        torch.compiler.reset()
        _, sources = run_and_get_code(torch.compile(write, fullgraph=True), cache)
        return sum(source.count("= async_compile.") for source in sources)

    typed = torch.zeros(2, 40, 4, 2, 16, dtype=compat.fp8_dtype(), device=DEVICE)
    untyped = torch.zeros_like(typed, dtype=torch.uint8)
    assert generated_kernels(untyped) == generated_kernels(typed)
    assert untyped.any() and torch.equal(untyped, typed.view(torch.uint8))
