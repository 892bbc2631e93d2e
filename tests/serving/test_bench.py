"""The benchmark against stock vLLM, at a toy size."""

import json

from tests.helpers.processes import python
from tests.serving.engines import OPTIONS, SIZES


def test_the_benchmark_measures_both_engines_on_one_checkpoint(tmp_path, monkeypatch):
    # With vLLM's defaults, the engine has a process of its own and takes no pickles.
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    monkeypatch.delenv("VLLM_ALLOW_INSECURE_SERIALIZATION")
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD")
    sizes = ["--batch", "2", "--new-tokens", "4", "--prompt-tokens", "4", "--rounds", "1"]
    engine = OPTIONS | {"max_num_seqs": 16}
    options = ["--config", json.dumps(SIZES), "--engine", json.dumps(engine), "--out", str(tmp_path)]
    result = python("-m", "lowprec.bench.serving", "--recipe", "fp8_w8a8", *sizes, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (result.stdout + result.stderr).count("lowprec runs ") == 1
    stock, ours = json.loads((tmp_path / "serving.json").read_text())["results"]["fp8_w8a8"].values()
    assert list(ours["figures"]) == [
        "decode, batch 2",
        "prefill, 16 x 4",
        "prefill, 1 x 4",
        "weights, bytes",
        "KV cache, tokens",
    ]
    assert ours["figures"]["KV cache, tokens"] == stock["figures"]["KV cache, tokens"] > 0
    assert 0 < ours["figures"]["weights, bytes"] <= stock["figures"]["weights, bytes"]
    assert max(abs(a - b) for a, b in zip(ours["logprobs"], stock["logprobs"], strict=True)) < 0.5
