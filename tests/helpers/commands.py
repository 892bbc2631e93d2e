"""Fixtures for running the `lowprec` command."""

import pytest
import torch

from lowprec.cli import main
from tests.helpers.tiny_models import save_with_tokenizer, tiny_llama

TEXT = "The tide rose.\nThen, à l'aube, it fell again."


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save_with_tokenizer(tiny_llama(), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return str(tmp_path / "text.txt")


@pytest.fixture
def run(capsys):
    def stdout_of(*arguments):
        capsys.readouterr()
        assert main(arguments) == 0
        return capsys.readouterr().out

    return stdout_of


@pytest.fixture
def fail(capsys):
    def one_line_of(*arguments):
        capsys.readouterr()
        assert main(arguments) != 0
        captured = capsys.readouterr()
        assert (captured.out, len(captured.err.splitlines())) == ("", 1), captured
        return captured.err

    return one_line_of
