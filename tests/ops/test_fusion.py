"""Under Inductor, GEMMs on Hopper share their input's quantize, and it moves into the kernel before them."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import lowprec
from lowprec.accuracy import values
from lowprec.ops import gemm_fusion
from lowprec.platform import parse_target
from tests.helpers.support import BF16, DEVICE, FNUZ, FP16, assert_rows_close, gaussian, uneven
from tests.nvidia.hopper_facts import on_hopper

pytestmark = [pytest.mark.nvidia, pytest.mark.slow, *([] if DEVICE == "cpu" else [on_hopper])]
ROWS, K = 256, 128


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch):
    """No cache may keep these graphs for a test that is not on Hopper."""
    monkeypatch.setattr(gemm_fusion, "real_target", lambda device: parse_target("sm_90"))
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def layer(format="fp8_token", fp8_dtype=None, **options):
    w = lowprec.prepare(lowprec.quantize(uneven(32, K), format, fp8_dtype=fp8_dtype))
    bias = gaussian(32)
    return lambda x: lowprec.linear(x, w, bias, **{"activations": "fp8_token"} | options)


def run(function, *arguments, **options):
    """The result, and how many quantizes are left in GEMMs and in launches of their own."""
    result, codes = run_and_get_code(torch.compile(function, fullgraph=True, **options), *arguments)
    calls = [line for line in codes[0].splitlines() if "= torch.ops.lowprec." in line and "#" not in line]
    in_gemms = sum("lowprec.gemm" in line and "None, 'fp8_token'" in line for line in calls)
    return result, in_gemms, sum("lowprec.quantize" in line for line in calls)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_fused_quantize_gives_the_usual_bytes(dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    shuffled = every[torch.randperm(2**16)]
    ordinary = values.uneven((2048, K)).to(dtype)
    x = torch.cat([every.view(-1, K), shuffled.view(-1, K), ordinary, torch.zeros(1, K, dtype=dtype)]).to(
        DEVICE
    )
    # The product is rounded, which a fused kernel would skip.
    for factor in (1.0, 1.37):
        expected = lowprec.quantize(x * factor, "fp8_token")
        data, scale = torch.compile(lambda x, factor=factor: gemm_fusion._by_torch(x * factor))(x)
        assert torch.equal(scale, expected.scale)
        assert torch.equal(data.view(torch.uint8), expected.data.view(torch.uint8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_before_three_layers_leaves_no_quantize(dynamic):
    layers = (layer(), layer("fp8_tensor"), layer("mxfp4"))

    def block(x):
        normed = F.layer_norm(x, (K,))
        return normed, [each(normed) for each in layers]

    (normed, outs), in_gemms, apart = run(block, uneven(2, ROWS + 3, K), dynamic=dynamic)
    assert (in_gemms, apart) == (0, 0)
    assert all(torch.equal(out, each(normed)) for out, each in zip(outs, layers, strict=True))


def test_an_input_that_nothing_makes_is_quantized_once():
    layers = (layer(), layer(), layer(activations="fp8_tensor"))
    x = uneven(K, ROWS).T
    outs, in_gemms, apart = run(lambda x: [each(x) for each in layers], x)
    assert (in_gemms, apart) == (0, 1)
    assert all(torch.equal(out, each(x)) for out, each in zip(outs, layers, strict=True))


@pytest.mark.parametrize(("approximate", "prefix"), [("tanh", 40), ("none", 0)])
def test_a_wide_gelu_is_computed_by_the_kernel_that_quantizes_it(approximate, prefix, monkeypatch):
    monkeypatch.setattr(gemm_fusion, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(gemm_fusion, "_WIDEST_FUSED", K - 1)
    linear = layer()

    def mlps(x):
        def joined(activated):
            return linear(torch.cat([x[..., :prefix], activated], -1) if prefix else activated)

        rest = x[..., prefix:]
        # The second differs from a GELU in one constant.
        return joined(F.gelu(rest, approximate=approximate)), joined(nearly_gelu(rest))

    def nearly_gelu(x):
        wide = x.float()
        return (wide * 0.5 * (torch.erf(wide * 0.5) + 1)).to(x.dtype)

    x = uneven(2, 3, K)
    outs, in_gemms, _ = run(mlps, x)
    assert in_gemms == 1
    for out, expected in zip(outs, mlps(x), strict=True):
        assert_rows_close(out, expected)


def test_other_gemms_keep_their_own_quantize():
    scale = torch.full((ROWS, 1), 0.1, device=DEVICE)
    usual, static, other_codes = layer(), layer(input_scale=scale), layer(fp8_dtype=FNUZ)

    def calls(x):
        return usual(x), usual(-x[1:]), usual(-x.float()), static(-x), other_codes(-x)

    x = uneven(ROWS, K)
    outs, in_gemms, apart = run(calls, x)
    assert (in_gemms, apart) == (5, 0)
    assert all(map(torch.equal, outs, calls(x)))


def test_an_annotated_gemm_keeps_its_own_quantize():
    linear = layer()

    def annotated(x):
        with torch.fx.traceback.annotate({"region": 1}):
            return linear(-x)

    assert run(annotated, uneven(ROWS, K))[1:] == (1, 0)


def test_the_gradient_still_passes_straight_through():
    linear = layer()
    x = uneven(ROWS, K).requires_grad_()
    out, in_gemms, _ = run(lambda x: linear(-x), x)
    assert in_gemms == 0
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (out, linear(-x))))
