import json
import math
import re
import shutil
import sys

import pytest
import torch

import lowprec
from lowprec.bench import attention, batched, gemm, plot, quantizers, speedups
from lowprec.bench.results import Comparison, GemmResult
from lowprec.evaluation.texts import read_text
from tests.helpers.commands import TEXT
from tests.helpers.support import DEVICE, Sevens, needs_triton
from tests.helpers.tiny_models import save_with_tokenizer, tiny_gpt2


@needs_triton
@pytest.mark.amd
def test_info_answers_for_a_chip_that_is_not_here(run):
    result = json.loads(run("info", "--target", "gfx942", "--json"))
    (device,) = result["devices"]
    assert (device["target"], device["fp8_dtype"]) == ("gfx942", "float8_e4m3fnuz")
    assert result["flags"]["VLLM_ROCM_FP8_PADDING"] is True
    block = next(row for row in device["operations"] if row["case"] == "fp8_w8a8_block, M=1")
    assert (block["backend"], block["rejected"]["torch"]) == (
        "triton",
        ["torch has block scales on sm_90 alone"],
    )


@pytest.mark.amd
def test_info_plans_for_a_product_with_its_usual_packages_on_a_machine_with_none(run, monkeypatch):
    for package in ("triton", "aiter"):
        monkeypatch.setitem(sys.modules, package, None)
    with lowprec.override(vllm_rocm_use_aiter=True):
        lines = [" ".join(line.split()) for line in run("info", "--target", "MI300X").splitlines()]
        (here,) = json.loads(run("info", "--target", "MI300X", "--installed", "--json"))["devices"]
    assert "paged_attention aiter all" in lines and "write_kv triton all" in lines and len(lines) < 30
    fp8 = next(row for row in here["operations"] if row["case"] == "fp8_w8a8, M=1")
    assert "AITER is not installed" in fp8["rejected"]["aiter"][0]
    assert "Triton cannot be imported" in fp8["rejected"]["triton"][0]


def test_the_version_is_the_packages(run):
    assert run("--version") == f"lowprec {lowprec.__version__}\n"


def test_info_shows_flags_and_reasons(run):
    printed = run("info", "--why")
    assert all(
        word in printed for word in ("LOWPREC_BACKEND", "nvfp4_w4a16", "does not implement quantize", DEVICE)
    )


def test_info_gives_a_reason_once_with_all_that_it_holds_for(run, register):
    register("sevens", Sevens())
    lines = [" ".join(line.split()) for line in run("info", "--target", "cpu", "--why").splitlines()]
    (off,) = (line for line in lines if "AITER is off" in line)
    assert "quantize (nvfp4; fp8_tensor; fp8_token; fp8_group; fp8_block), scaled_mm" in off
    assert "aiter it does not implement silu_mul_quantize silu_mul_quantize" in lines
    assert "scaled_mm sevens nvfp4_w4a16; nvfp4_w4a4" in lines
    assert any(line.startswith("sevens only nvfp4 scaled_mm (fp8_w8a16, M=1;") for line in lines)


def test_compare_prints_json_alone_with_the_true_perplexity_and_kl(run, folder, text):
    import transformers

    results = json.loads(run("compare", folder, "--text", text, "--json"))["results"]
    assert [row["recipe"] for row in results] == ["original", "fp8_w8a8", "nvfp4_w4a16", "nvfp4_w4a4"]
    original, fp8, nvfp4, _ = results
    assert original["kl"] == 0 < fp8["kl"] < nvfp4["kl"]
    assert original["weight_bytes"] > fp8["weight_bytes"] > nvfp4["weight_bytes"]
    assert nvfp4["backends"] == {"scaled_mm": ["reference" if DEVICE == "cpu" else "triton"]}

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids.to(
        DEVICE
    )
    before = model(tokens).logits[0, :-1].log_softmax(-1)
    after = lowprec.quantize_model(model, "nvfp4_w4a16")(tokens, labels=tokens)
    kl = torch.nn.functional.kl_div(
        after.logits[0, :-1].log_softmax(-1), before, log_target=True, reduction="batchmean"
    )
    assert nvfp4["kl"] == pytest.approx(kl.item(), rel=1e-2)
    assert nvfp4["perplexity"] == pytest.approx(math.exp(after.loss.item()), rel=1e-4)


def test_compare_cuts_its_own_text_to_a_short_context(run, tmp_path):
    printed = run(
        "compare", save_with_tokenizer(tiny_gpt2(), tmp_path), "--recipe", "fp8_w8a16", "--max-tokens", "200"
    )
    assert all(word in printed for word in ("200 tokens", "perplexity", "fp8_w8a16: 'The town"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes((TEXT + "\n").replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text", 100) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"caf\xe9", "not UTF-8"),
        (b"a\0b\0", "not UTF-8"),
        ("ab".encode("utf-16"), "not UTF-8"),
        (b"a", "1 tokens"),
    ],
)
def test_bad_text_is_one_line(fail, folder, tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    assert cause in fail("compare", folder, "--text", str(tmp_path / "text"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["info", "--target", "mi300"], "mi300"),
        (["info", "--jsn"], "--jsn"),
        (["compare"], "(?i)model"),
        (["compare", "./nowhere"], "./nowhere"),
        (["compare", "nowhere/"], "not a folder"),
        (["compare", "no/such/place"], "not a folder"),
        (["compare", "./nowhere", "--recipe", "nvfp4"], "nvfp4_w4a4"),
        (["compare", "./nowhere", "--text", "nothing.txt"], "nothing.txt"),
        (["bench", "--shape", "4096"], "NxK"),
        (["bench", "--rows", "0"], "--rows"),
    ],
)
def test_bad_arguments_are_one_line(fail, arguments, cause):
    assert re.search(cause, fail(*arguments))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_one_line(fail, folder, text, tmp_path, name):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    (damaged / name).write_bytes((damaged / name).read_bytes()[:100])
    assert "damaged" in fail("compare", str(damaged), "--text", text)


def test_bench_says_that_it_needs_a_gpu(fail, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a GPU" in fail("bench")


def test_speedups_are_geometric_means_of_the_peers_time_over_ours(tmp_path):
    times = [{"lowprec": 1.0, "bf16": 2.0}, {"lowprec": 2.0, "bf16": 16.0}]
    results = [GemmResult("fp8_w8a8", 1, 16, 16, "triton", each, 0.0, 8.0, 0.5) for each in times]
    (speedup,) = speedups.speedups(results)
    assert (speedup.peer, speedup.geometric_mean, speedup.worst) == ("bf16", pytest.approx(4), 2)
    plot.draw(results, "title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_comparison_counts_towards_each_of_its_groups():
    results = [
        Comparison("a", ("all", "few"), "triton", {"lowprec": 1.0, "bf16": 2.0}, 0.0),
        Comparison("b", ("all",), "triton", {"lowprec": 2.0, "bf16": 16.0}, 0.0),
    ]
    means = {each.group: each.geometric_mean for each in speedups.group_speedups(results)}
    assert means == pytest.approx({"all": 4, "few": 2})


def test_bench_names_its_sections(fail):
    assert "did you mean 'attention'" in fail("bench", "--only", "atention")


@pytest.mark.gpu
def test_bench_times_the_batched_product_and_attention(run, tmp_path, monkeypatch):
    monkeypatch.setattr(batched, "CASES", [((128, 128, 512), 16)])
    monkeypatch.setattr(attention, "CASES", [(1, 4096, 4096)])
    run("bench", "--only", "batched", "--only", "attention", "--out", str(tmp_path))
    groups = json.loads((tmp_path / "bench.json").read_text())["group_speedups"]
    assert [each["group"] for each in groups] == ["batched", "batched, B=128, M to 16", "prefill"]


def test_compare_shows_what_an_fp8_cache_costs(run, fail, folder, text):
    arguments = ("compare", folder, "--recipe", "fp8_w8a16", "--text", text, "--json", "--kv")
    rows = json.loads(run(*arguments, "fp8"))["results"]
    assert [(row["recipe"], row["kv"]) for row in rows] == [
        (recipe, kv) for recipe in ("original", "fp8_w8a16") for kv in (None, "fp8")
    ]
    assert rows[0]["kl"] == 0 < rows[1]["kl"] < 1e-3
    assert "Unknown --kv 'int4'" in fail(*arguments, "int4")


@pytest.mark.gpu
def test_bench_writes_its_three_files(run, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizers, "CASES", {"fp8_token": {"format": "fp8_token"}})
    run("bench", "--recipe", "fp8_w8a8", "--shape", "4096x4096", "--rows", "16", "--out", str(tmp_path))
    (product,) = json.loads((tmp_path / "bench.json").read_text())["products"]
    assert {"lowprec", "bf16"} <= set(product["microseconds"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bench.json", "bench.png", "bench.txt"]


@pytest.mark.gpu
def test_bench_refuses_to_time_a_wrong_result(register):
    register("sevens", Sevens())
    with pytest.raises(lowprec.LowprecError, match="not timed"):
        next(gemm.results("nvfp4_w4a16", 4096, 4096, [1]))
