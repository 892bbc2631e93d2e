"""A quantized checkpoint holds all that its source held."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import lowprec
from tests.checkpoints.conftest import edited_tensors, safetensors
from tests.checkpoints.support import contents, layers, saved_quantization, write_files
from tests.checkpoints.tiny import tiny
from tests.helpers.tiny_models import save_with_tokenizer, tiny_llama

CARRIED = ("LICENSE", "preprocessor_config.json", "chat_template.jinja", "1_Pooling/notes", ".gitattributes")
LEFT = (".env", ".git/HEAD", "pytorch_model.bin", "onnx/model.onnx", "original/params.json", "model.gguf")
MTP = {"mtp.fc.weight": torch.rand(4, 4), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.rand(4, 4)}


def stored(folder):
    return safetensors.load((folder / "model.safetensors").read_bytes())


def add_tensors(folder, tensors):
    with edited_tensors(folder) as content:
        content |= tensors


def from_folder(folder):
    return lowprec.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(folder), "fp8_w8a8")


@pytest.fixture
def source(tmp_path):
    return Path(save_with_tokenizer(tiny_llama(), tmp_path / "source"))


@pytest.fixture
def cached(source, tmp_path, monkeypatch):
    """`source` as the hub's cache holds someone/model."""
    repository = tmp_path / "cache" / "models--someone--model"
    snapshot = repository / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    write_files(repository, ["refs/main"], text=snapshot.name)
    for blob in shutil.copytree(source, repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(blob)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    return snapshot


def test_quantize_keeps_the_vision_tower_the_mtp_head_and_the_other_files(run, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny("Qwen3_5ForConditionalGeneration").save_pretrained(source)
    add_tensors(source, MTP)
    write_files(source, CARRIED + LEFT)
    run("quantize", str(source), str(out), "--recipe", "nvfp4_w4a16")

    assert contents(out).keys() == contents(source).keys() - set(LEFT)
    whole = {name: tensor for name, tensor in stored(source).items() if "visual" in name or name in MTP}
    assert len(whole) > len(MTP) and all(stored(out)[name].equal(tensor) for name, tensor in whole.items())
    assert {"mtp.fc", r"re:.*experts\.\d+\."} < set(saved_quantization(out)["ignore"])
    loaded = lowprec.load(out)
    assert type(loaded).__name__ == "Qwen3_5ForConditionalGeneration" and layers(loaded)

    lowprec.save(loaded, tmp_path / "again")
    assert stored(tmp_path / "again").keys() == stored(out).keys()


@pytest.mark.parametrize("name", ["WhisperForConditionalGeneration", "BertForMaskedLM"])
def test_quantize_keeps_the_models_own_architecture(run, fail, tmp_path, name):
    source, out = str(tmp_path / "source"), str(tmp_path / "out")
    tiny(name).save_pretrained(source)
    assert "cannot generate" in fail("quantize", source, out, "--recipe", "fp8_w8a8", "--calibration", "self")
    run("quantize", source, out, "--recipe", "fp8_w8a8")
    loaded = lowprec.load(out)
    assert type(loaded).__name__ == name and any("encoder" in layer for layer in layers(loaded))


def test_a_head_that_transformers_has_never_heard_of_is_carried_too(source, tmp_path):
    add_tensors(source, head := {"draft_head.weight": torch.rand(4, 4)})
    lowprec.save(from_folder(source), tmp_path / "out")
    assert stored(tmp_path / "out")["draft_head.weight"].equal(head["draft_head.weight"])
    assert layers(lowprec.load(tmp_path / "out"))


def test_layers_that_the_user_removed_do_not_come_back(tmp_path):
    tiny("LlamaForCausalLM").save_pretrained(tmp_path / "source")
    model = from_folder(tmp_path / "source")
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    lowprec.save(model, tmp_path / "out")
    assert not [name for name in stored(tmp_path / "out") if ".layers.1." in name]


def test_unused_tensors_in_a_pickle_are_a_refusal(fail, source, tmp_path):
    torch.save(stored(source) | MTP, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert "mtp.fc.weight" in fail("quantize", str(source), str(tmp_path / "out"), "--recipe", "fp8_w8a8")


def test_unused_tensors_in_another_tools_format_are_a_refusal(sample, tmp_path):
    checkpoint = sample("hf-fp8-block")
    model = lowprec.load(checkpoint.path)
    add_tensors(checkpoint.path, {"mtp.fc.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)})
    with pytest.raises(ValueError, match=r"mtp\.fc\.weight .* quantized.*name_or_path"):
        lowprec.save(model, tmp_path / "out")
    model.config.name_or_path = ""
    lowprec.save(model, tmp_path / "out")


def test_copies_inside_the_source_are_not_nested(source):
    for name in ("first", "second"):
        lowprec.save(from_folder(source), source / name)
    assert contents(source / "second").keys() == contents(source / "first").keys()


def test_a_link_out_of_the_source_is_not_turned_into_a_copy(source, tmp_path):
    write_files(tmp_path, ["private"])
    (source / "NOTICE").symlink_to(tmp_path / "private")
    lowprec.save(from_folder(source), tmp_path / "out")
    assert (tmp_path / "out" / "NOTICE").readlink() == tmp_path / "private"


def test_a_private_file_stays_private(source, tmp_path):
    write_files(source, ["notes"])
    (source / "notes").chmod(0o600)
    lowprec.save(from_folder(source), tmp_path / "out")
    assert (tmp_path / "out" / "notes").stat().st_mode & 0o777 == 0o600


def test_a_given_tokenizer_replaces_the_sources(source, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    write_files(source, ["special_tokens_map.json"], text='{"pad_token": "a"}')
    lowprec.save(from_folder(source), tmp_path / "out", tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").pad_token == "<new>"


def test_a_hub_model_keeps_its_name_and_gets_the_files_that_loading_did_not_fetch(
    cached, tmp_path, monkeypatch
):
    def download(name, revision=None, **patterns):
        if revision == cached.name:
            write_files(cached, ["LICENSE"])
        return cached

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    model = lowprec.quantize_model(lowprec.load("someone/model"), "fp8_w8a8")
    assert model.name_or_path == model.config.name_or_path == "someone/model"
    lowprec.save(model, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == contents(cached).keys() >= {"LICENSE", "tokenizer.json"}
    assert not any(file.is_symlink() for file in (tmp_path / "out").iterdir())


def test_files_that_the_hub_does_not_give_are_a_refusal_unless_offline(cached, tmp_path, monkeypatch):
    def download(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    model = from_folder(cached)
    model.config.name_or_path = "someone/model"
    with pytest.raises(ValueError, match=r"no route.*HF_HUB_OFFLINE"):
        lowprec.save(model, tmp_path / "out")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    lowprec.save(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").is_file()


def test_the_files_come_from_the_revision_and_subfolder_that_were_loaded(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--someone--model/snapshots/c0ffee"
    tiny_llama().save_pretrained(snapshot / "small")

    def download(name, revision, **patterns):
        if "ignore_patterns" in patterns:
            write_files(snapshot, ["small/LICENSE"], f"{revision} {patterns['allow_patterns']}")
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    model = lowprec.load("someone/model", recipe="fp8_w8a16", revision="v2", subfolder="small")
    lowprec.save(model, tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "c0ffee small/*"
