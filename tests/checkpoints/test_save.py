import json
from pathlib import Path

import pytest
import torch
import transformers

import lowprec
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import Q, assert_same_model, every_sample, layers, quantized, tied_qwen
from tests.helpers.support import BF16, DEVICE, FP32, assert_rows_close, every_recipe
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama

TOKENS = torch.arange(40)[None]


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
@pytest.mark.parametrize("calibration", [None, [TOKENS]], ids=["dynamic", "calibrated"])
def test_loading_gives_back_the_same_bytes(tmp_path, recipe, calibration):
    assert_round_trip(quantized(recipe, lambda: tied_qwen().to(DEVICE), calibration=calibration), tmp_path)


@pytest.mark.parametrize(("build", "skip"), [(tiny_gpt2, ()), (neox, ()), (neox, "re:embed_out|lm_head")])
def test_other_architectures_round_trip(tmp_path, build, skip):
    assert_round_trip(quantized("fp8_w8a8", build, skip=skip), tmp_path / "new" / "folder")


@every_sample
def test_every_dialect_converts_without_loss(tmp_path, name):
    assert_round_trip(lowprec.load(SAMPLES / name), tmp_path)


def mixed():
    model = quantized("fp8_w8a8", tied_qwen, skip=("mlp", "o_proj"))
    return lowprec.quantize_model(model, "nvfp4_w4a16", skip="o_proj")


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


@pytest.mark.parametrize("recipe", [*lowprec.formats.recipes.RECIPES, "mixed"])
def test_the_real_compressed_tensors_reads_what_we_write(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    model = mixed() if recipe == "mixed" else quantized(recipe, tied_qwen, calibration=[TOKENS])
    # It decodes NVFP4 to bfloat16, whatever the model's type.
    dtype, tolerance = (FP32, 1e-6) if recipe.startswith("fp8") else (BF16, 2**-7)
    lowprec.save(model.to(dtype), tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert_rows_close(theirs(TOKENS).logits, model(TOKENS).logits, 0.2 if recipe == "nvfp4_w4a4" else 0.05)
    for name, layer in layers(model).items():
        torch.testing.assert_close(
            theirs.get_submodule(name).weight.to(FP32), layer.weight.dequantize(), rtol=tolerance, atol=0
        )


def test_what_vllm_would_misread_is_said(tmp_path, caplog):
    lowprec.save(quantized("nvfp4_w4a4", calibration=[TOKENS]), tmp_path / "fit")
    assert "vLLM" not in caplog.text and "static input" not in caplog.text
    lowprec.save(quantized("nvfp4_w4a4", method="nearest"), tmp_path / "unfit")
    assert "static input scales" in caplog.text


def test_whoever_may_read_the_config_may_read_the_weights(tmp_path):
    lowprec.save(lowprec.quantize_model(tiny_llama(), "fp8_w8a16"), tmp_path / "out")
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


def test_a_folder_is_replaced_only_on_request(tmp_path):
    first, second, path = quantized(), quantized("fp8_w8a8"), tmp_path / "out"
    lowprec.save(first, path)
    with pytest.raises(ValueError, match="overwrite=True"):
        lowprec.save(second, path)
    assert_same_model(lowprec.load(path), first)
    lowprec.save(second, path, overwrite=True)
    assert_same_model(lowprec.load(path), second)
    with pytest.raises(ValueError, match="no checkpoint"):
        lowprec.save(second, tmp_path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", ["write", "rename"])
def test_an_interrupted_save_destroys_nothing(tmp_path, monkeypatch, step):
    first, path, rename = quantized(), tmp_path / "out", Path.rename
    lowprec.save(first, path)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        if step == "write":
            patch.setattr(Path, "write_text", interrupt)
        else:
            patch.setattr(
                Path, "rename", lambda old, new: (interrupt if "partial" in old.name else rename)(old, new)
            )
        with pytest.raises(KeyboardInterrupt):
            lowprec.save(quantized("fp8_w8a8"), path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_model(lowprec.load(path), first)


def test_what_cannot_be_saved_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no quantized layer"):
        lowprec.save(tiny_llama(), tmp_path / "out")
    with pytest.raises(ValueError, match="transformers model"):
        lowprec.save(torch.nn.Sequential(), tmp_path / "out")
    model = quantized()
    model.set_submodule(Q, lowprec.nn.Linear(lowprec.concat([model.get_submodule(Q).weight])))
    with pytest.raises(ValueError, match=f"{Q} has a global scale for each row"):
        lowprec.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_saving_leaves_the_models_config_unquantized(tmp_path):
    model = quantized()
    lowprec.save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"] == ["lm_head"]
    assert not hasattr(model.config, "quantization_config")
