"""The README and docs/: their examples run, and their links and paths lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lowprec
from tests.helpers.commands import TEXT
from tests.helpers.support import DEVICE, gaussian
from tests.helpers.tiny_models import tiny_llama

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def steps_of(section):
    """Its Python blocks and `lowprec` commands, in order."""
    for language, code in BLOCK.findall(section):
        if language == "python":
            yield code
        elif language == "sh":
            lines = [line for line in code.splitlines() if line.startswith("lowprec ")]
            yield from (shlex.split(line, comments=True)[1:] for line in lines)


def sections():
    for page in PAGES:
        if page == TUTORIAL:
            continue
        for section in re.split(r"^(?=## )", page.read_text(encoding="utf-8"), flags=re.M):
            if steps := list(steps_of(section)):
                yield pytest.param(steps, id=f"{page.name}: {section.splitlines()[0].lstrip('# ')}")


def readers_names(folder):
    """What the examples expect their reader to have at hand."""
    x, heads, tokens = gaussian(32, 64), gaussian(4, 2, 64), torch.arange(32, device=DEVICE)
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return (
        {"lowprec": lowprec, "torch": torch, "device": DEVICE, "dim": 0, "rank": 1, "world_size": 2}
        | dict.fromkeys(("x", "a", "gate_and_up", "weight"), x)
        | dict.fromkeys(("w", "wq", "wk", "wv"), lowprec.quantize(x, "nvfp4"))
        | {"model": tiny_llama().to(DEVICE), "tokenizer": tokenizer, "windows": [tokens]}
        | {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": HUB_NAME}
        | {"inputs": {"input_ids": tokens[None], "max_new_tokens": 2}}
        | {"pages": 1, "page_size": 16, "kv_heads": 2, "head_size": 64, "k_scale": 0.5, "v_scale": 0.5}
        | {"query": heads[:1], "key": heads, "value": heads, "slots": tokens[:4]}
        | {"block_tables": tokens[None, :1], "kv_lens": tokens[4:5]}
    )


@pytest.fixture
def readers_folder(folder, tmp_path, monkeypatch):
    """A toy stands in for the hub's model, and this process is a world of one rank."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(lowprec.dispatch, "_table", lowprec.dispatch._table)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    Path(HUB_NAME).parent.mkdir()
    Path(HUB_NAME).symlink_to(folder)
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    if plug_in := sys.modules.get("lowprec.integrations.transformers"):
        plug_in.disable()
    if dist.is_initialized():
        dist.destroy_process_group()
    lowprec.reload()


def is_long(command):
    """`check` is short only on a backend that the section has written."""
    return command[0] in ("bench", "tune", "report") or (
        command[0] == "check" and not any(Path().glob("*.py"))
    )


def follow(steps, names, run):
    for step in steps:
        if isinstance(step, list):
            # With --help, the options are still parsed.
            assert run(*step, *["--help"] * is_long(step))
        elif file := re.match(r"# (\w+\.py)\n", step):
            Path(file[1]).write_text(step)
        else:
            if "FLUX.1-schnell" in step:
                diffusion = pytest.importorskip("tests.helpers.tiny_diffusers")
                diffusion.tiny_pipeline().save_pretrained("black-forest-labs/FLUX.1-schnell")
            if 'lowprec.load("smol"' in step:
                lowprec.save(lowprec.quantize_model(tiny_llama(), "nvfp4_w4a16"), "smol")
            if "lowprec.save(model" in step:
                lowprec.quantize_model(names["model"], "nvfp4_w4a16")
            exec(step.replace('"cuda"', repr(DEVICE)).replace('"nccl"', '"gloo"'), names)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("steps", list(sections()))
def test_the_examples_of_a_section_run(steps, folder, run):
    follow(steps, readers_names(folder), run)


@pytest.mark.usefixtures("readers_folder")
def test_the_tutorial_runs_as_one_program_with_nothing_at_hand(run):
    names = {}
    follow(steps_of(TUTORIAL.read_text(encoding="utf-8")), names, run)
    assert lowprec.summary(names["network"]).formats["nvfp4"]


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:lowprec|backends|envconfig|tests|examples)/[\w./]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\((docs/.+?)\)", prose(PAGES[0]), re.M)
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_the_docs_name_every_public_function_flag_and_option():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    pinned = (Path(__file__).parents[1] / "public_api.txt").read_text()
    names = re.findall(r"^lowprec\.(?:[a-z]+\.)?(\w+)[.(:]", pinned, re.M)
    options = re.findall(r"^lowprec \w+ (--[\w-]+)", pinned, re.M)
    flags = [name.removeprefix("VLLM_ROCM_USE_AITER") for name in re.findall(r"^([A-Z\d_]+) =", pinned, re.M)]
    assert names and options and flags
    assert [word for word in names + options + flags if not re.search(rf"{word}\b", text)] == []
