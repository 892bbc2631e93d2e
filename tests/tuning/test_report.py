"""`lowprec report`."""

import json
import socket

import pytest
import torch

import lowprec
from lowprec.backends import tuning_file
from lowprec.cli import main
from lowprec.selfcheck import privacy, selection
from lowprec.tuning import short_bench
from lowprec.tuning.trials import Baseline, Candidate
from tests.tuning.conftest import CPU, PoolOfThisProcess


@pytest.fixture
def report(file, tmp_path, monkeypatch):
    """The command, with a check of one case."""
    cases = selection.chosen_cases(lowprec.platform.parse_target("cpu"), [], ["*/fp8_token-fn-130x200-fp16"])
    monkeypatch.setattr(selection, "chosen_cases", lambda *arguments: cases)
    monkeypatch.setattr("lowprec.cli.report.Pool", lambda *given: PoolOfThisProcess(*given, lambda: False))
    monkeypatch.chdir(tmp_path)
    return "report", "--device", "cpu", "--jobs", "1"


def test_it_has_every_section_and_nothing_private(report, run, file, tmp_path, environment, monkeypatch):
    def crashes(name, device):
        raise RuntimeError(f"{socket.gethostname()}:12 cannot open /home/ada/kernels")

    environment("HOME", "/home/ada")
    environment("HIP_VISIBLE_DEVICES", "GPU-0123abcd-77")
    environment("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(short_bench, "time_recipe", crashes)
    monkeypatch.setattr(short_bench, "time_operation", lambda name, device: [{"case": name}])
    choice = Baseline("scaled_mm n=8", "torch").replaced_by(Candidate("triton"), 2, 1)
    tuning_file.write(file, tuning_file.machine_of(CPU), [choice])
    assert "Wrote lowprec-report.json" in run(*report)

    text = (tmp_path / "lowprec-report.json").read_text()
    found = json.loads(text)
    assert found["tuning"]["choices"] == [choice.model_dump()]
    assert found["info"]["devices"][0]["operations"] and found["check"]["results"]
    assert {operation.name for operation in lowprec.ops.OPERATIONS} < found["bench"].keys()
    assert found["bench"]["fp8_w8a8"]["reasons"] == ["RuntimeError: <host>:12 cannot open ~/kernels"]
    assert [word for word in ("/home/ada", "0123abcd", "hf_secret", tmp_path.name) if word in text] == []


def test_an_interrupted_report_keeps_its_sections_and_is_not_overwritten(report, fail, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("lowprec.cli.check.findings", interrupt)
    assert main(report) == 130
    assert "--overwrite" in fail(*report)
    assert list(json.loads((tmp_path / "lowprec-report.json").read_text())) == ["tuning", "info"]


def test_a_host_that_is_named_for_its_gpu_leaves_the_gpus_name(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gfx942")
    assert privacy.public({"target": "gfx942", "log": ["gfx942:7 failed"]}) == {
        "target": "gfx942",
        "log": ["<host>:7 failed"],
    }


@pytest.mark.gpu
def test_the_short_benchmark_times_a_recipe_and_an_operation():
    device = torch.device("cuda", 0)
    assert [row["m"] for row in short_bench.time_recipe("fp8_w8a8", device)] == [1, 16, 256, 4096]
    assert short_bench.time_operation("write_kv", device)[0]["microseconds"]["lowprec"] > 0
