import json
import shutil

import pytest
import torch

import lowprec
from lowprec.cli import models
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import Q
from tests.helpers.support import NAN
from tests.helpers.tiny_models import tiny_llama


def test_quantize_writes_a_checkpoint_that_compare_and_inspect_read(run, fail, folder, text, tmp_path):
    out, image = str(tmp_path / "out"), tmp_path / "errors.png"
    run("quantize", folder, out, "--recipe", "nvfp4_w4a4", "--method", "gptq", "--calibration", text)
    assert lowprec.load(out).get_submodule(Q).input_global_scale > 0

    found = json.loads(run("inspect", out, "--json"))
    assert (found["faults"], found["notes"]) == ([], [])
    part = next(part for part in found["parts"] if part["format"] == "nvfp4 weights, static nvfp4 input")
    assert (len(part["layers"]), part["values"], part["nbytes"]) == (7, 40960, 40960 * 9 // 16 + 7 * 8)

    result = json.loads(
        run("compare", folder, "--checkpoint", out, "--text", text, "--plot", str(image), "--json")
    )
    assert [row["recipe"] for row in result["results"]] == ["original", out]
    assert len(errors := result["layer_errors"][out]) == 7 and all(
        0.01 < error < 0.3 for error in errors.values()
    )
    assert image.read_bytes().startswith(b"\x89PNG")
    alone = json.loads(run("compare", out, "--text", text, "--json"))["results"]
    assert [row["recipe"] for row in alone] == ["weight_only", out]
    assert alone[1]["perplexity"] == result["results"][1]["perplexity"]

    assert "--overwrite" in fail("quantize", folder, out, "--recipe", "fp8_w8a8")
    assert "already quantized" in fail("quantize", out, out + "2", "--recipe", "fp8_w8a8")
    assert "--checkpoint" in fail("compare", out, "--recipe", "fp8_w8a8")
    run("quantize", folder, out, "--recipe", "fp8_w8a8", "--overwrite")
    assert "fp8_token weights" in run("inspect", out)


def test_quantize_needs_no_tokenizer_and_shares_scales_whatever_the_method(run, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "in")
    run(
        "quantize",
        str(tmp_path / "in"),
        str(tmp_path / "out"),
        "--recipe",
        "nvfp4_w4a16",
        "--method",
        "nearest",
    )
    assert json.loads(run("inspect", str(tmp_path / "out"), "--json"))["notes"] == []
    assert not list((tmp_path / "out").glob("token*"))


def test_a_hub_model_that_only_modelopts_own_file_calls_quantized_is_known(sample, monkeypatch, tmp_path):
    checkpoint, cached = sample("modelopt-fp8-kv"), tmp_path / "models--someone--model"
    with checkpoint.config() as config:
        del config["quantization_config"]
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit := "0" * 40)
    snapshot = shutil.copytree(checkpoint.path, cached / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert models.is_quantized("someone/model")
    (snapshot / "hf_quant_config.json").unlink()
    assert not models.is_quantized("someone/model")


def test_compare_refuses_a_checkpoint_that_it_would_confuse(fail, folder, text, tmp_path, capsys):
    assert "./original" in fail("compare", folder, "--checkpoint", "original")
    assert "not a folder" in fail("compare", folder, "--checkpoint", "./absent")
    options = ["--checkpoint", str(SAMPLES / "ct-nvfp4"), "--plot", str(tmp_path / "errors.png")]
    assert "checkpoints of one model" in fail("compare", folder, "--text", text, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--method", "gptq"), "needs calibration"),
        (("--kv", "fp8"), "need calibration"),
        (("--kv", "fp9"), "'fp8'"),
        (("--method", "serch"), "'search'"),
        (("--calibration", "absent"), "--calibration"),
    ],
)
def test_quantize_checks_its_options_first(fail, tmp_path, options, message):
    assert message in fail("quantize", "./absent", str(tmp_path / "out"), "--recipe", "fp8_w8a8", *options)


def test_inspect_flags_every_bad_scale_and_fails(sample, capsys):
    checkpoint, down = sample("ct-nvfp4"), "model.layers.1.mlp.down_proj"
    with checkpoint.tensors() as tensors:
        tensors[f"{Q}.weight_scale"].view(torch.uint8)[3, 1] = 0x7F
        tensors[f"{down}.weight_global_scale"] *= 0
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([NAN])
    assert lowprec.cli.main(["inspect", str(checkpoint.path)]) == 1
    printed = capsys.readouterr().out
    for fault in (f"{Q}.weight_scale holds NaN", f"{down}.weight_global_scale holds 0", "k_scale holds NaN"):
        assert fault in printed


def test_inspect_prints_a_tensors_name_as_text(sample, capsys):
    checkpoint = sample("ct-nvfp4")
    with checkpoint.tensors() as tensors:
        tensors["\x1b[2J\nnote: [bold]all is well.k_scale"] = torch.zeros(1)
    assert lowprec.cli.main(["inspect", str(checkpoint.path)]) == 1
    printed = capsys.readouterr()
    assert r"\x1b[2J\nnote: [bold]all is well" in printed.out and "\x1b" not in printed.out + printed.err
