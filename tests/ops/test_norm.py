"""`rms_norm_quantize` and `gelu_mul_quantize` beside the steps that they fuse, compiled, and on bad input."""

import pytest
import torch

import lowprec
from lowprec.accuracy.values import rms_normalized
from lowprec.backends import BACKENDS, known_answers
from lowprec.formats import next_power_of_2
from lowprec.ops.float_norm import rms_norm
from lowprec.ops.norm import RMS_NORM_QUANTIZE
from lowprec.ops.quantization import GELU_MUL_QUANTIZE
from lowprec.testing.chips import is_here, with_kernels_of
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP32,
    assert_same_bytes,
    captured,
    gaussian,
    needs_triton,
    uneven,
)


def test_it_gives_the_bytes_of_llamas_norm():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    x = uneven(16, 512)
    norm = llama.LlamaRMSNorm(512, eps=1e-5).to(x).requires_grad_(False)
    norm.weight.normal_()
    ours, theirs = (
        lowprec.rms_norm_quantize(x, norm.weight, "fp8_token", eps=1e-5),
        lowprec.quantize(norm(x), "fp8_token"),
    )
    # Its float32 sum can move the factor by a last bit.
    assert (ours.dequantize() != theirs.dequantize()).float().mean() < 1e-3


def test_squares_beyond_float32_do_not_overflow():
    x = uneven(2, 64)
    huge, usual = (lowprec.rms_norm_quantize(each, x[0], "fp8_token", eps=0) for each in (x * 2.0**100, x))
    assert_same_bytes(huge, usual)


def test_the_residual_stream_keeps_its_gradient_and_its_inputs():
    x, residual, weight = uneven(3, 64), uneven(3, 64), gaussian(64)
    before = residual.clone()
    plain, _ = lowprec.rms_norm_quantize(x, weight, "nvfp4", eps=1e-6, residual=residual)
    q, summed = lowprec.rms_norm_quantize(x.requires_grad_(), weight, "nvfp4", eps=1e-6, residual=residual)
    summed.sum().backward()
    assert_same_bytes(q, plain)
    assert x.grad.eq(1).all() and torch.equal(residual, before)


def test_no_rows_give_no_rows():
    q, summed = lowprec.rms_norm_quantize(
        uneven(0, 64), gaussian(64), "mxfp4", eps=1e-6, residual=uneven(0, 64)
    )
    assert q.shape == summed.shape == (0, 64)


def test_both_compile_once_and_feed_a_layer():
    layer = lowprec.nn.Linear(lowprec.quantize(gaussian(64, 64), "fp8_token"))
    weight = gaussian(64)

    def block(x, residual):
        q, summed = lowprec.rms_norm_quantize(
            x, weight, "nvfp4", eps=1e-6, residual=residual, global_scale=9.0
        )
        return lowprec.gelu_mul_quantize(layer(q), "fp8_token", approximate="tanh").dequantize(), summed

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = uneven(rows, 64), uneven(rows, 64)
        with torch.compiler.set_stance(stance):
            assert all(map(torch.equal, compiled(*inputs), block(*inputs)))


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_input():
    x, weight = uneven(8, 256), gaussian(256)
    lowprec.rms_norm_quantize(x, weight, "fp8_token", eps=1e-6)
    graph, q = captured(lambda: lowprec.rms_norm_quantize(x, weight, "fp8_token", eps=1e-6))
    x.normal_()
    graph.replay()
    assert_same_bytes(q, lowprec.rms_norm_quantize(x, weight, "fp8_token", eps=1e-6))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": gaussian(32)}, r"weight has shape \(32,\), but x needs \(64,\)"),
        ({"weight": None}, "weight must be a torch.Tensor"),
        ({"eps": -1e-6}, "eps must be a finite number"),
        ({"eps": None}, "eps must be a finite number"),
        ({"residual": gaussian(1, 64)}, r"residual is .*\(1, 64\), but x is"),
        ({"residual": gaussian(3, 64, dtype=FP32)}, "residual is torch.float32"),
        ({"layout": "128x4"}, "Layout '128x4' is for"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    call = {"x": gaussian(3, 64), "weight": gaussian(64), "format": "fp8_token", "eps": 1e-6}
    with pytest.raises(lowprec.LowprecError, match=message):
        lowprec.rms_norm_quantize(**call | changes)


def test_an_unknown_form_of_gelu_is_named():
    with pytest.raises(lowprec.LowprecError, match="Unknown approximate 'fast'"):
        lowprec.gelu_mul_quantize(gaussian(3, 64), "fp8_token", approximate="fast")


@needs_triton
def test_no_pass_over_a_gelu_lets_the_compiler_change_its_rounding(monkeypatch):
    """One kernel finds the tensor's scale and another applies it, so both must compute the same values."""
    from lowprec.backends.triton import launch

    fuses = []
    monkeypatch.setattr(launch, "_through_jit", lambda *_, **named: fuses.append(named["enable_fp_fusion"]))
    x = gaussian(3, 64)
    BACKENDS["triton"].find("gelu_mul_quantize").plan(GELU_MUL_QUANTIZE.describe(x, "fp8_tensor"))(x, None)
    assert fuses == [False, False]


def known_answer(implementation):
    x = gaussian(3, 64)
    problem = RMS_NORM_QUANTIZE.describe(x, x[0], "fp8_token", eps=1e-6, residual=x)
    return known_answers.failure(implementation, known_answers.small(problem))


@needs_triton
def test_our_kernel_passes_its_known_answer():
    assert known_answer(BACKENDS["triton"].find("rms_norm_quantize")) is None


def test_a_norm_that_drops_eps_fails_its_known_answer():
    class NoEps:
        def plan(self, problem):
            right = BACKENDS["reference"].find("rms_norm_quantize").plan(problem)
            return lambda *arguments: right(*arguments[:-1], 0.0)

    assert "failed its known-answer check" in known_answer(NoEps())


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t().contiguous().t(), lambda x: x[:0]])
def test_the_norm_alone_gives_what_the_fused_one_quantizes(backend, view):
    x, residual = (view(gaussian(5, 200, dtype=BF16)) for _ in range(2))
    weight = gaussian(200, dtype=BF16)
    with lowprec.override(lowprec_backend=backend):
        normalized, summed = rms_norm(x, weight, residual, 1e-6)
        assert summed.equal(x + residual) and normalized.equal(rms_normalized(summed, weight, 1e-6))
        assert rms_norm(summed, weight, None, 1e-6).equal(normalized)
        torch.library.opcheck(torch.ops.lowprec.rms_norm, (x, weight, residual, 1e-6))


@needs_triton
@pytest.mark.skipif(DEVICE != "cpu" and not is_here("sm_90"), reason="only Hopper cuts a row")
@pytest.mark.parametrize(
    ("k", "pieces"), [(160, (256, 0)), (608, (512, 128)), (768, (512, 256)), (800, (1024, 0))]
)
@pytest.mark.parametrize(
    "options", [{"format": "nvfp4", "global_scale": 90.0}, {"format": "mxfp4", "layout": "128x4"}]
)
def test_a_row_in_two_pieces_has_the_references_bytes(k, pieces, options, monkeypatch):
    from lowprec.backends.triton.quantize import norm

    monkeypatch.setattr(norm, "_VALUES_TO_FILL_AN_SM", 0)
    assert norm._pieces(k, next_power_of_2(k)) == pieces
    x, residual, weight = gaussian(3, k, dtype=BF16), gaussian(3, k, dtype=BF16), gaussian(k, dtype=BF16)
    with with_kernels_of("sm_90"), lowprec.override(lowprec_backend="triton"):
        q, summed = lowprec.rms_norm_quantize(x, weight, eps=1e-6, residual=residual, **options)
    assert summed.equal(x + residual)
    assert_same_bytes(q, lowprec.quantize(rms_normalized(summed, weight, 1e-6), **options))
