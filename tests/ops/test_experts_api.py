"""`grouped_mm` and `moe`: bad input, compiled calls, other backends and known answers."""

import copy

import pytest
import torch

import lowprec
from lowprec.accuracy import experts as oracle
from lowprec.backends import BACKENDS, known_answers
from lowprec.backends.reference import activations as reference_activations
from lowprec.ops.experts.grouped import GROUPED_MM
from lowprec.ops.experts.layer import MOE
from tests.helpers.support import DEVICE, FP32, assert_rows_close, captured, gaussian, needs_triton


def stack(*shape, format="nvfp4"):
    return lowprec.prepare(lowprec.stack(lowprec.quantize(each / 8, format) for each in gaussian(*shape)))


def layer_call(tokens=6, format="nvfp4", **changes):
    call = {
        "x": gaussian(tokens, 64),
        "gate_up": stack(4, 128, 64, format=format),
        "down": stack(4, 64, 64, format=format),
        "topk_ids": oracle.even(tokens, 2, 4).to(DEVICE),
        "topk_weights": gaussian(tokens, 2),
    }
    return call | changes


def grouped_call(format="nvfp4", **changes):
    offsets = torch.tensor([1, 1, 4, 6], dtype=torch.int32, device=DEVICE)
    return {"a": gaussian(6, 64), "w": stack(4, 32, 64, format=format), "offsets": offsets} | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"x": gaussian(2, 3, 64)}, r"x must have shape \[T, H\]"),
        (lambda: {"x": gaussian(6, 32)}, r"x has shape \(6, 32\), gate_up"),
        (lambda: {"gate_up": gaussian(4, 128, 64)}, "gate_up must be a QuantizedTensor"),
        (lambda: {"down": lowprec.quantize(gaussian(64, 64), "nvfp4")}, r"down must be .*\[E, N, K\]"),
        (lambda: {"down": stack(3, 64, 64)}, r"down \(3, 64, 64\)"),
        (lambda: {"act_fn": "relu2"}, r"'relu2' they must be .*\[E, I, H\]"),
        (lambda: {"act_fn": "swish"}, "Unknown act_fn 'swish'"),
        (lambda: {"act_fn": torch.nn.SiLU()}, "Unknown act_fn SiLU"),
        (lambda: {"act_fn": lowprec.SwiGLU(limit=0)}, "limit must be positive"),
        (lambda: {"act_fn": lowprec.SwiGLU(alpha=float("nan"))}, "alpha must be a finite number"),
        (lambda: {"topk_ids": gaussian(6, 2)}, "topk_ids's dtype must be int32 or int64"),
        (lambda: {"topk_ids": [[0, 1]] * 6}, "topk_ids must be a torch.Tensor"),
        (lambda: {"topk_weights": gaussian(6, 3)}, r"topk_weights \(6, 3\)"),
        (lambda: {"down_bias": gaussian(64)}, r"down_bias has shape \(64,\).*\(4, 64\)"),
        (lambda: {"activations": "int8"}, "Unknown format 'int8'"),
        (lambda: {"activations": "fp8_block"}, "between tokens"),
        (lambda: {"down_input_scale": 1.0}, "down_input_scale needs a format"),
        (lambda: {"activations": "mxfp8", "down_input_scale": 1.0}, "leave down_input_scale out"),
        (lambda: {"activations": "nvfp4", "down_input_scale": 0.0}, "down_input_scale must be positive"),
        (lambda: {"activations": "nvfp4", "down_input_scale": gaussian(3).abs()}, r"have shape \(4,\)"),
        (lambda: {"activations": "nvfp4", "gate_up_input_scale": gaussian(4).abs()}, "must be one value"),
    ],
)
def test_a_bad_argument_of_moe_is_named(changes, message):
    with pytest.raises(lowprec.LowprecError, match=message):
        lowprec.moe(**layer_call(**changes()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"a": gaussian(6, 32)}, r"a has shape \(6, 32\) and w \(4, 32, 64\)"),
        (lambda: {"offsets": torch.arange(5, device=DEVICE)}, "5 ends of groups, but w has 4"),
        (lambda: {"offsets": gaussian(4)}, "offsets's dtype"),
        (lambda: {"bias": gaussian(32)}, r"bias has shape \(32,\)"),
        (
            lambda: {"a": lowprec.quantize(gaussian(6, 64), "nvfp4"), "activations": "nvfp4"},
            "quantized already",
        ),
    ],
)
def test_a_bad_argument_of_grouped_mm_is_named(changes, message):
    with pytest.raises(lowprec.LowprecError, match=message):
        lowprec.grouped_mm(**grouped_call(**changes()))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's scales pass unread")
@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_triton)])
def test_a_static_scale_that_goes_bad_is_refused_by_a_cached_call(backend):
    call = layer_call(1, activations="nvfp4", down_input_scale=torch.ones(4))
    with lowprec.override(lowprec_backend=backend):
        lowprec.moe(**call)
        call["down_input_scale"][2] = 0
        with pytest.raises(lowprec.LowprecError, match="down_input_scale must be positive"):
            lowprec.moe(**call)


def test_a_capture_on_the_reference_backend_names_the_way_out(monkeypatch):
    monkeypatch.setattr("lowprec.backends.reference.experts.is_capturing", lambda device: True)
    with (
        lowprec.override(lowprec_backend="reference"),
        pytest.raises(lowprec.LowprecError, match="once before"),
    ):
        lowprec.moe(**layer_call())


def with_gradients(function, call, names):
    inputs = {name: call[name].clone().requires_grad_() for name in names}
    out = function(**call | inputs)
    return out, *torch.autograd.grad(out, list(inputs.values()), torch.ones_like(out))


def test_a_layer_compiles_once_for_any_tokens_with_its_gradients():
    torch.compiler.reset()
    compiled = torch.compile(lowprec.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    options = {"act_fn": lowprec.SwiGLU(1.702, 7.0, 1.0), "activations": "nvfp4", "down_input_scale": 40.0}
    for tokens, stance in ((6, "default"), (11, "fail_on_recompile")):
        call = layer_call(tokens, down_bias=gaussian(4, 64), **options)
        names = ("x", "topk_weights", "down_bias")
        with torch.compiler.set_stance(stance):
            results = with_gradients(compiled, call, names)
        assert all(map(torch.equal, results, with_gradients(lowprec.moe, call, names)))


def test_a_grouped_gemm_compiles_with_its_gradients():
    torch.compiler.reset()
    compiled = torch.compile(lowprec.grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    call = grouped_call(bias=gaussian(4, 32), activations="fp8_token", out_dtype=FP32)
    results = [with_gradients(function, call, ("a", "bias")) for function in (compiled, lowprec.grouped_mm)]
    assert all(map(torch.equal, *results))


def test_a_second_derivative_and_a_tangent_raise():
    call = layer_call()
    x = call.pop("x").requires_grad_()
    (gradient,) = torch.autograd.grad(lowprec.moe(x, **call).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    with pytest.raises(lowprec.LowprecError, match="Forward-mode"):
        torch.func.jvp(lambda x: lowprec.moe(x, **call), (x,), (x,))


def test_autocast_changes_nothing():
    call = layer_call(x=gaussian(6, 64, dtype=FP32))
    with torch.autocast(DEVICE, torch.bfloat16):
        under_autocast = with_gradients(lowprec.moe, call, ["x"])
    assert all(map(torch.equal, under_autocast, with_gradients(lowprec.moe, call, ["x"])))


class Doubling(lowprec.GroupedMM):
    def why_not(self, problem, settings):
        return []

    def plan(self, problem):
        right = BACKENDS["reference"].find("grouped_mm").plan(problem)
        return lambda *arguments: 2 * right(*arguments)


def test_a_users_grouped_gemm_runs_a_composed_layer_but_no_backward_pass(register):
    call, grouped = layer_call(act_fn="relu2", gate_up=stack(4, 64, 64)), grouped_call()
    with lowprec.override(lowprec_backend="moe=reference"):
        plain = lowprec.moe(**call), with_gradients(lowprec.grouped_mm, grouped, ["a"])[1]
        register("doubling", Doubling())
        assert_rows_close(lowprec.moe(**call), 8 * plain[0])
        assert torch.equal(with_gradients(lowprec.grouped_mm, grouped, ["a"])[1], plain[1])


def test_a_scaled_mm_backend_is_never_asked_for_experts(register):
    class Everything(lowprec.ScaledMM):
        def why_not(self, problem, settings):
            return []

        def plan(self, problem):
            raise AssertionError

    register("everything", Everything())
    assert lowprec.explain(lowprec.moe, **layer_call()).rejected["everything"] == [
        "it does not implement moe"
    ]
    assert lowprec.moe(**layer_call()).isfinite().all()


def problems():
    static = {"activations": "fp8_tensor", "down_input_scale": torch.ones(4, device=DEVICE)}
    grouped = GROUPED_MM.describe(**grouped_call(bias=gaussian(4, 32)))
    return {
        "grouped": grouped,
        "gradient": grouped._replace(transposed=True, bias_dtype=None),
        "layer": MOE.describe(**layer_call(200)),
        "static": MOE.describe(**layer_call(200, "fp8_tensor", **static)),
    }


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["grouped", "gradient", "layer", "static"])
def test_our_kernels_pass_their_known_answers(kind):
    problem = problems()[kind]
    kernel = BACKENDS["triton"].find(problem.operation)
    large = problem._replace(group_bucket=128) if kind in ("grouped", "gradient") else problem
    assert known_answers.failure(kernel, kernel.with_same_kernel(known_answers.small(large), large)) is None


@pytest.mark.parametrize("kind", ["grouped", "gradient", "layer", "static"])
def test_a_kernel_that_uses_the_first_experts_scale_fails_its_known_answer(kind):
    def with_first_scale(value):
        if isinstance(value, lowprec.interfaces.Projection):
            return value._replace(w=with_first_scale(value.w))
        if isinstance(value, lowprec.QuantizedTensor) and len(value.shape) == 3:
            outer = value.scale if value.global_scale is None else value.global_scale
            outer.copy_(outer[:1].clone().expand_as(outer))
        return value

    class FirstScale:
        def plan(self, problem):
            right = BACKENDS["reference"].find(problem.operation).plan(problem)
            return lambda *given: right(*map(with_first_scale, copy.deepcopy(given)))

    assert "failed its known-answer check" in known_answers.failure(
        FirstScale(), known_answers.small(problems()[kind])
    )


def test_a_kernel_that_rounds_the_largest_activation_the_other_way_passes_its_known_answer(monkeypatch):
    activate = reference_activations.activate

    def one_step_up(x, activation):
        x.view(-1).view(torch.int16)[x.argmax()] += 1
        return activate(x, activation)

    class OtherRounding:
        def plan(self, problem):
            def run(*arguments):
                with monkeypatch.context() as patch:
                    patch.setattr(reference_activations, "activate", one_step_up)
                    return BACKENDS["reference"].find("moe").plan(problem)(*arguments)

            return run

    call = layer_call(gate_up=stack(4, 64, 64), act_fn="relu2", activations="nvfp4")
    assert known_answers.failure(OtherRounding(), known_answers.small(MOE.describe(**call))) is None


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_one_cuda_graph_serves_any_routing(tokens, activations):
    call = layer_call(tokens, activations=activations)
    lowprec.moe(**call)
    graph, out = captured(lambda: lowprec.moe(**call))
    for router in (oracle.skewed, oracle.one_expert, oracle.partly_skipped):
        call["topk_ids"].copy_(router(tokens, 2, 4))
        graph.replay()
        assert torch.equal(out, lowprec.moe(**call))
