"""`gated_linear` as a function. Its kernels are held by the shared cases."""

import pytest
import torch
import torch.nn.functional as F

import lowprec
from lowprec.backends import reference
from tests.helpers.support import BF16, FP32, assert_rows_close, gaussian


def composed(x, w, bias):
    gate, up = F.linear(x, w.dequantize(x.dtype), bias).chunk(2, -1)
    return F.silu(gate) * up


@pytest.fixture
def operands():
    w = lowprec.prepare(lowprec.quantize(gaussian(64, 128) / 8, "nvfp4"))
    return gaussian(2, 3, 128, dtype=FP32), w, gaussian(64, dtype=FP32)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_cached_call_does_not_meet_the_plan_of_linear(backend, operands):
    with lowprec.override(lowprec_backend=backend):
        for _ in range(2):
            assert lowprec.linear(*operands).shape == (2, 3, 64)
            assert_rows_close(lowprec.gated_linear(*operands), composed(*operands))


def test_it_compiles_to_one_graph(operands):
    compiled = torch.compile(
        lambda *given: lowprec.gated_linear(*given) + 1, fullgraph=True, backend="aot_eager"
    )
    assert compiled(*operands).equal(lowprec.gated_linear(*operands) + 1)


def test_gradients_reach_the_input_and_the_bias(operands):
    x, w, bias = operands
    leaves = (x.requires_grad_(), bias.requires_grad_())
    ours, expected = (
        torch.autograd.grad(f(x, w, bias).sum(), leaves) for f in (lowprec.gated_linear, composed)
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


def test_a_users_backend_is_given_the_plain_gemm(operands, register):
    asked = []

    class Plain(lowprec.ScaledMM):
        def why_not(self, problem, settings):
            return []

        def plan(self, problem):
            asked.append(problem)
            return lambda a, w, bias: reference.scaled_mm(a, w, bias, problem.out_dtype)

    register("plain", Plain())
    assert lowprec.explain(lowprec.gated_linear, *operands).backend == "plain"
    assert_rows_close(lowprec.gated_linear(*operands), composed(*operands))
    assert [(problem.n, problem.gate) for problem in asked] == [(64, None)]


@pytest.mark.parametrize(("m", "k"), [(0, 32), (3, 0)])
def test_an_empty_gemm_gives_the_gate_of_its_bias(m, k):
    x, bias = gaussian(m, k, dtype=BF16), gaussian(8, dtype=BF16)
    w = lowprec.quantize(gaussian(8, k), "fp8_token")
    torch.testing.assert_close(lowprec.gated_linear(x, w, bias), composed(x, w, bias))


@pytest.mark.parametrize(
    ("shape", "act_fn", "message"),
    [
        ((7, 32), "silu", r"\[2N, K\].*\(7, 32\)"),
        ((2, 8, 32), "silu", r"\[2N, K\].*\(2, 8, 32\)"),
        ((8, 32), "relu2", "Unknown act_fn 'relu2'"),
        ((8, 32), None, "Unknown act_fn None"),
    ],
)
def test_bad_input_is_named(shape, act_fn, message):
    w = lowprec.quantize(gaussian(*shape), "fp8_token")
    with pytest.raises(lowprec.LowprecError, match=message):
        lowprec.gated_linear(gaussian(2, 3, 32), w, act_fn=act_fn)
