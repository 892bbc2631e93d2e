"""A checkpoint past a limit of docs/limits.md is refused, and one of the largest published size is not."""

import json
import os

import pytest

import lowprec
from lowprec.checkpoints import files, limits
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import assert_same_model
from tests.helpers.tiny_models import tiny_llama


def assert_refused(checkpoint, message):
    with pytest.raises(ValueError, match=message):
        lowprec.load(checkpoint.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**7}, "num_hidden_layers is 10000000, and the limit is 4,096"),
        ({"vision_config": {"depth": 10**7}}, "depth .* limit"),
        ({"num_labels": 10**8}, "num_labels .* limit"),
        ({"num_hidden_layers": 4096}, "far more than the checkpoint's"),
        ({"head_dim": 10**10}, "inv_freq.* limit of 4 GiB"),
    ],
)
def test_a_config_that_asks_for_too_much_is_refused(sample, changes, message):
    checkpoint = sample("ct-nvfp4")
    with checkpoint.config() as config:
        config |= changes
    assert_refused(checkpoint, message)


def test_quantize_builds_no_layers_that_the_checkpoint_cannot_fill(fail, tmp_path):
    model = tiny_llama()
    model.config.num_hidden_layers = 4096
    model.save_pretrained(source := str(tmp_path / "in"))
    assert "far more than" in fail("quantize", source, str(tmp_path / "out"), "--recipe", "fp8_w8a8")


def test_the_commands_have_the_same_limits(sample, fail, tmp_path):
    checkpoint = sample("ct-nvfp4")
    with checkpoint.config() as config:
        config |= {"num_labels": 10**8, "quantization_config": None}
    assert "limit" in fail("quantize", str(checkpoint.path), str(tmp_path / "out"), "--recipe", "fp8_w8a8")
    assert "limit" in fail("compare", str(checkpoint.path))
    assert "limit" in fail("inspect", str(checkpoint.path))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_huge_file_is_refused_unread(sample, name):
    checkpoint = sample("ct-nvfp4")
    checkpoint.split()
    os.truncate(checkpoint.path / name, limits.INDEX_BYTES + 1)
    assert_refused(checkpoint, f"{name} has .* bytes, and the limit")


@pytest.mark.parametrize("is_split", [False, True])
def test_too_many_tensors_are_refused(sample, monkeypatch, is_split):
    checkpoint = sample("ct-nvfp4")
    if is_split:
        checkpoint.split()
    monkeypatch.setattr(limits, "TENSORS", 40)
    assert_refused(checkpoint, "tensors .* limit is 40")


@pytest.mark.parametrize(
    ("name", "field"),
    [("ct-nvfp4", "ignore"), ("modelopt-nvfp4", "ignore"), ("hf-fp8-block", "ignored_layers")],
)
@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ([r"re:(.|..|.?.|\w)+(.|.)+\1\2[#%]"], "simplify it"),
        (["re:((a{1000}){1000}){1000}"], "past the limit"),
        (["re:" + "a" * 200_000], "past the limit"),
        ([f"{number}*" for number in range(5000)], "5,000 patterns"),
    ],
    ids=["backtracking", "repeats", "length", "count"],
)
def test_patterns_that_would_stall_are_refused(sample, monkeypatch, name, field, patterns, message):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    checkpoint = sample(name)
    with checkpoint.config() as config:
        config["quantization_config"][field] = patterns
    assert_refused(checkpoint, rf"config\.json.*{message}")


def test_the_lists_of_the_largest_models_are_read(sample):
    checkpoint = sample("ct-nvfp4")
    names = [f"model.layers.{number // 3000}.mlp.experts.{number}.gate_proj" for number in range(300_000)]
    with checkpoint.config() as config:
        config["quantization_config"]["ignore"] += [*names, "re:(?!model).*", r"re:.*\.\d{1,3}\.gate$"]
    assert_same_model(lowprec.load(checkpoint.path), lowprec.load(SAMPLES / "ct-nvfp4"))

    places = {f"{name}.weight_global_scale": "model-00001-of-00163.safetensors" for name in names}
    (checkpoint.path / files.INDEX).write_text(json.dumps({"weight_map": places}, indent=2))
    assert checkpoint.path / "model-00001-of-00163.safetensors" in files.weight_files(checkpoint.path)
