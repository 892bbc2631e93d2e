"""`generate` with `fp8_cache`, beside transformers' own 16-bit caches: eager, and compiled."""

import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lowprec.bench.results import BF16, OURS, Comparison, checked_error
from lowprec.bench.timing import medians_in_turns
from lowprec.envconfig.state import override
from lowprec.kv_cache.generation import fp8_cache

FORMS = ("eager", "compiled")
# Long enough that attention is split and merged, as in most real use.
_PROMPT_TOKENS = 512
_NEW_TOKENS = 64
_EIGHT_LAYERS_OF_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# The result is rounded again by the output projection.
_PROJECTION_ERROR = 5e-3


def _as_option(model: Any, cache: Any) -> dict[str, Any]:
    """transformers renames the argument."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def _first_attention(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    """The first layer's, for a prefill and a decode step. Its cache has the same bytes on every backend."""
    results = []
    option = _as_option(model, fp8_cache(model))
    attention = model.model.layers[0].self_attn
    with attention.register_forward_hook(lambda module, arguments, result: results.append(result[0])):
        model(prompt[:, :-1], **option)
        model(prompt[:, -1:], **option)
    return torch.cat(results, 1)


def _microseconds(model: Any, prompt: torch.Tensor, new_tokens: int, new_cache: Callable[[], Any]) -> float:
    """For each new token. Fetching the text waits for the GPU."""
    options = {
        "min_new_tokens": new_tokens,
        "max_new_tokens": new_tokens,
        "do_sample": False,
        "pad_token_id": 0,
    }
    mask = torch.ones_like(prompt)
    start = time.perf_counter()
    model.generate(prompt, attention_mask=mask, **options, **_as_option(model, new_cache())).cpu()
    return 1e6 * (time.perf_counter() - start) / new_tokens


def _emptied(cache: Any) -> Any:
    cache.reset()
    return cache


def compare(model: Any, form: str, prompt: torch.Tensor, new_tokens: int) -> Comparison:
    from transformers import DynamicCache, StaticCache

    case = f"{form} generate with fp8_cache"
    with override(lowprec_backend="reference"):
        expected = _first_attention(model, prompt).double()
    error = checked_error(OURS, case, _first_attention(model, prompt), expected, _PROJECTION_ERROR)
    length = prompt.shape[1] + new_tokens
    caches: dict[str, Callable[[], Any]]
    if form == "eager":
        caches = {OURS: partial(fp8_cache, model), BF16: partial(DynamicCache, config=model.config)}
    else:
        static = StaticCache(model.config, max_cache_len=length)
        caches = {OURS: partial(_emptied, fp8_cache(model, length)), BF16: partial(_emptied, static)}
    times = medians_in_turns(partial(_microseconds, model, prompt, new_tokens), caches)
    return Comparison(case, (case,), None, times, error)


def comparisons() -> Iterator[Comparison]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**_EIGHT_LAYERS_OF_LLAMA_3_8B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, _PROMPT_TOKENS))
    for form in FORMS:
        yield compare(model, form, prompt, _NEW_TOKENS)
