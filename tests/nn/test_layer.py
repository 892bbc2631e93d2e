import copy
import io
import pickle

import pytest
import torch

import lowprec
from lowprec.nn import Linear
from lowprec.testing import pretend
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    Sevens,
    assert_rows_close,
    assert_same_bytes,
    every_recipe,
    exact_product,
    gaussian,
    raw,
    uneven,
)


@pytest.fixture(autouse=True)
def _with_prepared_weights():
    with pretend("sm_90"):
        yield


def make(recipe, n=48):
    return Linear.from_linear(torch.nn.Linear(128, n, device=DEVICE, dtype=BF16), recipe)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


@every_recipe
def test_a_layer_is_the_product_of_its_parts(recipe):
    layer, x = make(recipe), uneven(2, 3, 128)
    a = x if layer.activations is None else lowprec.quantize(x, layer.activations)
    assert_rows_close(layer(x), exact_product(a, layer.weight, layer.bias))


@every_recipe
def test_weight_memory_is_the_formats_own_bytes(recipe):
    layer = Linear.from_linear(torch.nn.Linear(576, 192, bias=False, device=DEVICE), recipe)
    held = [value for module in layer.modules() for value in vars(module).values() if torch.is_tensor(value)]
    stored = sum(
        tensor.untyped_storage().nbytes() for tensor in (*layer.parameters(), *layer.buffers(), *held)
    )
    bits = {"nvfp4": 4.5, "mxfp4": 4.25, "mxfp8": 8.25}.get(layer.weight.format, 8)
    assert 8 * stored / (576 * 192) <= bits * 1.02


@pytest.mark.fault(kind="cast-codes")
@every_recipe
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda layer: layer.half(), id="half"),
        pytest.param(lambda layer: layer.float(), id="float"),
        pytest.param(lambda layer: layer.type(FP16), id="type"),
        pytest.param(lambda layer: layer.to("cpu", FP16).to(DEVICE), id="to"),
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(lambda layer: pickle.loads(pickle.dumps(layer)), id="pickle"),
        pytest.param(saved_and_loaded, id="torch.save"),
    ],
)
def test_casts_copies_and_moves_leave_codes_and_scales_alone(recipe, change):
    layer, x = make(recipe), uneven(3, 128, dtype=FP32)
    layer.bias = None
    before, expected = copy.deepcopy(layer.weight), layer(x)
    layer = change(layer)
    assert_same_bytes(layer.weight.with_layout("linear"), before)
    assert torch.equal(layer(x), expected)


def test_a_cast_changes_the_bias_and_the_nominal_dtype_but_not_a_static_scale():
    w, x = lowprec.quantize(gaussian(16, 64), "fp8_tensor"), gaussian(3, 64, dtype=FP16)
    layer = Linear(w, gaussian(16), "fp8_tensor", input_scale=0.0123).half()
    assert (layer.bias.dtype, layer.weight.dtype, layer.input_scale.dtype) == (FP16, FP16, FP32)
    assert torch.equal(
        layer(x), lowprec.scaled_mm(lowprec.quantize(x, "fp8_tensor", scale=0.0123), w, layer.bias)
    )


@pytest.mark.fault(kind="reload-under-graph")
@every_recipe
def test_a_state_dict_loads_in_place(recipe):
    source, target, x = make(recipe), make(recipe), uneven(3, 128)
    addresses = [part.data_ptr() for part in target.parameters()]
    for layer in (source, copy.deepcopy(target)):
        target.load_state_dict(saved_and_loaded(layer.state_dict()))
        assert torch.equal(target(x), layer(x))
        assert addresses == [part.data_ptr() for part in target.parameters()]


def test_a_state_dict_has_these_keys_and_the_linear_layout():
    w = lowprec.quantize(gaussian(16, 64), "nvfp4")
    layer = Linear(w, gaussian(16), "nvfp4", input_global_scale=3.0)
    state = layer.state_dict()
    assert layer.weight.layout != "linear"
    assert set(state) == {
        "bias",
        "input_global_scale",
        "qweight.data",
        "qweight.scale",
        "qweight.global_scale",
        "recipe_record",
    }
    assert torch.equal(state["qweight.data"], w.data)
    assert torch.equal(raw(state["qweight.scale"]), raw(w.scale))


def test_a_state_dict_can_be_assigned_to_a_layer_on_the_meta_device():
    source, x = make("nvfp4_w4a16"), uneven(3, 128)
    target = make("nvfp4_w4a16").to("meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target(x), source(x))


@pytest.mark.amd
@pytest.mark.parametrize(("saved", "held"), [(FN, FNUZ), (FNUZ, FN)])
def test_the_other_fp8_type_is_converted_on_load(saved, held):
    source, target = (
        Linear(lowprec.quantize(gaussian(16, 64), "fp8_token", fp8_dtype=d)) for d in (saved, held)
    )
    target.load_state_dict(source.state_dict())
    assert target.weight.data.dtype == held
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("has fp8_tensor weights", lambda state: make("fp8_w8a8_tensor").state_dict()),
        ("and unquantized activations", lambda state: make("fp8_w8a16").state_dict()),
        ("static fp8_token activations", lambda state: state | {"input_scale": torch.tensor(1.0)}),
        ("two FP8 types", lambda state: state | {"qweight.data": state["qweight.data"].view(torch.int8)}),
        ("do not cast", lambda state: state | {"recipe_record": state["recipe_record"].half()}),
        ("damaged", lambda state: state | {"recipe_record": state["recipe_record"].flip(0)}),
        ("scale has shape", lambda state: state | {"qweight.scale": state["qweight.scale"][0]}),
        ("data has shape", lambda state: make("fp8_w8a8", n=32).state_dict() | {"bias": state["bias"]}),
        ("bfloat16", lambda state: state | {"qweight.data": state["qweight.data"].to(BF16)}),
        ("lacks qweight.scale", lambda state: {"qweight.data": state["qweight.data"]}),
        (
            "positive",
            lambda state: {name: 0 * v.cpu() if "scale" in name else v.cpu() for name, v in state.items()},
        ),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_and_the_weight_kept(cause, damage):
    layer = make("fp8_w8a8")
    before = copy.deepcopy(layer.weight)
    with pytest.raises(lowprec.LowprecError, match=cause):
        layer.load_state_dict(damage(make("fp8_w8a8").state_dict()), strict=False)
    assert_same_bytes(layer.weight, before)


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_a_state_dict_may_stand_in_for_the_buffers(target):
    with pretend(target):
        layer, other, x = make("nvfp4_w4a16"), make("nvfp4_w4a16"), uneven(3, 128)
    assert_rows_close(
        torch.func.functional_call(layer, other.state_dict(), (x,)),
        exact_product(x, other.weight, other.bias),
    )
    with pytest.raises(lowprec.LowprecError, match="replace both"):
        torch.func.functional_call(layer, {"qweight.data": other.state_dict()["qweight.data"]}, (x,))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_token"])
def test_loading_leaves_the_callers_tensor_alone(format):
    w = lowprec.quantize(gaussian(16, 64), format)
    before = copy.deepcopy(w)
    Linear(w).load_state_dict(Linear(lowprec.quantize(gaussian(16, 64), format)).state_dict())
    assert_same_bytes(w, before)


def test_a_layer_made_in_inference_mode_works_outside_it():
    source, x = torch.nn.Linear(128, 48, device=DEVICE), gaussian(3, 128).requires_grad_()
    with torch.inference_mode():
        layer = Linear.from_linear(source, "nvfp4_w4a16").to(DEVICE)
    layer.load_state_dict(make("nvfp4_w4a16").state_dict())
    layer(x).sum().backward()
    assert x.grad.count_nonzero() > 0


def test_autocast_sets_the_type_of_the_input():
    layer, x = make("nvfp4_w4a16"), gaussian(3, 128, dtype=FP32)
    with torch.autocast(DEVICE, BF16):
        out = layer(x)
    assert out.dtype == BF16
    assert torch.equal(out, layer(x.to(BF16)))


def test_warmup_runs_each_kind_of_layer_once_for_each_bucket(register):
    sevens = Sevens()
    register("sevens", sevens)
    sizes = [(32, 16), (32, 16), (16, 48)]
    model = torch.nn.ModuleList(
        lowprec.nn.Linear.from_linear(torch.nn.Linear(*size, device=DEVICE), "nvfp4_w4a16") for size in sizes
    )
    lowprec.warmup(model, max_rows=100)
    assert sevens.plans == 2 * 8
    for rows in (1, 3, 100):
        model[1](torch.ones(rows, 32, device=DEVICE))
    assert sevens.plans == 2 * 8
    with pytest.raises(ValueError, match="max_rows"):
        lowprec.warmup(model, 0)


@every_recipe
def test_its_parts_are_frozen_integer_parameters_and_its_state_dict_has_their_types(recipe):
    layer = make(recipe)
    parts, state = dict(layer.qweight.named_parameters()), layer.qweight.state_dict()
    assert isinstance(layer, torch.nn.Linear) and not list(layer.qweight.buffers())
    assert {name: part.dtype for name, part in parts.items()} == {n: p.dtype for n, p in state.items()}
    assert not any(p.requires_grad or p.is_floating_point() or p.ndim == 0 for p in parts.values())


def test_a_hook_on_the_weight_fires_and_may_bring_its_parts():
    layer, x = make("nvfp4_w4a16"), uneven(3, 128)
    expected, state = exact_product(x, layer.weight, layer.bias), layer.qweight.state_dict()
    layer.qweight.to("meta")

    def bring(module, arguments):
        for name, part in state.items():
            setattr(module, name, torch.nn.Parameter(part, requires_grad=False))

    layer.qweight.register_forward_pre_hook(bring)
    assert_rows_close(layer(x), expected)


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_hook_sees_the_weight_of_a_warm_layer(kind, is_global):
    layer, x, seen = make("nvfp4_w4a16"), uneven(3, 128).requires_grad_(), []
    layer(x)
    owner, prefix = (torch.nn.modules.module, "module_") if is_global else (layer.qweight, "")
    with getattr(owner, f"register_{prefix}{kind}_hook")(lambda module, *_: seen.append(module)):
        layer(x).sum().backward()
    assert layer.qweight in seen


def test_a_weight_that_is_compiled_alone_runs_compiled():
    layer, x, graphs = make("nvfp4_w4a16"), uneven(3, 128), []
    expected = layer(x)
    layer.qweight.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert layer(x).equal(expected) and graphs


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16"])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer, values: setattr(layer, "weight", torch.nn.Parameter(values)),
        lambda layer, values: setattr(layer.weight, "data", values),
        lambda layer, values: setattr(layer.weight.data, "data", values),
        lambda layer, values: layer.weight.data.copy_(values[:, :1]),
        lambda layer, values: layer.weight.data.mul_(2),
        lambda layer, values: layer.weight.data.__iadd__(1),
        lambda layer, values: layer.weight.data.__setitem__(0, 0),
        lambda layer, values: layer.weight.data.t()[:4].zero_(),
        lambda layer, values: layer.weight.data.chunk(2)[1].detach().zero_(),
        lambda layer, values: torch.neg(values, out=layer.weight.data),
        lambda layer, values: torch.nn.init.constant_(layer.weight.data, 0),
        lambda layer, values: torch.nn.init.constant_(layer.weight, 0),
        lambda layer, values: layer.reset_parameters(),
    ],
)
def test_a_write_of_values_to_the_weight_raises_and_changes_nothing(recipe, write):
    layer, x = make(recipe), uneven(3, 128)
    expected = layer(x)
    with pytest.raises(lowprec.LowprecError, match="uantiz"):
        write(layer, gaussian(48, 128))
    assert torch.equal(layer(x), expected)


def test_a_weights_codes_can_be_read_and_a_quantized_weight_can_be_assigned():
    layer, x = make("fp8_w8a8"), uneven(3, 128)
    new = lowprec.quantize(uneven(48, 128), "fp8_token")
    layer.weight = new
    copied = torch.empty_like(new.data).copy_(layer.weight.data)
    assert torch.equal(raw(copied), raw(new.data)) and type(layer.weight.data.clone()) is torch.Tensor
    assert torch.equal(layer(x), lowprec.linear(x, new, layer.bias, "fp8_token"))


@pytest.mark.parametrize("recipe", ["fp8_w8a8", "fp8_w8a8_block", "nvfp4_w4a4"])
def test_it_takes_an_input_that_is_quantized_already(recipe):
    layer = make(recipe)
    a = lowprec.silu_mul_quantize(uneven(2, 3, 256), layer.activations)
    assert_rows_close(layer(a), exact_product(a, layer.weight, layer.bias))
    assert lowprec.explain(layer, a) == lowprec.explain(lowprec.scaled_mm, a, layer.weight, layer.bias)
    with torch.autocast(DEVICE, FP16):
        assert layer(a).dtype == FP16


@pytest.mark.parametrize(("format", "activations"), [("fp8_tensor", "fp8_group"), ("nvfp4", None)])
def test_it_holds_a_batched_weight(format, activations):
    w, bias, x = lowprec.quantize(uneven(4, 32, 128), format), gaussian(4, 1, 32), uneven(4, 5, 128)
    layer, other = (
        Linear(each, bias, activations) for each in (w, lowprec.quantize(gaussian(4, 32, 128), format))
    )
    other.load_state_dict(saved_and_loaded(layer.to("cpu").state_dict()))
    lowprec.warmup(other, max_rows=2)
    assert torch.equal(other(x), lowprec.linear(x, w, bias, activations))


def test_explain_takes_a_layer_and_follows_autocast():
    layer, x = make("nvfp4_w4a16"), uneven(64, 128, dtype=FP32)
    assert lowprec.explain(layer, x) == lowprec.explain(lowprec.linear, x, layer.weight, layer.bias)
    assert "a is float32" in lowprec.explain(layer, x).rejected["hopper"]
    with torch.autocast(DEVICE, BF16):
        assert "a is float32" not in lowprec.explain(layer, x).rejected.get("hopper", ())
