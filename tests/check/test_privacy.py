"""A report goes into a public bug tracker, and onto a terminal."""

import json
import shlex

import pytest

from lowprec.selfcheck import privacy
from tests.helpers.processes import python

BACKEND = """
import lowprec

class Mine(lowprec.ScaledMM):
    def why_not(self, problem, settings):
        if problem.n == 35:
            return [f"[red]{__file__} \\x1b[2J"]
        raise RuntimeError(f"[bold]\\x1b[2J cannot open {__file__}")

    def plan(self, problem):
        pass

lowprec.register_backend("mine", Mine())
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no file '/home/ada/x.py'", "no file '~/x.py'"),
        ("in /home/ada", "in ~"),
        ("/home/adam/x and /data/home/ada/x", "/home/adam/x and /data/home/<user>/x"),
        ("/tmp/torchinductor_ada/k.py", "/tmp/torchinductor_<user>/k.py"),
        ("ada/fp8 needs /opt/cuda", "ada/fp8 needs /opt/cuda"),
    ],
)
def test_a_path_loses_the_users_name_and_other_words_keep_it(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    assert privacy.anonymous(text) == expected


@pytest.mark.slow
def test_a_report_names_no_user_and_its_command_prints_the_backends_words_as_text(tmp_path):
    home = tmp_path / "login-name"
    home.mkdir()
    (home / "mine.py").write_text(BACKEND)

    def check(*words):
        return python("-m", "lowprec", "check", *words, HOME=str(home), LOGNAME=home.name).stdout

    cases = ("--case", "scaled_mm/bf16-by-nvfp4-7x35x464", "--case", "linear/nvfp4*-7x256x256*")
    report = check("--import", str(home / "mine.py"), "--backend", "mine", *cases, "--jobs", "1", "--json")
    failure = json.loads(report)["smallest_failure"]
    assert home.name not in report
    assert 'File "lowprec/' in failure["log"] and 'File "/' not in failure["log"]
    words = shlex.split(failure["rerun"])
    text = check(*words[words.index("check") + 1 :])
    assert "[bold]" in text and "cannot open mine.py" in text
    assert "\x1b" not in text and home.name not in text
