"""Model code that handles a layer's weight itself."""

import pytest
import torch

import lowprec
from lowprec import errors
from lowprec.nn import Linear
from lowprec.testing import pretend
from tests.helpers.support import DEVICE, every_recipe, gaussian
from tests.helpers.tiny_models import tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*dequantizes it at each call:lowprec.LowprecWarning")


@pytest.fixture(autouse=True)
def _with_prepared_weights_and_no_warning_spent(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pretend("sm_90"):
        yield


def weight_of(recipe):
    return Linear.from_linear(torch.nn.Linear(64, 32, device=DEVICE), recipe).weight


def facts(w):
    sizes = (w.ndim, w.dim(), w.size(), w.size(-1), w.numel(), w.detach().requires_grad_(False).shape)
    return sizes, w.requires_grad, w.grad, w.is_cpu, w.is_cuda, w.is_meta, w.is_floating_point()


@every_recipe
def test_a_weight_answers_cheap_questions_as_its_values_would(recipe):
    w = weight_of(recipe)
    values = w.dequantize()
    assert facts(w) == facts(values)
    assert facts(w.to("meta")) == facts(values.to("meta"))
    assert not errors._warned


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w[:, 8:24],
        lambda w: w.T + w.mT + w.t() + w.transpose(0, 1) + w.permute(1, 0),
        lambda w: w.view(2, -1) + w.reshape(2, -1),
        lambda w: w.chunk(2)[1] + w.split(16)[0],
        lambda w: w.float() + w.half() + w.bfloat16(),
        lambda w: w @ w.T,
        lambda w: torch.ones(2, 32, device=DEVICE) @ w,
    ],
)
def test_reading_a_weights_values_dequantizes_it_and_says_so(read):
    w = weight_of("nvfp4_w4a16")
    with pytest.warns(lowprec.LowprecWarning, match="dequantizes it at each call"):
        result = read(w)
    assert torch.equal(result, read(w.dequantize()))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.__setitem__(0, 0),
        lambda w: w[0].zero_(),
        lambda w: w.T.mul_(2),
        lambda w: torch.narrow(w, 0, 0, 4).zero_(),
        lambda w: w.normal_(),
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
    ],
)
def test_a_write_that_would_be_lost_raises(write):
    with pytest.raises(lowprec.LowprecError, match="quantized weight"):
        write(weight_of("fp8_w8a16"))


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16"])
def test_codes_are_not_copied_into_a_float_weight_as_if_they_were_values(recipe):
    w = weight_of(recipe)
    larger = torch.zeros(40, 64, device=DEVICE)
    with pytest.raises(lowprec.LowprecError, match="codes, not values"):
        larger[:32] = w.data[:32]
    with pytest.raises(lowprec.LowprecError, match="codes, not values"):
        larger[:32].copy_(w.data)
    assert not larger.any()


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16"])
@pytest.mark.parametrize("mean_resizing", [False, True])
def test_resizing_a_quantized_head_is_refused(recipe, mean_resizing):
    model = lowprec.quantize_model(tiny_llama(), {"lm_head": recipe}, skip=())
    with pytest.raises(lowprec.LowprecError, match="before you quantize"):
        model.resize_token_embeddings(272, mean_resizing=mean_resizing)


def test_a_slice_of_a_weight_passes_gradients_to_the_input():
    w = weight_of("fp8_w8a16")
    x = gaussian(3, 16, dtype=torch.float32).requires_grad_()
    torch.nn.functional.linear(x, w[:, :16]).sum().backward()
    torch.testing.assert_close(x.grad[0], w.dequantize()[:, :16].sum(0))


def test_the_questions_compile_into_one_graph():
    layer = Linear.from_linear(torch.nn.Linear(64, 32, device=DEVICE), "nvfp4_w4a16")

    def call(x):
        w = layer.weight.detach()
        return layer(x).view(-1, w.size(0)) * w.ndim + w.numel() + w.requires_grad + w.is_meta

    x = gaussian(3, 64, dtype=torch.float32)
    assert torch.equal(torch.compile(call, backend="aot_eager", fullgraph=True)(x), call(x))
