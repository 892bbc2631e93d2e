"""A text file, as windows of tokens."""

import codecs
import sys
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.evaluation import language_model

_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path | None, option: str = "--text") -> str:
    """The text, the same however it was saved: with a byte-order mark, CRLF, or blank lines around it."""
    try:
        raw = (path or resources.files(__package__) / "sample.txt").read_bytes()
        text = raw.decode(
            next((name for name, marks in _MARKED_ENCODINGS.items() if raw.startswith(marks)), "utf-8-sig")
        )
    except OSError as error:
        raise ArgumentError(f"Cannot read {option} {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(
            f"{option} {path} is not UTF-8 at byte {error.start}; save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ArgumentError(f"{option} {path} holds NUL bytes; save it as UTF-8 text.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    if not text:
        raise ArgumentError(f"{option} {path} is empty.")
    return text


def windows(
    text: str, tokenizer: Any, config: Any, max_tokens: int, device: torch.device
) -> list[torch.Tensor]:
    tokens = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64, device=device)
    if len(tokens) < 2:
        raise ArgumentError(
            f"The text has {len(tokens)} tokens, and 2 are needed; check it and the tokenizer."
        )
    if len(tokens) > max_tokens:
        print(f"Using the first {max_tokens} of {len(tokens)} tokens; see --max-tokens.", file=sys.stderr)
    if tokens.max() >= (vocabulary := config.get_text_config().vocab_size):
        raise ArgumentError(f"The tokenizer gives token {int(tokens.max())}, but the model has {vocabulary}.")
    size = language_model.context_length(config)
    return [window for window in tokens[:max_tokens].split(size) if len(window) > 1]
