"""`Experts` as a layer."""

import copy
import pickle

import pytest
import torch

import lowprec
from lowprec.formats.recipes import RECIPES
from lowprec.nn import Experts
from lowprec.testing import pretend
from tests.helpers.support import BF16, DEVICE, FP32, assert_rows_close, every_recipe, gaussian

COUNT, HIDDEN, WIDTH = 4, 128, 64


def stacked(format, n, k):
    return lowprec.stack([lowprec.quantize(gaussian(n, k) * (1 + at) / 16, format) for at in range(COUNT)])


def operands(recipe):
    weights, activations = RECIPES[recipe]
    options = {"activations": activations, "act_fn": lowprec.SwiGLU(1.702, 7.0, 1.0)}
    options |= {"gate_up_bias": gaussian(COUNT, 2 * WIDTH), "down_bias": gaussian(COUNT, HIDDEN)}
    if activations and activations.spec.has_tensor_scale:
        scales = torch.linspace(1, 2, COUNT, device=DEVICE)
        options |= {"gate_up_input_scale": 0.5, "down_input_scale": scales}
    return (stacked(weights, 2 * WIDTH, HIDDEN), stacked(weights, HIDDEN, WIDTH)), options


def experts(recipe="nvfp4_w4a16"):
    weights, options = operands(recipe)
    return Experts(*weights, **options)


def tokens(count=5):
    return gaussian(count, HIDDEN), torch.randint(COUNT, (count, 2), device=DEVICE), gaussian(count, 2).abs()


@every_recipe
def test_the_layer_is_moe_and_survives_every_kind_of_copy(recipe):
    weights, options = operands(recipe)
    layer, other = Experts(*weights, **options), experts(recipe)
    other.load_state_dict(layer.state_dict())
    x, ids, routing = tokens()
    expected = lowprec.moe(x, *map(lowprec.prepare, weights), ids, routing, **options)
    for each in (layer, other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert each(x, ids, routing).equal(expected)
    function, *arguments = layer.as_function_call(x, ids, routing)
    assert function(*arguments).equal(expected)


def test_a_cast_changes_no_code_and_no_scale():
    layer = experts("nvfp4_w4a4")
    before = {
        name: each.clone() for name, each in layer.state_dict().items() if "scale" in name or "data" in name
    }
    after = layer.half().state_dict()
    assert all(after[name].equal(each) for name, each in before.items())
    assert layer.down.bias.dtype == layer.down.weight.dtype == torch.float16


def test_a_state_dict_from_an_fnuz_chip_keeps_its_static_scales():
    call = tokens()
    with pretend("gfx942"):
        layer = experts("fp8_w8a8_tensor")
        expected = layer(*call)
    with pretend("sm_90"):
        other = experts("fp8_w8a8_tensor")
        other.load_state_dict(layer.state_dict())
        assert other.down.static_scale.equal(layer.down.static_scale / 2)
        assert_rows_close(other(*call), expected, 1e-2)


def test_a_state_dict_of_another_recipe_is_refused():
    with pytest.raises(ValueError, match=r"static nvfp4 activations.*load_into"):
        experts("nvfp4_w4a16").load_state_dict(experts("nvfp4_w4a4").state_dict())


def test_the_layer_compiles_to_one_graph():
    layer = experts("nvfp4_w4a4")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for call in (tokens(3), tokens(7)):
        assert compiled(*call).equal(layer(*call))


def test_autocast_gives_the_layer_its_type():
    layer = experts()
    x, *routing = tokens()
    with torch.autocast(DEVICE, BF16):
        assert layer(x.to(FP32), *routing).equal(layer(x, *routing))


def test_accelerate_offloads_the_layer():
    accelerate = pytest.importorskip("accelerate")
    layer, call = experts("nvfp4_w4a4"), tokens()
    expected = layer(*call)
    accelerate.cpu_offload(layer, torch.device(DEVICE), offload_buffers=True)
    assert layer(*call).equal(expected) and layer(*call).equal(expected)
    assert all(parameter.is_meta for parameter in layer.parameters())


def test_warmup_runs_each_kind_of_experts_once_for_each_row_count():
    model = torch.nn.ModuleList([experts(), experts(), experts("fp8_w8a8")])
    calls = []
    for layer in model:
        layer.register_forward_pre_hook(
            lambda own, args: calls.append((own.down.weight.format, len(args[0])))
        )
    lowprec.warmup(model, max_rows=4, top_k=2)
    assert set(calls) == {(format, rows) for format in ("nvfp4", "fp8_token") for rows in (1, 2, 4)}
    assert len(calls) == 12  # with routing weights in bfloat16, and in float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"act_fn": "swish"}, "swish"),
        ({"act_fn": "relu2"}, r"\(4, 128, 128\)"),
        ({"down_bias": torch.zeros(3, HIDDEN)}, "down_bias"),
        ({"down_input_scale": torch.ones(3)}, "down_input_scale"),
        ({"gate_up_input_scale": 0.0}, "gate_up_input_scale"),
    ],
)
def test_arguments_that_do_not_fit_are_named_when_the_layer_is_built(change, message):
    weights, options = operands("nvfp4_w4a4")
    with pytest.raises(ValueError, match=message):
        Experts(*weights, **options | change)
