"""The scripts in examples/, on toy models and the CPU."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lowprec.formats.recipes import RECIPES
from tests.helpers.tiny_models import save_with_tokenizer, tiny_gpt2, tiny_llama

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def printed_by(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_qat_scores_a_model_before_and_after(printed_by, tmp_path):
    printed = printed_by("qat.py", save_with_tokenizer(tiny_gpt2(), tmp_path), "2")
    assert re.search(r"0\.\d+ before, 0\.\d+ after", printed)


def test_lora_lowers_the_held_out_loss(printed_by, tmp_path):
    pytest.importorskip("peft")
    printed = printed_by("lora.py", save_with_tokenizer(tiny_llama(), tmp_path), "nvfp4_w4a4", "5")
    before, after = re.findall(r"([\d.]+) before, ([\d.]+) after", printed)[0]
    assert float(after) < float(before)


def test_sentence_embeddings_stay_near_the_originals_in_every_recipe(printed_by, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=256, **sizes))
    folder = save_with_tokenizer(model, tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="!").save_pretrained(folder)
    printed = printed_by("sentence_embeddings.py", folder)
    distances = dict(re.findall(r"^(\w+): .* from the original (\S+)", printed, re.M))
    assert set(distances) == set(RECIPES)
    assert all(float(distance) < 0.05 for distance in distances.values())


@pytest.mark.slow
def test_tensor_parallel_ranks_generate_the_same_text(run, folder, tmp_path):
    run("quantize", folder, str(tmp_path), "--recipe", "nvfp4_w4a16")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    result = subprocess.run(
        [*torchrun, EXAMPLES / "tensor_parallel.py", tmp_path],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    # The ranks' lines may run together.
    first, second = re.findall(r"MiB: (.+?)(?=rank \d holds|$)", result.stdout, re.M)
    assert first == second
    assert "The capital of France is" in first
