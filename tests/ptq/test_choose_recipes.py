"""`choose_recipes`."""

import copy

import pytest
import torch
from torch import nn

import lowprec
from lowprec.nn import Experts, Linear
from lowprec.nn.joined import joined_groups
from lowprec.ptq.budget import Option, allocate
from lowprec.ptq.sensitivity import _random_gradient
from tests.helpers.support import DEVICE, NAN
from tests.helpers.tiny_models import tiny_llama
from tests.ptq.support import quantized_names, stack
from tests.ptq.test_refine import tiny_mixtral

FP4, FP8 = "nvfp4_w4a16", "fp8_w8a16"
TOKENS = [torch.arange(3, 67).view(2, 32)]


class Branches(nn.Module):
    """Four layers with equal errors of their own, of which the result feels one most."""

    def __init__(self, loud):
        super().__init__()
        self.branches, self.loud = nn.ModuleList(nn.Linear(256, 16) for _ in range(4)), loud

    def forward(self, x):
        return sum(layer(x) * (5 if at == self.loud else 1) for at, layer in enumerate(self.branches))


def mean_bits(model):
    weights = [each.weight for each in model.modules() if hasattr(each, "qweight")]
    return 8 * sum(each.nbytes for each in weights) / sum(each.shape.numel() for each in weights)


@pytest.mark.parametrize("loud", [0, 2])
@torch.inference_mode()
def test_the_bits_go_to_the_layer_that_the_result_depends_on(loud):
    with torch.inference_mode(False):
        model = Branches(loud).to(DEVICE).requires_grad_(False)
    recipes = lowprec.choose_recipes(model, [torch.randn(32, 256)], bits=5.5)
    assert recipes == {f"branches.{at}": FP8 if at == loud else FP4 for at in range(4)}


def test_the_random_gradient_has_the_covariance_of_the_kls_hessian():
    logits = torch.tensor([2.0, 0.0, -1.0, -torch.inf])
    gradients = _random_gradient(logits.expand(20000, -1), True, torch.Generator().manual_seed(0))
    p = logits.softmax(0)
    torch.testing.assert_close(gradients.t() @ gradients / 20000, p.diag() - p.outer(p), atol=4e-3, rtol=0)


def test_spare_bits_go_to_a_smaller_step_and_never_to_a_worse_recipe():
    options = [
        [Option(4, 100, "small"), Option(14, 0, "large")],
        [Option(1, 3, "small"), Option(3, 1, "large")],
        [Option(1, 1, "small"), Option(2, 2, "large")],
    ]
    assert [each.recipe for each in allocate(options, 15)] == ["small", "large", "small"]
    assert [each.recipe for each in allocate(options, 99)] == ["large", "large", "small"]


@pytest.mark.parametrize("bits", [4.6, 5.5, 7])
def test_the_budget_holds_joined_layers_agree_and_the_result_is_saved(bits, tmp_path):
    model = tiny_llama().train()
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    recipes = lowprec.choose_recipes(model, TOKENS, bits)
    assert torch.get_rng_state().equal(seed) and model.training
    assert all(each.grad is None for each in model.parameters())
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert recipes == lowprec.choose_recipes(model, iter(TOKENS), bits) and len(recipes) == 7
    assert all(len({recipes[name] for name in group}) == 1 for group in joined_groups(recipes))
    lowprec.save(lowprec.quantize_model(model, recipes), tmp_path)
    assert bits - 1 < mean_bits(lowprec.load(tmp_path)) <= bits


def test_a_budget_that_cannot_be_met_names_the_smallest_that_can():
    model, x = stack(), [torch.randn(8, 32)]
    with pytest.raises(ValueError, match=r"smallest budget that can be met is 4\.532"):
        lowprec.choose_recipes(model, x, bits=4.5)
    assert set(lowprec.choose_recipes(model, x, bits=4.532).values()) == {FP4}


def test_a_layer_gets_only_a_recipe_that_fits_it_and_a_name_matches_only_its_layer():
    model = nn.Sequential(nn.Linear(24, 256), nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)))
    recipes = lowprec.choose_recipes(model, [torch.randn(8, 24)], bits=5, skip=["1.0"])
    lowprec.quantize_model(model, recipes)
    formats = {name: model.get_submodule(name).weight.format for name in quantized_names(model)}
    assert formats == {"0": "fp8_token", "1.1": "nvfp4"}


def test_experts_count_towards_the_budget_and_take_one_recipe():
    model = tiny_mixtral()
    recipes = lowprec.choose_recipes(model, TOKENS, bits=7.5, recipes=(FP4, "fp8_w8a8"))
    lowprec.quantize_model(model, recipes)
    formats = [each.down.weight.format.value for each in model.modules() if isinstance(each, Experts)]
    assert sorted(formats) == ["fp8_token", "nvfp4"] and mean_bits(model) <= 7.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": NAN}, "positive number"),
        ({"bits": "5"}, "positive number"),
        ({"recipes": ()}, "empty"),
        ({"recipes": ("nvfp4",)}, "Unknown recipe"),
        ({"skip": ("*",)}, "no layer"),
        ({"batches": []}, "batches holds no batch"),
        ({"batches": "self"}, "cannot generate"),
        ({"batches": [torch.ones(2, 32), torch.ones(2, 5)]}, "cannot run batch 1"),
        ({"batches": [torch.ones(2, 32), torch.full((2, 32), NAN)]}, "NaN or Inf for batch 1"),
    ],
)
def test_bad_input_is_named_and_leaves_no_trace(options, cause):
    model = stack()
    with pytest.raises(ValueError, match=cause):
        lowprec.choose_recipes(model, **{"batches": [torch.ones(2, 32)]} | options)
    assert all(isinstance(layer, Linear) for layer in lowprec.quantize_model(model, FP8))
