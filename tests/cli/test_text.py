"""Users' text: a file costs what is used of it, and a name is shown as it is."""

import logging
import shutil

import pytest
import torch
from rich.table import Table

from lowprec.cli import output
from lowprec.evaluation import texts
from tests.helpers.tiny_models import tiny_llama

NAME = "[red]run:100:$x^$\x1b[2J\nnote"
SHOWN = r"[red]run:100:$x^$\x1b[2J\nnote"


@pytest.mark.parametrize("word", ["a", "x" * 50])
def test_a_text_is_read_and_tokenized_only_as_far_as_needed(tmp_path, word):
    (tmp_path / "text").write_bytes(f"{word} ".encode() * (2**20 // len(word)) + b"\xff")
    lengths = []

    def tokenizer(text):
        lengths.append(len(text))
        return {"input_ids": [len(each) for each in text.split()]}

    text = texts.read_text(tmp_path / "text", 600)
    windows = texts.windows(text, tokenizer, tiny_llama().config, 600, torch.device("cpu"))
    assert torch.cat(windows).tolist() == [len(word)] * 600
    assert sum(lengths) < 5 * 600 * (len(word) + 1)


def test_lines_tables_and_logs_show_a_name_as_text(capsys, caplog):
    table = Table(NAME, title=NAME)
    table.add_row(NAME)
    output.console().print(table, NAME)
    output.print_line(NAME)
    logging.getLogger("lowprec").warning("%s is 100%% odd", NAME)
    printed = capsys.readouterr().out
    assert printed.count(SHOWN) == 5 and "\x1b" not in printed
    assert caplog.messages == [f"{SHOWN} is 100% odd"]


def test_compare_prints_and_plots_a_name_as_text(run, fail, folder, tmp_path, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, NAME)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        printed = run("compare", NAME, "--recipe", "fp8_w8a8", "--max-tokens", "8", "--plot", "errors.svg")
    assert SHOWN in printed and f">{SHOWN}<" in (tmp_path / "errors.svg").read_text()
    assert r"./\x1b[2J" in fail("compare", "./\x1b[2J")
