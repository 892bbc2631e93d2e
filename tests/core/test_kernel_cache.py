"""Triton's cache of compiled kernels, when it is shared, damaged or cannot be written."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.helpers.support import needs_triton

pytestmark = needs_triton


def start(scenario, folder):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.core.cache_user", scenario],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def report(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def test_two_processes_fill_one_empty_cache_at_once_and_both_can_read_it(tmp_path):
    processes = [start("race", tmp_path) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["\n", "\n"]
    for process in processes:
        print(file=process.stdin, flush=True)
    (filled, read), other = map(report, processes)
    assert [filled, filled] == [filled, read] == other
    assert len({checksum for checksum, _ in filled}) > 1 and not any(log for _, log in filled)


def test_a_damaged_entry_is_compiled_again_and_never_run(tmp_path):
    uses = report(start("damage", tmp_path))
    whole, again = uses.pop("whole")
    assert whole == again and whole[1] == []
    for damage, ((checksum, log), later) in uses.items():
        assert (checksum, later) == (whole[0], whole), damage
        assert all(str(tmp_path) in line for line in log), damage
    assert "was damaged" in uses["a flipped bit"][0][1][0]


def test_a_cache_that_cannot_be_written_is_named_with_the_cure_and_works_once_mended(tmp_path):
    # Permissions would not stop root.
    (tmp_path / "file").touch()
    message, (_, log) = report(start("unusable", tmp_path / "file" / "cache"))
    assert str(tmp_path / "file" / "cache") in message and "Set TRITON_CACHE_DIR" in message
    assert log == []
