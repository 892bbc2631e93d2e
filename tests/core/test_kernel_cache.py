"""Triton's cache of compiled kernels, when it is shared, damaged or cannot be written."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.slow
def test_two_processes_fill_one_empty_cache_at_once_and_both_can_read_it(tmp_path):
    processes = [start("race", tmp_path) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["\n", "\n"]
    for process in processes:
        print(file=process.stdin, flush=True)
    (filled, read), other = map(report, processes)
    assert [filled, filled] == [filled, read] == other
    assert len(set(filled)) > 1


def test_an_entry_that_cannot_be_read_is_named_with_the_cure(tmp_path):
    message = report(start("damage", tmp_path))
    assert str(tmp_path) in message and "Delete that folder" in message


def test_a_cache_that_cannot_be_written_is_named_with_the_cure_and_works_once_mended(tmp_path):
    # Permissions would not stop root.
    (tmp_path / "file").touch()
    message, checksum = report(start("unusable", tmp_path / "file" / "cache"))
    assert str(tmp_path / "file" / "cache") in message and "Set TRITON_CACHE_DIR" in message
    assert len(checksum) == 64
