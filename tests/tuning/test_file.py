"""What dispatch makes of a tuning file."""

import json
import os

import pytest
import torch

import lowprec
from lowprec.backends import tuned, tuning_file
from lowprec.ops import OPERATIONS
from lowprec.ops.gemm import SCALED_MM
from lowprec.ops.quantization import QUANTIZE
from lowprec.tuning.trials import Baseline, Candidate
from tests.check.planted import Planted
from tests.helpers.support import BF16
from tests.tuning import planted
from tests.tuning.conftest import CPU
from tests.tuning.planted import BEST, OWN, Priced, Tiled

X = torch.randn(16, 64, dtype=BF16)
W = lowprec.quantize(X, "fp8_token")


def save(file, problem, usual, candidate):
    choice = Baseline(tuned.key_of(problem), usual).replaced_by(candidate, 2, 1)
    tuning_file.write(file, tuning_file.machine_of(CPU), [choice])
    lowprec.reload()


def what_runs():
    lowprec.scaled_mm(X, W)
    return planted.runs[-1][:2]


@pytest.fixture
def tiled(file, register):
    """A backend with a tile that the file chooses over `usual`."""
    backend = Tiled("tiled")
    register("tiled", backend)
    register("usual", Priced("usual"))
    save(file, SCALED_MM.describe(X, W), "usual", Candidate("tiled", BEST))
    return backend


def test_a_call_runs_the_choice_and_explain_names_the_file(tiled, file):
    assert what_runs() == ("tiled", BEST)
    choice = lowprec.explain(lowprec.scaled_mm, X, W)
    assert (choice.backend, choice.rejected["usual"]) == ("tiled", ["lowprec tune found tiled faster"])
    assert str(choice).splitlines()[0] == f"tiled, as tuned in {file}"
    assert lowprec.explain(lowprec.scaled_mm, X[:8], W).tuning is None


def test_a_cached_call_never_looks_at_the_tuning(tiled, monkeypatch):
    what_runs()
    monkeypatch.delattr(tuned, "tuning_for")
    assert what_runs() == ("tiled", BEST)
    with pytest.raises(AttributeError, match="tuning_for"):
        lowprec.scaled_mm(X[:8], W)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"lowprec_tuning": "off"}, ("usual", OWN)),
        ({"lowprec_tuning": False}, ("usual", OWN)),
        ({"lowprec_backend": "scaled_mm=usual"}, ("usual", OWN)),
        ({"lowprec_disabled_backends": "tiled"}, ("usual", OWN)),
        # The tile was timed against another backend than the one that it would replace now.
        ({"lowprec_disabled_backends": "usual"}, ("tiled", OWN)),
    ],
)
def test_flags_outweigh_the_file(tiled, flags, expected):
    with lowprec.override(**flags):
        assert what_runs() == expected


def test_the_file_outweighs_a_drawback_of_speed_and_no_other_reason(tiled):
    tiled.drawbacks = lambda problem, settings: ["slow"]
    assert what_runs()[0] == "tiled"
    tiled.drawbacks_are_about_speed = False
    lowprec.reload()
    assert what_runs()[0] == "usual"
    del tiled.drawbacks
    tiled.why_not = lambda problem, settings: ["it sums too coarsely"]
    lowprec.reload()
    assert what_runs()[0] == "usual"


def test_a_tuned_backend_must_still_pass_its_known_answer(tiled):
    tiled.needs_known_answer = lambda problem: True
    tiled.fault = torch.neg
    with pytest.warns(lowprec.LowprecWarning, match="tiled is not used.*known-answer"):
        assert what_runs()[0] == "usual"


def test_no_file_changes_the_quantizer(file, register):
    register("other-bytes", Planted("quantize", lambda right, x, scale: right(-x, scale)))
    register("usual", Planted("quantize", lambda right, *arguments: right(*arguments)))
    save(file, QUANTIZE.describe(X, "fp8_token"), "usual", Candidate("other-bytes"))
    assert torch.equal(lowprec.quantize(X, "fp8_token").dequantize(), W.dequantize())


def test_a_pretended_chip_gets_no_tuning(tiled):
    with lowprec.testing.pretend("sm_90"):
        assert lowprec.explain(lowprec.scaled_mm, X, W).backend == "usual"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"width": 128', '"width": 129', "names a tile that tiled lacks"),
        ('"width": 128', '"width": "__import__(1)"', "damaged.*tile.width"),
        ("scaled_mm ", "scaled_mm\xa0", "damaged.*problem"),
        ('"format": 1', '"format": 2', "damaged.*format"),
        ('"choices": [', '"choices": ', "damaged.*Invalid JSON"),
        ('"chip": "cpu"', '"chip": "gfx942\\u001b"', r"made with chip gfx942\\x1b, and here that is cpu"),
        ('"torch": "', '"torch": "1', "made with torch 12"),
        ('"torch": "', '"amd-aiter": "0.1", "torch": "', "made with amd-aiter 0.1, and here that is absent"),
    ],
)
def test_a_file_that_is_damaged_or_for_another_machine_is_named_and_not_used(tiled, file, old, new, cause):
    file.write_text(file.read_text().replace(old, new), encoding="utf-8")
    with pytest.warns(lowprec.LowprecWarning, match=f"{file}.*{cause}"):
        assert what_runs() == ("usual", OWN)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (os.mkfifo, "is not a file"),
        (lambda path: path.write_bytes(b"\xff\xfe{\0"), "not UTF-8"),
        (lambda path: path.write_text("[" * 10**5), "damaged"),
        (lambda path: path.write_bytes(bytes(2**24 + 1)), "larger than 16 MiB"),
    ],
)
def test_a_named_file_that_cannot_be_read_only_warns(tiled, tmp_path, make, cause):
    make(path := tmp_path / "Named.json")
    with lowprec.override(lowprec_tuning=path), pytest.warns(lowprec.LowprecWarning, match=f"Named.*{cause}"):
        assert what_runs() == ("usual", OWN)


def test_after_an_upgrade_the_old_file_is_named_and_another_gpus_is_not(tiled, file, monkeypatch):
    monkeypatch.setattr(lowprec, "__version__", "99")
    with pytest.warns(lowprec.LowprecWarning, match=f"{file}.*made with lowprec .*here that is 99"):
        assert what_runs() == ("usual", OWN)
    file.rename(file.with_name("NVIDIA_B200_sm_100_148-00000000.json"))
    lowprec.reload()
    assert what_runs() == ("usual", OWN)


def test_a_file_that_an_editor_has_saved_again_is_the_same(tiled, file):
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert what_runs() == ("tiled", BEST)


def test_the_usual_folder_is_read_with_no_flag(tiled, file, environment, tmp_path):
    (tmp_path / "lowprec").mkdir()
    file.rename(tmp_path / "lowprec" / file.name)
    environment("XDG_DATA_HOME", str(tmp_path))
    with lowprec.override(lowprec_tuning="AUTO"):
        assert what_runs() == ("tiled", BEST)


def test_info_says_which_file_is_in_force(tiled, file, run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    (device,) = json.loads(run("info", "--json"))["devices"]
    assert device["tuning"] == {"file": str(file), "choices": 1, "not_used": None}


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_problems_that_differ_have_keys_that_differ_and_name_no_device(operation):
    problems = {operation.describe(*args, **kwargs) for _, args, kwargs in operation.examples("meta")}
    keys = {tuned.key_of(problem) for problem in problems}
    assert len(keys) == len({getattr(problem, "unfused", problem) for problem in problems})
    assert not [key for key in keys if "meta" in key or " at 0x" in key]
