"""torch.compile, the operators that it sees, and gradients."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import lowprec
from lowprec.formats.recipes import RECIPES
from lowprec.ops.gemm_options import Options, encoded
from lowprec.ops.quantize_requests import checked_request
from lowprec.packing import packing_of
from lowprec.tensor import flatten
from tests.helpers.processes import python
from tests.helpers.support import (
    DEVICE,
    FN,
    FNUZ,
    FP32,
    Sevens,
    assert_rows_close,
    assert_same_bytes,
    every_format,
    every_recipe,
    every_tiled_layout,
    float64,
    gaussian,
    operands,
    uneven,
)

ROWS = (200, 256, 300, 2, 17)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    lowprec.reload()


def compiled(function, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter


FIRST_CALL = """
import torch, lowprec
from torch._dynamo.testing import CompileCounterWithBackend

def product(x, weight):
    w = lowprec.prepare(lowprec.quantize(weight, "nvfp4"))
    q = lowprec.quantize(x, "fp8_token")
    return lowprec.linear(x, w, activations="nvfp4"), lowprec.scaled_mm(q, q)

device, counter = "cuda" if torch.cuda.is_available() else "cpu", CompileCounterWithBackend("aot_eager")
function = torch.compile(product, backend=counter, fullgraph=True, dynamic=True)
weight, *inputs = (torch.randn(m, 384, device=device).bfloat16() for m in (48, 200, 256, 300))
results = [function(x, weight) for x in inputs]
same = all(all(map(torch.equal, result, product(x, weight))) for x, result in zip(inputs, results))
print(counter.frame_count, same)
"""


@pytest.mark.fault(kind="lazy-build")
@pytest.mark.slow
def test_a_process_whose_first_call_is_traced_gets_one_graph_with_eager_bits():
    result = python("-c", FIRST_CALL)
    assert result.stdout.split() == ["1", "True"], result.stderr[-3000:]


@pytest.mark.fault(kind="lazy-build")
@every_format
def test_quantize_and_dequantize_are_one_graph_with_eager_bytes(format):
    def round_trip(x):
        q = lowprec.quantize(x, format)
        return q, q.dequantize()

    function, counter = compiled(round_trip)
    for m in ROWS:
        x = uneven(m, 384)
        q, values = function(x)
        assert_same_bytes(q, lowprec.quantize(x, format))
        assert torch.equal(values, q.dequantize())
    assert counter.frame_count == 1


@pytest.mark.nvidia
@every_tiled_layout
def test_tiled_layouts_and_the_fused_quantizer_are_one_graph(layout):
    w = lowprec.quantize(uneven(48, 208), "nvfp4", layout=layout)

    def fused(x):
        q = lowprec.silu_mul_quantize(x, "nvfp4", layout=layout)
        return q, q.with_layout("linear"), lowprec.scaled_mm(q, w)

    function, counter = compiled(fused)
    for m in ROWS:
        x = uneven(m, 416)
        (*tensors, out), (*expected, expected_out) = function(x), fused(x)
        assert torch.equal(out, expected_out)
        for ours, theirs in zip(tensors, expected, strict=True):
            assert_same_bytes(ours, theirs)
    assert counter.frame_count == 1


@pytest.mark.fault(kind="lazy-build")
@every_recipe
def test_products_are_one_graph_with_eager_bits(recipe):
    weights, activations = RECIPES[recipe]
    w, bias = lowprec.prepare(lowprec.quantize(uneven(48, 384), weights)), gaussian(48)

    def both(x, w):
        a = x if activations is None else lowprec.quantize(x, activations)
        return lowprec.scaled_mm(a, w, bias, FP32), lowprec.linear(x, w, bias, activations)

    function, counter = compiled(both)
    for m in ROWS:
        x = uneven(m, 384)
        assert all(map(torch.equal, function(x, w), both(x, w)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "fp8_w8a8_block"])
def test_inductor_compiles_a_model(recipe):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))
    lowprec.quantize_model(model.to(DEVICE), recipe)
    function, counter = compiled(model, "inductor")
    for m in ROWS:
        x = uneven(3, m, 128, dtype=FP32)
        assert torch.equal(function(x), model(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "kind", [float, lambda value: torch.tensor(value, device=DEVICE)], ids=["number", "tensor"]
)
def test_given_scales_are_traced_by_value(kind):
    function, _ = compiled(lambda x, g: lowprec.quantize(x, "nvfp4", global_scale=g))
    x = uneven(8, 64)
    for value in range(100, 1200, 100):  # more than torch would compile one by one
        value += 0.1
        assert_same_bytes(function(x, kind(value)), lowprec.quantize(x, "nvfp4", global_scale=value))


def test_a_compiled_call_checks_a_scale_on_the_cpu():
    function, _ = compiled(lambda x, s: lowprec.quantize(x, "fp8_tensor", scale=s))
    with pytest.raises(lowprec.LowprecError, match="positive"):
        function(torch.ones(4, 8), torch.zeros(1))


def test_a_compiled_call_follows_the_flags_without_compiling_again(register):
    x, w = operands("nvfp4_w4a16", uneven(8, 64), uneven(16, 64))
    function, counter = compiled(lambda x: lowprec.linear(x, w))
    expected = function(x)
    register("sevens", Sevens())
    assert (function(x) == 7).all()
    with lowprec.override(lowprec_disabled_backends="sevens"):
        assert torch.equal(function(x), expected)
    assert counter.frame_count == 1


@pytest.mark.amd
def test_a_compiled_call_follows_a_pretence():
    function, _ = compiled(lambda x: lowprec.quantize(x, "fp8_token"))
    for target, dtype in (("sm_90", FN), ("gfx942", FNUZ), ("gfx950", FN)):
        with lowprec.testing.pretend(target):
            assert function(gaussian(4, 8)).data.dtype == dtype


@pytest.mark.fault(kind="lazy-build")
@every_format
def test_opcheck(format):
    x, bias = uneven(6, 128, dtype=FP32), gaussian(6, dtype=FP32).requires_grad_()
    q, ops = lowprec.quantize(x, format), torch.ops.lowprec
    # The schema check compares inputs with allclose, which has no float8 kernel.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(
        ops.quantize, (x, *checked_request(x, format)), test_utils=("test_schema", *checks[:2])
    )
    torch.library.opcheck(ops.quantize, (x, *checked_request(x, format, gated=True)), test_utils=checks[:2])
    if format == "nvfp4":
        torch.library.opcheck(ops.rearrange, (*flatten(q), "128x4_shuffled"), test_utils=checks[:2])
        torch.library.opcheck(
            ops.quantize_fenced, (x, *checked_request(x, format, layout="8x4")), test_utils=checks[:2]
        )
        torch.library.opcheck(ops.global_scale, (x,))
    torch.library.opcheck(ops.dequantize, (*flatten(q), FP32), test_utils=checks)
    w = (q.data, q.scale, q.global_scale)
    for options, a in (
        (Options(packing_of(q), packing_of(q), None, FP32), w),
        (Options(packing_of(q), None, q.format), (x, None, None)),
        (Options(packing_of(q)), (x.clone().requires_grad_(), None, None)),
    ):
        torch.library.opcheck(ops.gemm, (encoded(options), *a, *w, bias), test_utils=checks)


eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: compiled(f)[0]], ids=["eager", "compiled"]
)


@eager_and_compiled
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16", "nvfp4_w4a4", "fp8_w8a8"])
def test_gradients_reach_the_bias_and_pass_straight_through_to_the_input(recipe, wrap):
    weights, activations = RECIPES[recipe]
    x, w = uneven(2, 5, 128).requires_grad_(), lowprec.quantize(uneven(48, 128), weights)
    bias, gradient = gaussian(48).requires_grad_(), gaussian(2, 5, 48)
    out = wrap(lambda x: lowprec.linear(x, w, bias, activations))(x)
    assert torch.equal(out, lowprec.linear(x.detach(), w, bias.detach(), activations))
    out.backward(gradient)
    assert_rows_close(x.grad, float64(gradient) @ float64(w))
    assert_rows_close(bias.grad, float64(gradient).sum((0, 1)))


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("must be", lambda x, w: (x[:, :32], w)),
        ("bias has shape", lambda x, w: (x, w, x[0])),
        ("w must have shape", lambda x, w: (x, lowprec.quantize(x[0], "nvfp4"))),
        ("need a format", lambda x, w: (x, w, None, None, 1.0)),
    ],
)
def test_a_compiled_gemm_refuses_bad_input_as_an_eager_one_does(cause, arguments):
    x, w = operands("nvfp4_w4a16", uneven(8, 64), uneven(16, 64))
    with pytest.raises(lowprec.LowprecError, match=cause):
        compiled(lowprec.linear)[0](*arguments(x, w))
