"""What `save` writes, `load` reads back as the same model."""

import pytest
import torch
import transformers

import lowprec
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import (
    TOKENS,
    Q,
    assert_same_model,
    every_sample,
    mixed,
    quantized,
    saved_quantization,
    tied_qwen,
)
from tests.helpers.support import DEVICE, every_recipe
from tests.helpers.tiny_models import tiny_llama


def neox():
    """transformers stores its head under another name."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 256}
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes, num_attention_heads=2)).eval()


def assert_round_trip(model, path):
    lowprec.save(model, path)
    loaded = lowprec.load(path, model.device)
    assert_same_model(loaded, model)
    assert loaded(TOKENS.to(model.device)).logits.equal(model(TOKENS.to(model.device)).logits)


@every_recipe
@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_loading_gives_back_the_same_bytes(tmp_path, recipe, kv_cache):
    calibration = [TOKENS] if kv_cache or recipe == "nvfp4_w4a4" else None
    model = quantized(recipe, lambda: tied_qwen().to(DEVICE), calibration=calibration, kv_cache=kv_cache)
    assert_round_trip(model, tmp_path)


@pytest.mark.parametrize("skip", [(), ("lm_head",)])
def test_a_renamed_head_round_trips(tmp_path, skip):
    assert_round_trip(quantized("fp8_w8a8", neox, skip=skip), tmp_path / "new" / "folder")


@every_sample
def test_every_dialect_converts_without_loss(tmp_path, name):
    assert_round_trip(lowprec.load(SAMPLES / name), tmp_path)


def test_mixed_formats_round_trip_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(lowprec.checkpoints.saving, "_SHARD_SIZE", "100KB")
    assert_round_trip(mixed(), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1


@pytest.mark.amd
def test_a_model_from_mi300_is_saved_in_fn(tmp_path):
    with lowprec.testing.pretend("gfx942"):
        model = quantized("fp8_w8a8_tensor", calibration=[TOKENS])
        lowprec.save(model, tmp_path)
    torch.manual_seed(0)
    assert_same_model(lowprec.load(tmp_path), quantized("fp8_w8a8_tensor", calibration=[TOKENS]))


def test_what_cannot_be_saved_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no quantized layer"):
        lowprec.save(tiny_llama(), tmp_path / "out")
    with pytest.raises(ValueError, match="no quantized layer"):
        lowprec.save(torch.nn.Sequential(), tmp_path / "out")
    model = quantized()
    model.set_submodule(Q, lowprec.nn.Linear(lowprec.concat([model.get_submodule(Q).weight])))
    with pytest.raises(ValueError, match=f"{Q} has a global scale for each row"):
        lowprec.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("value_head", torch.nn.Linear(4, 4), r"value_head.weight: it is \(4, 4\) in the model, and absent"),
        ("lm_head", torch.nn.Linear(64, 9, bias=False), r"\(9, 64\) in the model, and \(256, 64\) by its"),
        ("model.norm", torch.nn.Identity(), "model.norm.weight: it is absent in the model"),
        ("lm_head", torch.nn.Linear(64, 256, bias=False, device="meta"), "meta device"),
    ],
)
def test_a_model_that_could_not_be_read_back_is_refused(tmp_path, name, module, message):
    model = quantized("fp8_w8a16")
    model.set_submodule(name, module)
    with pytest.raises(ValueError, match=message):
        lowprec.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_users_subclass_is_saved_as_the_class_that_it_extends(tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        pass

    assert_round_trip(quantized("fp8_w8a16", lambda: Mine(tiny_llama().config).eval()), tmp_path)


def test_saving_leaves_the_models_config_unquantized(tmp_path):
    model = quantized()
    lowprec.save(model, tmp_path)
    assert saved_quantization(tmp_path)["ignore"] == ["lm_head"]
    assert not hasattr(model.config, "quantization_config")
