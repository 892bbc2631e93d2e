"""vLLM on lowprec's kernels beside stock vLLM, on one checkpoint: `python -m lowprec.bench.serving`."""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
import typer
from rich.console import Console
from rich.table import Table

from lowprec.checkpoints import save
from lowprec.formats.recipes import RECIPES
from lowprec.ptq.convert import quantize_model

T = TypeVar("T")

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
_MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3
    | {
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
    },
}
_RIVALS = {"stock": None, "lowprec": "lowprec"}
# The engine sends no usage statistics, and stays on this machine.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_DECODE_PROMPT = 32
_PREFILL_BATCH = 16


class Work(NamedTuple):
    batches: list[int]
    new_tokens: int
    prompt_tokens: int
    rounds: int
    engine: dict[str, Any]


def _in_a_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that each engine has the whole GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write_checkpoint(fields: dict[str, Any], recipe: str, folder: str) -> None:
    """Of random weights, which take as long as real ones."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=torch.bfloat16).eval()
    activations = RECIPES[recipe].activations
    is_static = activations is not None and activations.spec.has_tensor_scale
    calibration = [torch.randint(model.config.vocab_size, (4, 256), device=device)] if is_static else None
    save(quantize_model(model, recipe, method="nearest", calibration=calibration), folder)


class WorkerExtension:
    """vLLM mixes this into each worker, which may be in another process."""

    def weight_bytes(self: Any) -> int:
        storages = (each.untyped_storage() for each in self.get_model().parameters())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _measure(folder: str, quantization: str | None, work: Work) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    longest = max(work.prompt_tokens + 1, _DECODE_PROMPT + work.new_tokens + 1)
    options = {
        "max_model_len": longest,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
        "worker_extension_cls": "lowprec.bench.serving.WorkerExtension",
    }
    llm = LLM(folder, quantization=quantization, **options | work.engine)
    config = llm.llm_engine.vllm_config
    seeded = torch.Generator().manual_seed(0)

    def generate(batch: int, length: int, new_tokens: int, **extra: Any) -> tuple[float, Any]:
        ids = torch.randint(config.model_config.get_vocab_size(), (batch, length), generator=seeded).tolist()
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **extra
        )
        start = time.perf_counter()
        outputs = llm.generate([{"prompt_token_ids": each} for each in ids], sampling, use_tqdm=False)
        return time.perf_counter() - start, outputs

    def seconds(*sizes: int) -> float:
        """The first round warms up."""
        return statistics.median([generate(*sizes)[0] for _ in range(work.rounds + 1)][1:])

    (scored,) = generate(1, _DECODE_PROMPT, 1, prompt_logprobs=0)[1]
    steps = zip(scored.prompt_logprobs[1:], scored.prompt_token_ids[1:], strict=True)
    speeds = {}
    for batch in work.batches:
        decoding = seconds(batch, _DECODE_PROMPT, work.new_tokens + 1) - seconds(batch, _DECODE_PROMPT, 1)
        speeds[f"decode, batch {batch}"] = batch * work.new_tokens / decoding
    prefill = seconds(_PREFILL_BATCH, work.prompt_tokens, 1)
    speeds[f"prefill, {_PREFILL_BATCH} x {work.prompt_tokens}"] = (
        _PREFILL_BATCH * work.prompt_tokens / prefill
    )
    # Too long for a CUDA graph, so the host bounds it. As in a server, no length comes twice.
    lengths = [max(work.prompt_tokens - less, 1) for less in range(work.rounds + 1)]
    alone = [length / generate(1, length, 1)[0] for length in lengths]
    speeds[f"prefill, 1 x {work.prompt_tokens}"] = statistics.median(alone[1:])
    sizes = {
        "weights, bytes": sum(llm.collective_rpc("weight_bytes")),
        "KV cache, tokens": config.cache_config.num_gpu_blocks * config.cache_config.block_size,
    }
    llm.llm_engine.engine_core.shutdown()
    return {"figures": speeds | sizes, "logprobs": [step[token].logprob for step, token in steps]}


def _table(recipe: str, results: dict[str, Any]) -> Table:
    stock, ours = (results[name] for name in _RIVALS)
    differences = (abs(a - b) for a, b in zip(stock["logprobs"], ours["logprobs"], strict=True))
    table = Table(
        "Tokens a second, and sizes",
        *_RIVALS,
        "Ratio",
        title=recipe,
        caption=f"A prompt's log-probabilities differ by at most {max(differences):.3f}.",
    )
    for name, theirs in stock["figures"].items():
        table.add_row(
            name, f"{theirs:,.0f}", f"{ours['figures'][name]:,.0f}", f"{ours['figures'][name] / theirs:.3f}"
        )
    return table


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(fields := json.loads(text), dict):
        raise typer.BadParameter(f"{text!r} is not a JSON object.")
    return fields


def main(
    model: Annotated[str, typer.Option(help=f"The architecture: {', '.join(_MODELS)}.")] = "qwen3-8b",
    config: Annotated[Any, typer.Option(parser=_json_object, help="JSON: changes to its config.")] = "{}",
    recipe: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: nvfp4_w4a16, fp8_w8a8.")
    ] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1, 16, 64.")] = None,
    new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 1000,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    engine: Annotated[
        Any, typer.Option(parser=_json_object, help="JSON: arguments for both engines.")
    ] = "{}",
    out: Annotated[Path, typer.Option(help="The folder for serving.json.")] = Path("bench-results"),
) -> None:
    """Time vLLM with --quantization lowprec and without, on a model with random weights."""
    recipes = recipe or ["nvfp4_w4a16", "fp8_w8a8"]
    for name, known in [(model, list(_MODELS)), *((each, list(RECIPES)) for each in recipes)]:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is none of {', '.join(known)}.")
    os.environ.update(_ENVIRONMENT)
    work = Work(batch or [1, 16, 64], new_tokens, prompt_tokens, rounds, engine)
    machine = {name: metadata.version(name) for name in ("lowprec", "vllm", "torch")}
    machine["device"] = _in_a_process(torch.cuda.get_device_name) if torch.cuda.is_available() else "CPU"
    report: dict[str, Any] = {
        "machine": machine,
        "model": _MODELS[model] | config,
        **work._asdict(),
        "results": {},
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in recipes:
        with tempfile.TemporaryDirectory() as folder:
            _in_a_process(_write_checkpoint, report["model"], name, folder)
            measured = {
                rival: _in_a_process(_measure, folder, method, work) for rival, method in _RIVALS.items()
            }
        report["results"][name] = measured
        (out / "serving.json").write_text(json.dumps(report, indent=1))
    console = Console()
    console.print(", ".join(f"{name} {value}" for name, value in machine.items()), markup=False)
    console.print(*(_table(name, results) for name, results in report["results"].items()))


if __name__ == "__main__":
    typer.run(main)
