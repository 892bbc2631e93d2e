"""The calibration text that a language model writes for itself, for `calibration="self"` and `refine`."""

from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import ceil_div
from lowprec.log import log
from lowprec.ptq.calibration import Batch, evaluating
from lowprec.ptq.outputs import with_progress

SELF = "self"
TOKENS = 8192
_LENGTH = 256
_SEQUENCES_AT_ONCE = 16
_SEQUENCES_A_BATCH = 2
_PROMPT_LENGTH = 2
# The model's own distribution, whatever its generation config prefers. Variety is what calibration needs.
_PLAIN_SAMPLING = {
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "use_cache": True,
    "pad_token_id": 0,
}


def is_self(batches: object) -> bool:
    return isinstance(batches, str) and batches == SELF


def _can_write(model: Any) -> bool:
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return can_generate and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def check_can_write(model: Any) -> None:
    if not _can_write(model):
        raise ArgumentError(
            f"Calibration {SELF!r} needs a causal language model, and a {type(model).__name__} cannot "
            "generate text from nothing; give it some of your inputs."
        )


def _prompts(config: Any, count: int) -> torch.Tensor:
    """Random tokens set each text off on another subject. Not all tokenizers begin a text with BOS."""
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(config.vocab_size, (count, _PROMPT_LENGTH), generator=generator, device="cpu")
    first = getattr(config, "bos_token_id", None)
    if isinstance(first, int) and 0 <= first < config.vocab_size:
        prompts[::2, 0] = first
    return prompts


def _continued(model: Any, prompts: torch.Tensor, length: int) -> torch.Tensor:
    count = length - _PROMPT_LENGTH
    options = _PLAIN_SAMPLING | {"min_new_tokens": count, "max_new_tokens": count}
    try:
        return model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentError(f"The model cannot write its calibration text: {error!r}") from error


def own_text(model: Any, tokens: int = TOKENS) -> list[Batch]:
    """Batches with about this many tokens in all. The seed is fixed, and torch's own is left as it was."""
    check_can_write(model)
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 0
    length = max(min(_LENGTH, tokens, context if context > 0 else _LENGTH), _PROMPT_LENGTH + 1)
    device = next(model.parameters()).device
    prompts = _prompts(config, ceil_div(tokens, length)).to(device)
    gpus = [device] if device.type == "cuda" else []
    with evaluating(model), torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[gpu.index] for gpu in gpus),
        ):
            generator.manual_seed(0)
        groups = with_progress(prompts.split(_SEQUENCES_AT_ONCE), "Writing a calibration text")
        texts = [_continued(model, group, length) for group in groups]
    parts = (part for group in texts for part in group.split(_SEQUENCES_A_BATCH))
    return [Batch((part,), {}, None, is_own_text=True) for part in parts]


def _token_count(batch: Batch) -> int:
    ids = batch.args[0] if batch.args else batch.kwargs.get("input_ids")
    return len(batch.real_rows(ids[..., None])) if isinstance(ids, torch.Tensor) and ids.numel() else 0


def with_own_text(model: Any, batches: list[Batch]) -> list[Batch]:
    """`batches` and, if the model can write, as many tokens again of its own text, up to `TOKENS`.

    A fit to one kind of text alone does badly on the others, and the model writes many kinds.
    """
    if not _can_write(model) or any(batch.is_own_text for batch in batches):
        return batches
    tokens = min(sum(map(_token_count, batches)), TOKENS)
    try:
        return batches + own_text(model, tokens) if tokens else batches
    except ArgumentError as error:
        log.warning("refine uses only the batches that it was given. %s", error)
        return batches
