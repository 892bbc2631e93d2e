"""Answers of `moe` and `grouped_mm` that are worked out by hand, and relations between calls."""

import math

import pytest
import torch

import lowprec
from lowprec.accuracy import experts as oracle
from lowprec.activations import parse_activation
from lowprec.dispatch import plan_for
from lowprec.ops.experts.grouped import GROUPED_MM
from lowprec.testing.trial import fresh_memory_poisoned
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP32,
    NAN,
    assert_rows_close,
    assert_same_values,
    float64,
    gaussian,
    uneven,
)

GPT_OSS = lowprec.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
WIDTH = 32


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def stacked(*matrices, format="fp8_token"):
    return lowprec.prepare(lowprec.stack(lowprec.quantize(each, format) for each in matrices))


def layer(experts=4, hidden=64, inner=32, format="nvfp4", rows=None):
    gate_up = stacked(*(gaussian(experts, rows or 2 * inner, hidden) / hidden**0.5), format=format)
    return gate_up, stacked(*gaussian(experts, hidden, inner), format=format)


def one_expert(gate, up, weight=1.0, **options):
    """Of x = 1, through an expert that multiplies it by `gate` and `up`, and whose down is 1."""
    eye = torch.eye(WIDTH, device=DEVICE)
    weights = (stacked(torch.cat([gate * eye, up * eye])), stacked(eye))
    x = torch.ones(1, WIDTH, device=DEVICE)
    return lowprec.moe(x, *weights, tensor([[0]]), tensor([[weight]]), **options)[0, 0].item()


@pytest.mark.fault(kind="idle-expert")
def test_each_row_of_uneven_groups_is_that_token_alone(experts):
    w, x = layer()[0], uneven(40, 64)
    with fresh_memory_poisoned():
        out = lowprec.grouped_mm(x, w, tensor([0, 33, 33, 34], torch.int32))
    assert_rows_close(out[:33], float64(x[:33]) @ float64(w)[1].T)
    assert_rows_close(out[33:34], float64(x[33:34]) @ float64(w)[3].T)
    assert not out[34:].any()


@pytest.mark.fault(kind="empty-batch")
@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_no_slots_give_zeros(experts, tokens, top_k):
    x, weights = uneven(tokens, 64).requires_grad_(), gaussian(tokens, top_k)
    out = lowprec.moe(x, *layer(), weights.long(), weights)
    out.sum().backward()
    assert out.shape == x.shape and not out.any() and not x.grad.any()
    assert lowprec.grouped_mm(x[:0], layer()[0], tensor([0] * 4)).shape == (0, 64)


@pytest.mark.fault(kind="skipped-id")
def test_an_id_of_minus_one_is_not_the_last_expert(experts):
    matrices = gaussian(4, 64, 64), gaussian(4, 64, 32)
    for each in matrices:
        each[-1] = NAN
    weights = [stacked(*each) for each in matrices]
    x, ids, shares = uneven(2, 64), tensor([[2, -1], [-1, -1]]), tensor([[0.5, NAN], [NAN, 0.5]])
    with fresh_memory_poisoned():
        out = lowprec.moe(x, *weights, ids, shares)
    assert_rows_close(out[:1], lowprec.moe(x[:1], *weights, ids[:1, :1], shares[:1, :1]))
    assert out[0].any() and not out[1].any()
    assert ids.tolist() == [[2, -1], [-1, -1]] and shares.isnan().tolist() == [[False, True], [True, False]]


@pytest.mark.fault(kind="repeated-expert")
def test_an_expert_that_comes_twice_counts_twice(experts):
    weights, x = layer(), uneven(1, 64, dtype=FP32)
    once = lowprec.moe(x, *weights, tensor([[1]]), tensor([[1.0]]))
    assert_rows_close(lowprec.moe(x, *weights, tensor([[1, 1]]), tensor([[0.25, 0.5]])), 0.75 * once)


@pytest.mark.fault(kind="routing-weight")
def test_the_routing_weight_is_applied_once_and_on_its_side(experts):
    assert one_expert(2, 2, 0.25) == pytest.approx(0.881, abs=1e-3)
    assert one_expert(2, 2, 0.25, weights_on_input=True) == pytest.approx(0.156, abs=1e-3)


@pytest.mark.fault(kind="routing-weight")
def test_the_down_bias_is_weighted(experts):
    zeros = [stacked(*torch.zeros(2, rows, WIDTH, device=DEVICE)) for rows in (2 * WIDTH, WIDTH)]
    x, bias = torch.ones(1, WIDTH, device=DEVICE), torch.ones(2, WIDTH, device=DEVICE)
    assert lowprec.moe(x, *zeros, tensor([[0, 1]]), tensor([[0.25, 0.25]]), down_bias=bias).eq(0.5).all()


@pytest.mark.fault(kind="token-order")
@pytest.mark.parametrize("activations", [None, pytest.param("fp8_token", marks=pytest.mark.slow)])
def test_a_tokens_bits_do_not_depend_on_its_place(experts, activations):
    weights, x = layer(format="fp8_token"), uneven(300, 64)
    ids, shares = oracle.skewed(300, 2, 4).to(DEVICE), gaussian(300, 2)

    def run(order):
        return lowprec.moe(x[order], *weights, ids[order], shares[order], activations=activations)

    first = run(slice(None))
    for _ in range(20 if DEVICE == "cuda" else 1):
        order = torch.randperm(300, device=DEVICE)
        assert torch.equal(run(order), first[order])


@pytest.mark.fault(kind="gate-and-up")
def test_the_gate_comes_first(experts):
    assert one_expert(1, 3) == pytest.approx(2.193, abs=1e-3)


@pytest.mark.fault(kind="shared-scale")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_gate_and_up_and_each_expert_keep_their_own_scales(experts, format):
    def gate_up(size):
        halves = (torch.full((WIDTH, 64), size * value / 64, device=DEVICE) for value in (1, 3))
        return lowprec.concat(lowprec.quantize(half, format) for half in halves)

    down = torch.eye(64, WIDTH, device=DEVICE)
    weights = lowprec.stack([gate_up(1), gate_up(1000)]), stacked(down, 1000 * down, format=format)
    out = lowprec.moe(torch.ones(1, 64, device=DEVICE), *weights, tensor([[0]]), tensor([[1.0]]))
    assert out[0, 0].item() == pytest.approx(2.193, abs=1e-3)


@pytest.mark.fault(kind="dropped-clamp")
def test_a_swiglu_keeps_its_limit_and_offset(experts):
    assert one_expert(20, 20, act_fn=lowprec.SwiGLU(limit=10)) == pytest.approx(99.995, abs=1e-3)
    assert one_expert(20, 20, act_fn=GPT_OSS) == pytest.approx(56.0, abs=1e-3)
    assert one_expert(20, -20, act_fn=GPT_OSS) == pytest.approx(-42.0, abs=1e-3)
    assert math.isnan(one_expert(NAN, 1, act_fn=GPT_OSS)) and math.isnan(one_expert(1, NAN, act_fn=GPT_OSS))


@pytest.mark.fault(kind="tiny-tensor")
def test_a_dead_experts_tiny_scales_give_about_zero(experts):
    live = layer(2, 128, 128, "fp8_block")
    factors = tensor([1.0, 0.0]).view(2, 1, 1)
    dead = [
        lowprec.QuantizedTensor.from_parts(w.data, (w.scale * factors).clamp(min=1e-23), "fp8_block")
        for w in live
    ]
    x, routing = uneven(4, 128), (tensor([[0], [1], [0], [1]]), torch.ones(4, 1, device=DEVICE))
    before, after = (lowprec.moe(x, *weights, *routing, activations="fp8_group") for weights in (live, dead))
    assert torch.equal(after[::2], before[::2]) and after[1::2].abs().max() < 1e-20


@pytest.mark.parametrize("ends", [[3, 2, 5, 6], [-1, 2, 3, 4], [1, 2, 3, 7], [1, 2, 3, 2**32 + 4]])
def test_bad_offsets_are_refused_or_make_everything_nan(experts, ends):
    call = (uneven(6, 64), layer()[0], tensor(ends))
    assert plan_for(GROUPED_MM.describe(*call))(*call, None).isnan().all()
    if DEVICE == "cpu":
        with pytest.raises(lowprec.LowprecError, match=r"offsets\[\d\] is"):
            lowprec.grouped_mm(*call)


@pytest.mark.parametrize(
    ("format", "act_fn", "weights_on_input"),
    [
        ("nvfp4", "silu", False),
        ("mxfp4", lowprec.SwiGLU(1.702, 0.7, 1.0), False),
        ("fp8_block", "gelu", True),
        ("fp8_tensor", "gelu_tanh", False),
        ("mxfp8", "relu2", True),
    ],
)
def test_gradients_are_those_of_the_dequantized_layer(experts, format, act_fn, weights_on_input):
    activation = parse_activation(act_fn)
    weights = layer(format=format, rows=64 if activation.is_gated else 32)
    ids = oracle.skewed(9, 2, 4).to(DEVICE)
    ids[0, 1] = -1
    shapes = ((9, 64), (9, 2), *(w.shape[:2] for w in weights))
    inputs = [gaussian(*shape, dtype=FP32).requires_grad_() for shape in shapes]
    x, shares, gate_up_bias, down_bias = inputs
    options = {"act_fn": act_fn, "weights_on_input": weights_on_input}
    out = lowprec.moe(x, *weights, ids, shares, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)
    gradient = torch.randn_like(out)

    exact = [float64(each).requires_grad_() for each in inputs]
    projections = list(zip(map(float64, weights), exact[2:], strict=True))
    expected = oracle.layer(exact[0], ids.cpu(), exact[1], projections, activation, weights_on_input)
    wanted = torch.autograd.grad(expected, exact, float64(gradient))
    for ours, theirs in zip(torch.autograd.grad(out, inputs, gradient), wanted, strict=True):
        assert_rows_close(ours, theirs, 1e-3)
    assert not wanted[3][-1].any()


@pytest.mark.parametrize("activations", [None, "fp8_token"])
def test_a_grouped_gradient_passes_through_the_quantize_and_skips_the_last_rows(experts, activations):
    w, x, bias = (
        layer(format="fp8_token")[0],
        uneven(7, 64).requires_grad_(),
        gaussian(4, 64).requires_grad_(),
    )
    out = lowprec.grouped_mm(x, w, tensor([2, 2, 5, 5]), bias=bias, activations=activations)
    gradient = gaussian(7, 64)
    out.backward(gradient)
    owners = torch.tensor([0, 0, 2, 2, 2, -1, -1])
    assert_rows_close(x.grad, oracle.by_experts(float64(gradient), owners, float64(w).mT, None))
    assert_rows_close(bias.grad, (torch.arange(4)[:, None] == owners).double() @ float64(gradient))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_token", "fp8_group"])
def test_each_expert_quantizes_under_its_own_static_scale(experts, format):
    weights, x = layer(2, format="fp8_token"), gaussian(6, 64)
    routing = tensor([[0], [1]] * 3), torch.ones(6, 1, device=DEVICE)
    # The second saturates, so that a mix-up shows.
    scales = tensor([300.0, 1e5] if format == "nvfp4" else [0.02, 1e-4])

    def run(scale):
        return lowprec.moe(x, *weights, *routing, activations=format, down_input_scale=scale)

    together = run(scales)
    for expert in range(2):
        assert_rows_close(together[expert::2], run(scales[expert])[expert::2])
    assert not torch.allclose(together[1::2], run(scales[0])[1::2], rtol=0.1)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_one_static_scale_may_have_any_rank(experts, format):
    call = (gaussian(1, 64), *layer(1), tensor([[0]]), tensor([[1.0]]))

    def run(*shape):
        scales = (torch.full(shape, 0.5, device=DEVICE) for _ in range(2))
        return lowprec.moe(
            *call, activations=format, gate_up_input_scale=next(scales), down_input_scale=next(scales)
        )

    assert torch.equal(run(1), run()) and torch.equal(run(1, 1), run())


@pytest.mark.gpu
@pytest.mark.fault(kind="offsets")
@pytest.mark.parametrize(("format", "count"), [("fp8_token", 257), ("nvfp4", 513)])
def test_the_last_of_many_experts_is_read_past_two_gigabytes(format, count):
    first, last = (lowprec.quantize(uneven(2048, 4096), format) for _ in range(2))
    w, x = lowprec.prepare(lowprec.stack([first] * (count - 1) + [last])), uneven(3, 4096)
    assert_rows_close(lowprec.grouped_mm(x, w, tensor([0] * (count - 1) + [3])), float64(x) @ float64(last).T)


@pytest.mark.gpu
@pytest.mark.fault(kind="offsets")
def test_the_last_of_many_tokens_is_written_past_two_gigabytes():
    weights, x = layer(16, 4096, 64), uneven(1, 4096).repeat(65536, 1)
    ids = torch.arange(10, device=DEVICE).repeat(65536, 1)
    out = lowprec.moe(x, *weights, ids, torch.ones_like(ids, dtype=BF16))
    assert out[0].any()
    assert_same_values(out[-1], out[0])
