"""`lowprec check`, with real worker processes."""

import json
import shlex

import pytest
import torch

import lowprec
from lowprec.cli import main
from tests.helpers.processes import python
from tests.helpers.support import needs_triton

TOKENS = ("--case", "dequantize/fp8_token-*-130x200-fp32")
# Where the fault strikes, and the cases before and after it.
AROUND = (
    *TOKENS,
    "--case",
    "dequantize/fp8_[gb]*-fn-130x200-bf16",
    "--case",
    "dequantize/fp8_tensor-fn-130x200-bf16",
)


@pytest.fixture(scope="module")
def disasters(tmp_path_factory):
    path = tmp_path_factory.mktemp("a user's folder") / "my_backends.py"
    path.write_text("from tests.check import planted\nplanted.register_disasters()\nprint('registered')\n")
    return "--import", str(path)


def check(*arguments, **variables):
    result = python("-m", "lowprec", "check", "--jobs", "1", *arguments, **variables)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout) if "--json" in arguments else result.stdout


def counts(report):
    return {row["backend"]: (row["passed"], row["failed"], row["skipped"]) for row in report["results"]}


def only(*backends):
    return [word for name in backends for word in ("--backend", name)]


@pytest.mark.slow
def test_it_outlives_a_crash_an_exit_a_hang_and_a_lost_device(disasters):
    expected = {"crashes": "crashed", "exits": "crashed", "hangs": "hung", "poisons": "raised"}
    status, report = check(*disasters, *only(*expected), *AROUND, "--timeout", "8", "--json")
    assert (status, report["ok"], counts(report)) == (1, False, dict.fromkeys(expected, (4, 1, 0)))
    failures = {failure["backend"]: failure for failure in report["failures"]}
    assert {name: failure["status"] for name, failure in failures.items()} == expected
    assert "Segmentation fault" in failures["crashes"]["reason"] and "status 0" in failures["exits"]["reason"]
    assert "about to crash" in failures["crashes"]["log"] and "in _crash" in failures["crashes"]["log"]
    assert "planted.py" in failures["hangs"]["log"]
    assert "illegal memory access" in failures["poisons"]["log"]


@pytest.mark.slow
def test_a_kernel_that_always_hangs_is_given_up(disasters):
    status, report = check(*disasters, *only("stalls"), *AROUND, "--timeout", "1", "--json")
    assert (status, counts(report)) == (1, {"stalls": (0, 3, 2)})


@pytest.mark.slow
def test_the_report_names_the_smallest_failure_and_its_command_reruns_that_alone(disasters):
    arguments = (*disasters, *only("swaps"), "--case", "quantize/nvfp4-*", "--jobs", "2", "--json")
    status, report = check(*arguments, VLLM_ROCM_FP8_PADDING="0")
    assert (status, report["flags"]["VLLM_ROCM_FP8_PADDING"]) == (1, False)
    assert report["versions"]["lowprec"] == lowprec.__version__ and report["device"]["target"]
    smallest = report["smallest_failure"]
    assert "-5x16-" in smallest["case"] and len(report["failures"]) > 10
    words = shlex.split(smallest["rerun"])
    assert words[0] == "VLLM_ROCM_FP8_PADDING=0"
    status, text = check(*words[words.index("check") + 1 :])
    assert status == 1 and "FAILED: 1 of 1 cases" in text
    assert smallest["reason"] in text and f"--case {smallest['case']}\n" in text


def test_with_no_kernel_it_says_so_and_why():
    status, text = check(
        "--device", "cpu", *TOKENS, "--case", "*/fp8_token-fn-130x200-fp16", TRITON_INTERPRET="0"
    )
    assert status == 0 and "Nothing but reference ran on cpu" in text
    assert "Triton needs an NVIDIA or AMD GPU" in text and "VLLM_ROCM_USE_AITER is off" in text


@needs_triton
def test_true_backends_pass_and_a_disabled_one_is_left_out():
    status, report = check(*TOKENS, "--json", LOWPREC_DISABLED_BACKENDS="reference", LOWPREC_BACKEND="torch")
    assert (status, report["ok"], report["smallest_failure"]) == (0, True, None)
    assert (counts(report)["triton"], counts(report)["reference"]) == ((2, 0, 0), (0, 0, 2))


@pytest.mark.slow
def test_a_backend_that_was_named_and_cannot_run_is_no_success(capsys):
    assert main(["check", *only("aiter", "reference"), *TOKENS, "--jobs", "1"]) == 1
    assert "NOT CHECKED: aiter" in capsys.readouterr().out


def test_a_worker_that_cannot_start_ends_the_command_with_one_line(fail, environment):
    lowprec.settings()
    environment("PYTHONHASHSEED", "none")
    assert "could not start a worker" in fail("check", *TOKENS)


def test_the_cases_can_be_listed(run):
    names = run("check", "--list", "--operation", "write_kv").split()
    assert len(names) > 1 and all(name.startswith("write_kv/") for name in names)


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("--backend", "tritn", "did you mean 'triton'"),
        ("--operation", "quantise", "did you mean 'quantize'"),
        ("--case", "nothing*", "--list"),
        ("--device", f"cuda:{torch.cuda.device_count()}", "Choose from cpu"),
        ("--device", "meta", "Choose from cpu"),
        ("--import", "no_such_module", "No module named"),
    ],
)
def test_a_bad_option_is_named(fail, option, value, advice):
    message = fail("check", option, value)
    assert option in message and value in message and advice in message
