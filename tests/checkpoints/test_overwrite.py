"""Saving replaces a quantized checkpoint whole, and nothing else."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import lowprec
from lowprec.checkpoints import files, saving, staging
from tests.checkpoints.conftest import safetensors
from tests.checkpoints.support import assert_same_model, contents, quantized, write_files
from tests.helpers.tiny_models import save_with_tokenizer, tiny_llama

USERS_FILES = ("LICENSE", "chat_template.jinja", "preprocessor_config.json", ".git/HEAD", "lora/config.json")


@pytest.fixture(scope="module")
def old():
    return quantized("fp8_w8a16")


@pytest.fixture(scope="module")
def new():
    return quantized("fp8_w8a16")


@pytest.fixture
def out(tmp_path, old):
    lowprec.save(old, tmp_path / "out")
    write_files(tmp_path / "out", USERS_FILES)
    return tmp_path / "out"


def mode(path):
    return path.stat().st_mode & 0o7777


def assert_holds(out, model):
    assert_same_model(lowprec.load(out), model)
    assert all((out / name).read_text() == name for name in USERS_FILES)
    assert list(out.parent.iterdir()) == [out]


def test_a_checkpoint_is_replaced_only_on_request_and_other_files_stay(out, old, new):
    with pytest.raises(ValueError, match="overwrite=True"):
        lowprec.save(new, out)
    assert_holds(out, old)
    lowprec.save(new, out, overwrite=True)
    assert_holds(out, new)


def test_a_model_may_be_saved_where_it_was_loaded_from(out, old):
    (out / "notes").symlink_to("LICENSE")
    before = contents(out)
    lowprec.save(lowprec.load(out), out, overwrite=True)
    assert contents(out).keys() == before.keys() and (out / "notes").is_symlink()
    assert_holds(out, old)


def test_other_files_stay_where_there_are_no_hard_links(out, new, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    lowprec.save(new, out, overwrite=True)
    assert_holds(out, new)


def test_a_folder_with_a_mount_inside_is_refused(out, old, new, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(ValueError, match="another mount"):
        lowprec.save(new, out, overwrite=True)
    assert_holds(out, old)


def test_no_shard_or_config_of_the_old_checkpoint_stays(sample, new):
    checkpoint = sample("modelopt-nvfp4")
    checkpoint.split()
    lowprec.save(new, checkpoint.path, overwrite=True)
    assert sorted(contents(checkpoint.path)) == [
        "config.json",
        "expected.safetensors",
        "generation_config.json",
        "model.safetensors",
    ]


def test_a_new_source_brings_its_tokenizer_and_leaves_the_targets_readme(out, tmp_path):
    source = Path(save_with_tokenizer(tiny_llama(), tmp_path / "source"))
    (source / "README.md").write_text("the source's")
    write_files(out, ["README.md", "tokenizer.json", "added_tokens.json"])
    model = lowprec.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source), "fp8_w8a16")
    lowprec.save(model, out, overwrite=True)
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (out / "README.md").read_text() == "README.md" and not (out / "added_tokens.json").exists()


@pytest.mark.parametrize("names", [["thesis.tex"], ["src/app.py", "config.json"]])
def test_a_folder_that_is_no_checkpoint_is_refused(tmp_path, new, names):
    write_files(tmp_path, names, text='{"port": 80}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="no checkpoint"):
        lowprec.save(new, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("spelling", ["base", "~/base", "link", "link/../base/"])
def test_the_unquantized_original_is_refused_however_it_is_spelled(
    fail, tmp_path, monkeypatch, new, spelling
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    tiny_llama().save_pretrained("base")
    Path("link").symlink_to("base")
    before = contents(tmp_path / "base")
    with pytest.raises(ValueError, match="destroy the original"):
        lowprec.save(new, spelling, overwrite=True)
    assert "destroy the original" in fail(
        "quantize", "~/base", spelling, "--recipe", "fp8_w8a8", "--overwrite"
    )
    assert contents(tmp_path / "base") == before


def test_whoever_may_read_a_new_folder_may_read_its_weights(tmp_path, new):
    lowprec.save(new, tmp_path / "out")
    (tmp_path / "plain").mkdir()
    assert mode(tmp_path / "out") == mode(tmp_path / "plain")
    assert {mode(file) for file in (tmp_path / "out").iterdir()} == {mode(tmp_path / "plain") & 0o666}


def test_a_private_folder_stays_private_also_while_it_is_written(tmp_path, new):
    (out := tmp_path / "out").mkdir(mode=0o700)
    with staging.staged(out, overwrite=False) as folder:
        assert mode(folder.parent) == 0o700
    lowprec.save(new, out)
    assert (mode(out), {mode(file) for file in out.iterdir()}) == (0o700, {0o600})


def test_new_shards_get_the_mode_of_the_old_weights(out, new, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_SIZE", "100KB")
    (out / "model.safetensors").chmod(0o640)
    out.chmod(0o2751)
    lowprec.save(new, out, overwrite=True)
    assert (mode(out), {mode(file) for file in out.glob("*.safetensors")}) == (0o2751, {0o640})


@pytest.mark.parametrize("step", ["write", "rename"])
def test_an_interrupted_save_destroys_nothing(out, old, new, monkeypatch, step):
    rename = Path.rename

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        if step == "write":
            patch.setattr(Path, "write_text", interrupt)
        else:
            patch.setattr(Path, "rename", lambda a, b: (interrupt if a.name == "new" else rename)(a, b))
        with pytest.raises(KeyboardInterrupt):
            lowprec.save(new, out, overwrite=True)
    assert_holds(out, old)


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_the_next_save_cleans_up_after_a_killed_one(out, new, renames):
    work = out.with_name(".out.saving")
    shutil.copytree(out, work / "new")
    for old_place, new_place in [(out, work / "old"), (work / "new", out)][:renames]:
        old_place.rename(new_place)
    lowprec.save(new, out, overwrite=True)
    assert_holds(out, new)


def test_a_full_disk_is_an_os_error_and_destroys_nothing(out, old, new, monkeypatch):
    def fail_to_write(*arguments):
        raise pytest.importorskip("safetensors").SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors, "save_file", fail_to_write)
    with pytest.raises(OSError, match=r"Cannot write model\.safetensors: No space"):
        lowprec.save(new, out, overwrite=True)
    assert_holds(out, old)


def test_saves_to_one_folder_take_turns(out):
    config = json.loads((out / "config.json").read_text())

    def write(number):
        with staging.staged(out, overwrite=True) as folder:
            (folder / "config.json").write_text(json.dumps(config | {"number": number}))
            (folder / "model.safetensors").write_text(str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    assert json.loads((out / "config.json").read_text())["number"] == int(
        (out / "model.safetensors").read_text()
    )
    assert all((out / name).read_text() == name for name in USERS_FILES)


@pytest.mark.parametrize("tensors_read", [0, 5])
def test_a_load_during_a_save_never_mixes_two_models(out, new, monkeypatch, tensors_read):
    read = files.Tensors.read
    calls = iter(range(1000))

    def read_after_a_save(tensors, name):
        if next(calls) == tensors_read:
            lowprec.save(new, out, overwrite=True)
        return read(tensors, name)

    monkeypatch.setattr(files.Tensors, "read", read_after_a_save)
    with pytest.raises(ValueError, match="replaced while it was being read"):
        lowprec.load(out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named(fail, out, folder):
    assert "device cuda" in fail("quantize", folder, f"{out}2", "--recipe", "fp8_w8a8", "--device", "cuda")
    with pytest.raises(ValueError, match="device cuda"):
        lowprec.load(out, "cuda")
