"""Measuring a causal language model against its unquantized self."""

import inspect
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from lowprec import ops
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.kv_cache.generation import fp8_cache
from lowprec.nn import Linear

PROMPT_TOKENS = 12
SAMPLE_TOKENS = 16
WINDOW = 512
_LARGEST_LOSS = math.log(sys.float_info.max)


@dataclass(frozen=True)
class Result:
    recipe: str
    kv: str | None
    weight_bytes: int
    perplexity: float
    kl: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    backends: dict[str, list[str]]
    sample: str

    @property
    def label(self) -> str:
        return f"{self.recipe}, {self.kv} KV" if self.kv else self.recipe


def context_length(config: Any) -> int:
    return min(WINDOW, getattr(config, "max_position_embeddings", None) or WINDOW)


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextmanager
def _watching_backends(model: torch.nn.Module) -> Iterator[dict[str, set[str]]]:
    """Collect the backends that the model's layers run on, by operation."""
    seen: dict[str, set[str]] = {}

    def note(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        x = inputs[0]
        choices = {"scaled_mm": ops.explain(ops.linear, x, layer.weight, layer.bias, layer.activations)}
        if layer.activations is not None:
            choices["quantize"] = ops.explain(ops.quantize, x, layer.activations)
        for operation, choice in choices.items():
            seen.setdefault(operation, set()).add(str(choice.backend))

    hooks = [m.register_forward_pre_hook(note) for m in model.modules() if isinstance(m, Linear)]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def _cache_options(model: Any, kv: str | None) -> dict[str, Any]:
    """transformers renames the argument, and lets an unknown one pass."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: fp8_cache(model), "use_cache": True} if kv else {}


def _logits(model: Any, window: torch.Tensor, kv: str | None = None) -> torch.Tensor:
    """The predictions for each token of the window but its first."""
    return model(window[None], **{"use_cache": False} | _cache_options(model, kv)).logits[0, :-1]


def _continue(model: Any, prompt: torch.Tensor, count: int, kv: str | None) -> torch.Tensor:
    """Greedy, and always `count` tokens, so that every model is timed on the same work."""
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    options |= _cache_options(model, kv)
    return model.generate(prompt[None], attention_mask=torch.ones_like(prompt)[None], **options)[0]


def original_logits(model: Any, windows: list[torch.Tensor]) -> list[torch.Tensor]:
    return [_logits(model, window).cpu() for window in windows]


def measure(
    name: str,
    model: Any,
    tokenizer: Any,
    windows: list[torch.Tensor],
    original: list[torch.Tensor],
    kv: str | None = None,
) -> Result:
    device = windows[0].device
    totals = {"loss": 0.0, "kl": 0.0}
    room = context_length(model.config) // 2
    prompt = windows[0][: min(PROMPT_TOKENS, room)]
    sample_tokens = min(SAMPLE_TOKENS, room)
    # The first calls compile kernels, so they are the ones that are watched and not timed.
    with _watching_backends(model) as backends:
        _continue(model, prompt, min(2, sample_tokens), kv)
        for window, expected in zip(windows, original, strict=True):
            ours = _logits(model, window, kv).float().log_softmax(-1)
            if ours.shape != expected.shape:
                raise ArgumentError(
                    f"{name} has {ours.shape[1]} tokens, and the original {expected.shape[1]}."
                )
            theirs = expected.to(device).float().log_softmax(-1)
            totals["loss"] += F.nll_loss(ours, window[1:], reduction="sum").item()
            totals["kl"] += (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0).sum().item()
    predicted = sum(len(window) - 1 for window in windows)
    if not (math.isfinite(totals["kl"]) and totals["loss"] / predicted < _LARGEST_LOSS):
        raise UnsupportedError(
            f"The model's output as {name} holds NaN, Inf or huge values, so it cannot be scored."
        )

    start = _now(device)
    _logits(model, windows[0], kv)
    middle = _now(device)
    sample = _continue(model, prompt, sample_tokens, kv)
    end = _now(device)
    return Result(
        recipe=name,
        kv=kv,
        weight_bytes=weight_bytes(model),
        perplexity=math.exp(totals["loss"] / predicted),
        kl=totals["kl"] / predicted,
        prefill_tokens_per_second=len(windows[0]) / (middle - start),
        decode_tokens_per_second=sample_tokens / (end - middle),
        backends={operation: sorted(names) for operation, names in backends.items()},
        sample=tokenizer.decode(sample, skip_special_tokens=True),
    )
