import copy
import pickle

import pytest
import torch

import lowprec
from lowprec.testing import pretend
from tests.helpers.support import assert_rows_close

safetensors = pytest.importorskip("safetensors.torch")
from tests.released.v1 import cases  # noqa: E402

EXPECTED = safetensors.load_file(cases.HERE / "expected.safetensors")
MODELS = cases.models()
STATES = torch.load(cases.HERE / "state_dicts.pt")
# Another CPU may add a GEMM's terms in another order.
SAME = 1e-5


def unpickled(name):
    return pickle.loads((cases.HERE / name).read_bytes())


def assert_same_language_model(model, name):
    assert_rows_close(model(input_ids=cases.IDS).logits, EXPECTED[f"logits {name}"], SAME)
    assert torch.equal(cases.kv_scales(model), EXPECTED[f"kv {name}"])
    assert len(cases.kv_scales(model)) > 0 or not name.endswith("-kv")


def assert_same_network(model, name):
    assert_rows_close(model(EXPECTED["x"]), EXPECTED[f"output {name}"], SAME)
    if name == "tied":
        assert model[0].qweight is model[2].qweight


@pytest.mark.parametrize("name", cases.FOLDERS)
def test_a_saved_folder_loads(name):
    pytest.importorskip("transformers")
    assert_same_language_model(lowprec.load(cases.HERE / "folders" / name), name)


def test_a_language_models_state_dict_loads_with_its_kv_scales():
    pytest.importorskip("transformers")
    model = cases.language_model("llama")
    lowprec.quantize_model(model, "fp8_w8a8_tensor", calibration=[cases.IDS], kv_cache="fp8")
    model.load_state_dict(torch.load(cases.HERE / "llama_state_dict.pt"))
    assert_same_language_model(model, "fp8-static-kv")
    filled = lowprec.load_into(cases.language_model("llama"), cases.HERE / "llama_state_dict.pt")
    assert_same_language_model(filled, "fp8-static-kv")


def test_a_pickled_language_model_loads():
    # transformers does not read its own pickles across versions.
    pytest.importorskip("transformers", minversion="5.27")
    assert_same_language_model(torch.load(cases.HERE / "llama.pt", weights_only=False), "fp8-static-kv")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_loads(name, assign):
    chip, make = MODELS[name]
    with pretend(chip):
        model = make()
        model.load_state_dict(copy.deepcopy(STATES[name]), assign=assign)
        assert_same_network(model, name)


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_fills_a_model_that_has_no_weights(name):
    chip, make = MODELS[name]
    with pretend(chip):
        model = make()
        recipe = name if name in cases.RECIPES else {"fnuz": "fp8_w8a8", "joined": "nvfp4_w4a16"}.get(name)
        if name != "groups":  # whose size the scales do not show
            model = lowprec.dequantize_model(model)
        lowprec.load_into(model.to("meta") if name != "tied" else model, STATES[name], recipe=recipe)
        assert_same_network(model, name)


def test_without_its_recipe_a_state_dict_gives_the_weights_alone_and_a_warning():
    with pytest.warns(lowprec.LowprecWarning, match=r"activations of 2 layers.*recipe"):
        model = lowprec.load_into(cases.network(), STATES["nvfp4_w4a4"])
    assert (model[0].weight.format, model[0].activations) == ("nvfp4", None)
    with pytest.raises(lowprec.LowprecError, match=r"fp8_block weights.*not the recipe given"):
        lowprec.load_into(cases.network(), STATES["fp8_w8a8_block"], recipe="fp8_w8a8")
    with pytest.raises(lowprec.LowprecError, match="no record of its format"):
        lowprec.load_into(torch.nn.Sequential(torch.nn.Linear(cases.WIDTH, 16)), STATES["groups"])


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_loads_and_can_be_copied_and_saved_again(name):
    chip, make = MODELS[name]
    with pretend(chip):
        model = torch.load(cases.HERE / "models.pt", weights_only=False)[name]
        other = make()
        other.load_state_dict(model.state_dict())
        for each in (model, copy.deepcopy(model).to("cpu"), other):
            assert_same_network(each, name)


def test_pickled_layers_load_and_train():
    layers = unpickled("layers.pickle")
    assert {name: type(layer) for name, layer in layers.items()} == {
        "linear": lowprec.nn.Linear,
        "qat": lowprec.nn.QATLinear,
    }
    for name, layer in layers.items():
        out = layer(EXPECTED["x"])
        assert_rows_close(out, EXPECTED[f"layer {name}"], SAME)
        out.sum().backward()
        assert layer.bias.grad.all()


def test_pickled_tensors_load():
    tensors = unpickled("tensors.pickle")
    assert {f"values {name}" for name in tensors} == {name for name in EXPECTED if name.startswith("values")}
    for name, q in tensors.items():
        assert torch.equal(q.dequantize(), EXPECTED[f"values {name}"]), name
        assert q.dtype == torch.bfloat16
