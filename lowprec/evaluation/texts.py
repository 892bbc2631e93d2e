"""A text file or folder, as windows of tokens. Reading and tokenizing it cost what `max_tokens` needs."""

import sys
from functools import partial
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.evaluation import language_model

SUFFIXES = (".txt", ".md", ".rst")
_CHUNK = 2**16
# Prose has about 4 characters a token.
_MAX_CHARACTERS_PER_TOKEN = 64
# A cut changes the tokens just before it.
_SPARE_TOKENS = 64


def check_exists(path: Path | None, option: str) -> None:
    if path is not None and not path.exists():
        raise ArgumentError(f"Cannot read {option} {path}: there is no such file or folder.")


def files_in(folder: Path, suffixes: tuple[str, ...], option: str) -> list[Path]:
    """At any depth, in order. Hidden files, such as those that macOS adds, are left out."""
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and file.is_file()
    )
    if not files:
        raise ArgumentError(f"{option} {folder} has no file that ends in {', '.join(suffixes)}.")
    return files


def _read_folder(folder: Path, max_tokens: int, option: str) -> str:
    parts = []
    left = (max_tokens + _SPARE_TOKENS) * _MAX_CHARACTERS_PER_TOKEN
    for file in files_in(folder, SUFFIXES, option):
        parts.append(read_text(file, max_tokens, option))
        left -= len(parts[-1])
        if left <= 0:
            break
    return "\n\n".join(parts)


def read_text(path: Path | None, max_tokens: int, option: str = "--text") -> str:
    """The start of a UTF-8 text, the same with a byte-order mark, CRLF, or blank lines around it."""
    if path is not None and path.is_dir():
        return _read_folder(path, max_tokens, option)
    chunks = max_tokens * _MAX_CHARACTERS_PER_TOKEN // _CHUNK + 2
    try:
        with (path or resources.files(__package__) / "sample.txt").open(encoding="utf-8-sig") as file:
            text = "".join(islice(iter(partial(file.read, _CHUNK), ""), chunks)).strip()
    except OSError as error:
        raise ArgumentError(f"Cannot read {option} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ArgumentError(f"{option} {path} is not UTF-8 text; save it as UTF-8.")
    if not text:
        raise ArgumentError(f"{option} {path} is empty.")
    return text


def _first_tokens(text: str, tokenizer: Any, count: int) -> list[int]:
    """At least `count` tokens, if the text has them."""
    length = 2 * count
    while True:
        tokens = tokenizer(text[:length])["input_ids"]
        if len(tokens) >= count or length >= len(text):
            return tokens
        length *= 2


def windows(
    text: str, tokenizer: Any, config: Any, max_tokens: int, device: torch.device
) -> list[torch.Tensor]:
    ids = _first_tokens(text, tokenizer, max_tokens + _SPARE_TOKENS)
    if len(ids) < 2:
        raise ArgumentError(f"The text has {len(ids)} tokens, and 2 are needed; check it and the tokenizer.")
    if len(ids) > max_tokens:
        print(f"Using the text's first {max_tokens} tokens; see --max-tokens.", file=sys.stderr)
    tokens = torch.tensor(ids[:max_tokens], dtype=torch.int64, device=device)
    if tokens.max() >= (vocabulary := config.get_text_config().vocab_size):
        raise ArgumentError(f"The tokenizer gives token {int(tokens.max())}, but the model has {vocabulary}.")
    size = language_model.context_length(config)
    return [window for window in tokens.split(size) if len(window) > 1]
