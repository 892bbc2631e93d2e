import pytest
import torch

import lowprec
from lowprec.nn import QATLinear
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_rows_close,
    cpu_reference,
    exact_product,
    float64,
    gaussian,
)
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama

pytestmark = pytest.mark.nvidia


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((128,), BF16), ((2, 3, 5, 128), BF16), ((20, 128), FP16), ((20, 128), FP32)],
    ids=str,
)
def test_forward_is_w4a4_and_backward_is_straight_through(shape, dtype, compiled):
    torch.compiler.reset()
    layer, x = QATLinear(128, 48, device=DEVICE, dtype=dtype), gaussian(*shape, dtype=dtype).requires_grad_()
    out = (torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else layer)(x)
    gradient = gaussian(*shape[:-1], 48, dtype=dtype)
    out.backward(gradient)
    assert out.dtype == x.grad.dtype == layer.weight.grad.dtype == dtype

    x16, w16, b16, g16 = (
        t.detach().to(FP16 if dtype == FP16 else BF16) for t in (x, layer.weight, layer.bias, gradient)
    )
    assert_rows_close(
        out,
        exact_product(cpu_reference(x16.view(-1, 128), "nvfp4"), cpu_reference(w16, "nvfp4"), b16).view(
            out.shape
        ),
        5e-3,
    )
    rows = float64(g16).view(-1, 48)
    assert_rows_close(x.grad, float64(g16) @ float64(w16), 5e-3)
    assert_rows_close(layer.weight.grad, rows.T @ float64(x16).view(-1, 128), 5e-3)
    assert_rows_close(layer.bias.grad, rows.sum(0), 5e-3)


def test_on_gaussian_data_it_is_within_15_percent_of_the_unquantized_product():
    layer, x = QATLinear(512, 256, bias=False, device=DEVICE, dtype=BF16), gaussian(128, 512)
    torch.nn.init.normal_(layer.weight)
    exact = exact_product(x, layer.weight)
    assert 0.05 < (float64(layer(x)) - exact).norm() / exact.norm() < 0.15


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_computes_in_16_bits_and_keeps_float32_gradients(dtype):
    layer, x = QATLinear(64, 32, device=DEVICE), gaussian(5, 64, dtype=FP32)
    with torch.autocast(DEVICE, dtype):
        out = layer(x)
    out.sum().backward()
    assert (out.dtype, layer.weight.grad.dtype) == (dtype, FP32)
    assert torch.equal(out, layer(x.to(dtype)))


def test_an_empty_batch_has_zero_gradients():
    layer = QATLinear(64, 32, device=DEVICE)
    layer(gaussian(0, 64)).sum().backward()
    assert (layer.weight.grad == 0).all()


def test_the_swap_keeps_the_parameters_and_their_names():
    model = tiny_llama()
    before = dict(model.named_parameters())
    assert lowprec.nn.prepare_qat(model) is model
    assert sum(isinstance(module, QATLinear) for module in model.modules()) == 7
    assert all(before[name] is parameter for name, parameter in model.named_parameters())


@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2])
def test_a_swapped_model_learns_and_then_quantizes_to_what_it_learned(build):
    model, tokens = build().to(DEVICE, BF16), torch.randint(100, (2, 9), device=DEVICE)
    original = model(tokens).logits
    assert_rows_close(lowprec.nn.prepare_qat(model)(tokens).logits, original, 0.3)
    layers = [module for module in model.modules() if isinstance(module, QATLinear)]
    optimizer, losses = torch.optim.Adam([layer.weight for layer in layers], 3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    trained = model(tokens).logits
    assert_rows_close(lowprec.quantize_model(model, "nvfp4_w4a4")(tokens).logits, trained, 2e-2)
    assert not any(isinstance(module, QATLinear) for module in model.modules())
