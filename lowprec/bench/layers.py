"""A whole model: a decode step under a CUDA graph, and eager `generate`."""

import copy
import importlib.util
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowprec.bench.results import BF16, OURS, Comparison, checked_error, gaussian
from lowprec.bench.timing import median_microseconds, medians_in_turns
from lowprec.envconfig.state import override
from lowprec.ops import explain
from lowprec.ptq.convert import quantize_model

RECIPES = ("nvfp4_w4a16", "fp8_w8a8")
_CONTEXT = 512
_PROMPT_TOKENS = 8
_NEW_TOKENS = 16
_MODEL_BYTES = 44 * 2**30
_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# Half of Qwen3-30B-A3B's 48 blocks, which with its quantized copy takes as much memory as Llama.
_QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}


def checked_layer(case: str, layer: torch.nn.Module, *inputs: torch.Tensor) -> tuple[str | None, float]:
    with override(lowprec_backend="reference"):
        expected = layer(*inputs).double()
    error = max(checked_error(OURS, case, layer(*inputs), expected) for _ in range(3))
    return explain(layer, *inputs).backend, error


def cannot_decode() -> str | None:
    if not importlib.util.find_spec("transformers"):
        return "it needs the models extra"
    torch.cuda.empty_cache()
    return (
        f"it needs {_MODEL_BYTES >> 30} GiB of free GPU memory"
        if torch.cuda.mem_get_info()[0] < _MODEL_BYTES
        else None
    )


def _decode_step(model: Any) -> Callable[[], torch.Tensor]:
    """One token over a static cache, which has room for all the replays."""
    from transformers import StaticCache

    token = torch.ones(1, 1, dtype=torch.int64, device="cuda")
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {name: StaticCache(model.config, max_cache_len=_CONTEXT), "position_ids": token}
    mask = torch.ones(1, 1, 1, _CONTEXT, dtype=torch.bool, device="cuda")
    return lambda: model(token, attention_mask=mask, use_cache=True, **options).logits.argmax(-1)


def _generate_microseconds(model: Any) -> float:
    """For each new token, as users call it: eager, and so bound by the host."""
    prompt = torch.ones(1, _PROMPT_TOKENS, dtype=torch.int64, device="cuda")
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompt, attention_mask=prompt, do_sample=False, pad_token_id=0, **lengths).cpu()
    return 1e6 * (time.perf_counter() - start) / _NEW_TOKENS


def decodes() -> Iterator[list[Comparison]]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("cuda"):
        original = AutoModelForCausalLM.from_config(LlamaConfig(**_LLAMA_3_8B), dtype=torch.bfloat16).eval()
    for recipe in RECIPES:
        case = f"Llama-3-8B decode, {recipe}"
        model = quantize_model(copy.deepcopy(original), recipe)
        layer = model.model.layers[-1].mlp.down_proj
        backend, error = checked_layer(case, layer, gaussian(1, layer.in_features))
        times = median_microseconds({OURS: [_decode_step(model)], BF16: [_decode_step(original)]})
        eager = f"Llama-3-8B eager generate, {recipe}"
        with override(lowprec_cuda_graphs=False):
            eager_times = medians_in_turns(_generate_microseconds, {OURS: model, BF16: original})
        yield [
            Comparison(case, (case,), backend, times, error),
            Comparison(eager, (eager,), backend, eager_times, error),
        ]


def expert_decodes() -> Iterator[Comparison]:
    """bf16 runs on `batched_mm`, which is what `generate` chooses to decode on a GPU."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    def built() -> Any:
        with torch.device("cuda"):
            return AutoModelForCausalLM.from_config(
                Qwen3MoeConfig(**_QWEN3_30B), dtype=torch.bfloat16, experts_implementation="batched_mm"
            ).eval()

    case = f"Qwen3-30B decode, {_QWEN3_30B['num_hidden_layers']} blocks, {RECIPES[0]}"
    model = quantize_model(built(), RECIPES[0], method="nearest")
    experts = model.model.layers[-1].mlp.experts
    weights, ids = gaussian(1, model.config.num_experts).softmax(-1).topk(model.config.num_experts_per_tok)
    backend, error = checked_layer(case, experts, gaussian(1, model.config.hidden_size), ids, weights)
    times = median_microseconds({OURS: [_decode_step(model)], BF16: [_decode_step(built())]})
    yield Comparison(case, (case,), backend, times, error)
