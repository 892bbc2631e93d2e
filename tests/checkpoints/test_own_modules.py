"""`save` and `load_into` for modules that are not from transformers."""

import copy
import json

import pytest
import torch

import lowprec
from lowprec.nn import Linear
from lowprec.testing import pretend
from tests.helpers.support import BF16, DEVICE, FN, FNUZ, every_recipe, gaussian
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama

safetensors = pytest.importorskip("safetensors.torch")
IDS = torch.arange(12).view(2, 6)


class Net(torch.nn.Module):
    """A head tied to the embedding, two tied layers, a layer with two names, and both kinds of buffer."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding = torch.nn.Embedding(16, width)
        self.first = torch.nn.Linear(width, width)
        self.twin = torch.nn.Linear(width, width, bias=False)
        self.twin.weight = self.first.weight
        self.alias = self.first
        self.norm = torch.nn.BatchNorm1d(6)
        self.last = torch.nn.Linear(width, width)
        self.lm_head = torch.nn.Linear(width, 16, bias=False)
        self.lm_head.weight = self.embedding.weight
        self.register_buffer("positions", torch.arange(width) / width, persistent=False)

    def forward(self, ids):
        x = self.embedding(ids.to(self.positions.device)) + self.positions
        return self.lm_head(self.last(self.norm(self.alias(self.twin(self.first(x))))))


def quantized(recipe="nvfp4_w4a4", dtype=BF16, **options):
    model = Net().to(DEVICE, dtype)
    model(IDS)  # for the norm's statistics
    return lowprec.quantize_model(model.eval(), recipe, **options)


def on_meta():
    with torch.device("meta"):
        return Net().eval()


@every_recipe
@pytest.mark.parametrize("calibration", [None, [IDS]])
def test_a_saved_module_fills_one_on_meta_with_no_recipe_or_calibration(recipe, calibration, tmp_path):
    with pretend("sm_90"):
        model = quantized(recipe, calibration=calibration)
        lowprec.save(model, tmp_path / "net")
        loaded = lowprec.load_into(on_meta(), tmp_path / "net", DEVICE)
        assert torch.equal(loaded(IDS), model(IDS))
    assert repr(loaded) == repr(model)
    assert (loaded.last.weight.dtype, loaded.last.weight.layout) == (BF16, model.last.weight.layout)
    assert loaded.twin.qweight is loaded.first.qweight and loaded.alias is loaded.first
    assert loaded.lm_head.weight is loaded.embedding.weight and loaded.last.bias.requires_grad
    assert "lm_head.weight" not in safetensors.load_file(tmp_path / "net/model.safetensors")


@pytest.mark.parametrize("form", ["dict", "torch", "safetensors"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_state_dict_or_its_file_decides_each_layers_recipe(form, is_quantized, tmp_path):
    model = quantized({"last": "fp8_w8a8_tensor", "*": "nvfp4_w4a16"}, calibration=[IDS])
    state = source = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if form != "dict":
        source = tmp_path / f"net.{form}"
        (torch.save if form == "torch" else safetensors.save_file)(state, source)
    target = quantized("fp8_w8a8") if is_quantized else Net().to(DEVICE, BF16).eval()
    embedding = target.embedding.weight
    assert lowprec.load_into(target, source) is target and target.embedding.weight is embedding
    for tensor in state.values():
        tensor.zero_()
    assert torch.equal(target(IDS), model(IDS))


@pytest.mark.amd
@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
@pytest.mark.parametrize(("saved_on", "loaded_on"), [("gfx942", "gfx950"), ("gfx950", "gfx942")])
def test_a_static_scale_follows_the_fp8_type_of_the_chip(format, saved_on, loaded_on):
    def build():
        weight = lowprec.quantize(gaussian(16, 64), format)
        return torch.nn.Sequential(Linear(weight, None, "fp8_tensor", 0.25))

    with pretend(saved_on):
        state = build().state_dict()
    with pretend(loaded_on):
        filled = lowprec.load_into(torch.nn.Sequential(torch.nn.Linear(64, 16, False, DEVICE)), state)
        assert filled[0].input_fp8_dtype() == (FNUZ if loaded_on == "gfx942" else FN)
        assert filled[0].input_scale == (0.5 if loaded_on == "gfx942" else 0.125)


def test_a_batched_weight_and_a_group_size_are_kept(tmp_path):
    def build(group_size):
        weight = lowprec.quantize(gaussian(2, 16, 192), "fp8_group", group_size=group_size)
        return torch.nn.Sequential(Linear(weight, None, "fp8_group"))

    model = build(96)
    x = gaussian(2, 3, 192)
    lowprec.save(model, tmp_path / "net")
    assert torch.equal(lowprec.load_into(build(128), tmp_path / "net")(x), model(x))
    with pytest.raises(lowprec.LowprecError, match=r"groups of 96.*groups of 128.*load_into"):
        build(128).load_state_dict(model.state_dict())


def test_a_transformers_model_that_save_refuses_reloads_from_its_state_dict():
    model = lowprec.quantize_model(tiny_gpt2(), "nvfp4_w4a4", calibration=[IDS], kv_cache="fp8")
    loaded = lowprec.load_into(tiny_gpt2(), model.state_dict())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    ours, theirs = (each.transformer.h[0].attn.kv_scales for each in (loaded, model))
    assert ours.k_scale.equal(theirs.k_scale) and ours.v_scale.equal(theirs.v_scale)


def test_a_transformers_folder_fills_a_model_on_meta_also_from_a_compiled_one(tmp_path):
    model = lowprec.quantize_model(tiny_llama(), "fp8_w8a8")
    lowprec.save(torch.compile(model), tmp_path / "llama")
    assert json.loads((tmp_path / "llama/config.json").read_text())["model_type"] == "llama"
    with torch.device("meta"):
        empty = tiny_llama()
    assert torch.equal(lowprec.load_into(empty, tmp_path / "llama")(IDS).logits, model(IDS).logits)


def without(name):
    return lambda state: {key: value for key, value in state.items() if key != name}


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("last.bias is in the model, but is not stored", without("last.bias")),
        ("last: it lacks qweight.scale", without("last.qweight.scale")),
        ("last: nvfp4 needs a global_scale", without("last.qweight.global_scale")),
        ("extra is stored, but is not in the model", lambda state: state | {"extra": torch.ones(1)}),
        ("norm.weight is .6,. in the model", lambda state: state | {"norm.weight": torch.ones(7)}),
        ("stored as torch.int64", lambda state: state | {"norm.weight": torch.arange(6)}),
        ("last: data has shape", lambda state: state | {"last.qweight.data": state["last.qweight.data"][:8]}),
        ("norm is stored as a quantized layer", lambda state: state | {"norm.qweight.data": torch.ones(1)}),
        ("ties lm_head.weight", lambda state: state | {"lm_head.weight": 2 * state["lm_head.weight"]}),
        ("has no values", lambda state: state | {"last.bias": state["last.bias"].to("meta")}),
        ("must be a path or a state dict", lambda state: list(state)),
        ("neither a folder nor a file", lambda state: "no/such/net"),
        ("as a state dict", lambda state: __file__),
    ],
)
def test_what_does_not_fit_is_refused_and_the_module_left_as_it_was(cause, damage):
    target = Net().to(DEVICE, BF16)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(lowprec.LowprecError, match=cause):
        lowprec.load_into(target, damage(quantized().state_dict()))
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)


def test_no_tensor_is_left_on_meta_and_no_recipe_is_overruled():
    state = quantized().state_dict()
    with pytest.raises(lowprec.LowprecError, match=r"positions is on the meta device.*lowprec.save"):
        lowprec.load_into(on_meta(), state)
    with pytest.raises(lowprec.LowprecError, match="nvfp4 activations, which is not the recipe given"):
        lowprec.load_into(Net(), state, recipe={"last": "nvfp4_w4a16"})
    with pytest.raises(lowprec.LowprecError, match="first is quantized, but is not stored so"):
        lowprec.load_into(quantized(), Net().state_dict())


def test_a_saved_module_is_replaced_only_on_request_and_is_not_for_load(tmp_path):
    lowprec.save(quantized(), tmp_path / "net")
    (tmp_path / "net/notes.txt").write_text("mine")
    model = quantized("fp8_w8a16")
    with pytest.raises(lowprec.LowprecError, match="overwrite"):
        lowprec.save(model, tmp_path / "net")
    lowprec.save(model, tmp_path / "net", overwrite=True)
    assert torch.equal(lowprec.load_into(on_meta(), tmp_path / "net", DEVICE)(IDS), model(IDS))
    assert (tmp_path / "net/notes.txt").read_text() == "mine"
    with pytest.raises(lowprec.LowprecError, match="load_into"):
        lowprec.load(tmp_path / "net")


def test_state_that_is_no_tensor_is_refused_by_save_and_loaded_from_a_state_dict(tmp_path):
    class Counting(torch.nn.Sequential):
        steps = 0

        def get_extra_state(self):
            return self.steps

        def set_extra_state(self, steps):
            self.steps = steps

    model = lowprec.quantize_model(Counting(torch.nn.Linear(16, 16)), "fp8_w8a16")
    model.steps = 7
    with pytest.raises(lowprec.LowprecError, match=r"_extra_state.*torch.save"):
        lowprec.save(model, tmp_path / "net")
    assert not (tmp_path / "net").exists()
    assert lowprec.load_into(Counting(torch.nn.Linear(16, 16)), model.state_dict()).steps == 7
