import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from lowprec import LowprecError, compat
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FP16,
    INF,
    NAN,
    assert_rows_close,
    cpu_reference,
    exact_product,
    gaussian,
    raw,
    row,
    uneven,
)

pytestmark = pytest.mark.nvidia
U8, I32 = torch.uint8, torch.int32
G = torch.tensor([100.0], device=DEVICE)


def assert_parts(parts, x, layout):
    expected = cpu_reference(x, "nvfp4", global_scale=100.0, layout=layout)
    assert torch.equal(raw(parts[0]), raw(expected.data))
    assert torch.equal(raw(parts[1]), raw(expected.scale))


def kinds(tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


@pytest.mark.parametrize(
    ("call", "layout", "data", "scale"),
    [
        (lambda x: compat.scaled_fp4_quant(x, G), "128x4", (30, 40), ((128, 8), FN)),
        (lambda x: compat.scaled_fp4_quant(x.view(5, 6, 80), G, False), "linear", (30, 40), ((30, 5), FN)),
        (
            lambda x: compat.scaled_fp4_quant(x, G, backend="flashinfer-trtllm"),
            "8x4",
            (30, 40),
            ((32, 8), FN),
        ),
        (lambda x: compat.scaled_fp4_quant_sm103(x, G), "sm103", (30, 40), ((128, 2), I32)),
        (lambda x: compat.nvfp4_quantize_fenced(x, G, 0), "128x4", (30, 40), ((128, 8), U8)),
        (
            lambda x: compat.nvfp4_quantize_fenced(x, G, compat.SfLayout.layout_8x4),
            "8x4",
            (30, 40),
            ((32, 8), U8),
        ),
        (lambda x: compat.nvfp4_quantize_fenced(x, G, 2), "linear", (30, 40), ((30, 5), U8)),
        (lambda x: compat.nvfp4_quantize_fenced(x, G, 0, True), "128x4_shuffled", (128, 40), ((128, 8), U8)),
    ],
)
def test_quantizers_have_the_originals_shapes_eager_fake_and_compiled(call, layout, data, scale):
    torch.compiler.reset()
    x = uneven(30, 80)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert kinds(call(mode.from_tensor(x))) == [(data, U8), scale]
    for parts in (call(x), torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)(x)):
        assert kinds(parts) == [(data, U8), scale]
        assert_parts(parts, x, layout)


def test_padded_n_adds_zero_columns():
    x = uneven(30, 80)
    assert_parts(compat.scaled_fp4_quant(x, G, padded_n=160), torch.nn.functional.pad(x, (0, 80)), "128x4")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((True,), [((90, 40), U8), ((128, 2), I32)]),
        ((False,), [((90, 40), U8), ((90, 5), U8)]),
        ((True, 160), [((90, 80), U8), ((128, 3), I32)]),
    ],
)
def test_given_buffers_are_filled(options, expected):
    x, buffers = uneven(90, 80), compat.create_fp4_output_tensors(90, 80, DEVICE, *options)
    assert kinds(buffers) == expected
    arguments = (x, G, options[0], "none", *options[1:])
    results = compat.scaled_fp4_quant(*arguments, output=buffers[0], output_scale=buffers[1])
    for buffer, result, fresh in zip(buffers, results, compat.scaled_fp4_quant(*arguments), strict=True):
        assert (result.data_ptr(), kinds([result])) == (buffer.data_ptr(), kinds([fresh]))
        assert torch.equal(raw(buffer), raw(fresh))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_a_vllm_style_layer_compiles_to_one_graph(backend):
    torch.compiler.reset()
    weight, weight_scale = compat.scaled_fp4_quant(uneven(48, 96), G)

    def layer(x):
        data, scale = compat.create_fp4_output_tensors(len(x), 96, x.device, True)
        g = compat.nvfp4_global_scale(x) / 8
        compat.silu_and_mul_nvfp4_quant(data, scale, x, g)
        there, back = torch.empty_like(scale), torch.empty_like(scale)
        compat.convert_sf_layout_sm100_to_sm103(there, scale)
        compat.convert_sf_layout_sm103_to_sm100(back, there)
        return data, there, compat.cutlass_scaled_fp4_mm(data, weight, back.view(FN), weight_scale, G, BF16)

    counter = CompileCounterWithBackend(backend)
    function = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (200, 256, 300, 17):
        x = uneven(m, 192)
        (*parts, out), (*expected, expected_out) = function(x), layer(x)
        assert all(map(torch.equal, parts, expected))
        assert_rows_close(out, expected_out)
    assert counter.frame_count == 1


def test_sm103_conversion_matches_quantizing_to_it():
    x = uneven(150, 80)
    (_, sm100), (_, sm103) = compat.scaled_fp4_quant(x, G), compat.scaled_fp4_quant_sm103(x, G)
    there, back = torch.empty_like(sm103), torch.empty_like(sm100)
    compat.convert_sf_layout_sm100_to_sm103(there, sm100)
    compat.convert_sf_layout_sm103_to_sm100(back, there)
    assert torch.equal(there, sm103)
    assert torch.equal(raw(back), raw(sm100))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_product(dtype):
    x, weight, bias = uneven(90, 96), uneven(48, 96), gaussian(48, dtype=dtype)
    g_x, g_w = compat.nvfp4_global_scale(x), compat.nvfp4_global_scale(weight)
    (a, a_scale), (b, b_scale) = compat.scaled_fp4_quant(x, g_x), compat.scaled_fp4_quant(weight, g_w)
    out = compat.cutlass_scaled_fp4_mm(a, b, a_scale, b_scale, 1 / (g_x * g_w), dtype, bias)
    assert out.dtype == dtype
    assert_rows_close(out, exact_product(cpu_reference(x, "nvfp4"), cpu_reference(weight, "nvfp4"), bias))


@pytest.mark.parametrize(
    ("values", "amax"),
    [([3, -7], 7), ([NAN, 2], 2), ([-INF, 2], torch.finfo(torch.float32).max), ([0], 1e-12)],
)
def test_the_global_scale_follows_fastvideo(values, amax):
    g = compat.nvfp4_global_scale(row(values))
    assert (g.shape, g.dtype) == ((), torch.float32)
    assert g.cpu() == torch.tensor(2688.0) / torch.tensor(float(amax))


X = torch.ones(90, 96)
DATA, SCALE = compat.scaled_fp4_quant(X, 1.0, False)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("layout '128x4'", lambda: compat.cutlass_scaled_fp4_mm(DATA, DATA, SCALE, SCALE, 1.0, BF16)),
        ("alpha must be positive", lambda: compat.cutlass_scaled_fp4_mm(DATA, DATA, SCALE, SCALE, 0.0, BF16)),
        (
            "output has 48 bytes",
            lambda: compat.scaled_fp4_quant(X, 1.0, False, output=DATA[0], output_scale=SCALE),
        ),
        ("output_scale must be", lambda: compat.scaled_fp4_quant(X, 1.0, output=DATA.clone())),
        ("output_scale.*float32", lambda: compat.scaled_fp4_quant(X, 1.0, output=DATA, output_scale=X)),
        (
            r"output has shape \(48, 90\)",
            lambda: compat.scaled_fp4_quant(X, 1.0, False, output=DATA.view(48, 90), output_scale=SCALE),
        ),
        (
            "output_scale is an expanded view",
            lambda: compat.scaled_fp4_quant(X, 1.0, False, output=DATA, output_scale=SCALE[:1].expand(90, 6)),
        ),
        ("padded_n is 64", lambda: compat.scaled_fp4_quant(X, 1.0, padded_n=64)),
        ("whole tiles", lambda: compat.convert_sf_layout_sm100_to_sm103(SCALE, SCALE)),
        ("sf_layout", lambda: compat.nvfp4_quantize_fenced(X, 1.0, 3)),
        ("do_shuffle", lambda: compat.nvfp4_quantize_fenced(X, 1.0, 1, True)),
    ],
)
def test_bad_input_is_named(cause, call):
    with pytest.raises(LowprecError, match=cause):
        call()
