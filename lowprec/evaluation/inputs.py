"""A file or a folder of texts, images or recordings, as batches for a transformers model."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.evaluation import language_model, texts

TEXT, IMAGE, AUDIO = "text", "image", "audio"
# By a model's `main_input_name`.
KINDS = {"input_ids": TEXT, "pixel_values": IMAGE, "input_features": AUDIO, "input_values": AUDIO}
_SUFFIXES = {
    IMAGE: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    AUDIO: (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"),
}
_TEXTS_A_BATCH = 16
_MAX_SECONDS = 30
_DECODED_TOKENS = 32


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(f"Images and recordings need {name}; install lowprec's media extra.") from None


def _evenly(examples: list[Any], count: int) -> list[Any]:
    """Not the first ones, since a folder is often sorted by class."""
    if len(examples) <= count:
        return examples
    print(f"Using {count} of {len(examples)} inputs; see --max-inputs.", file=sys.stderr)
    return [examples[index * len(examples) // count] for index in range(count)]


def examples(kind: str, path: Path | None, count: int, option: str) -> list[Any]:
    """Texts, which are a file's lines or a folder's files; or else the paths of images or recordings."""
    if kind != TEXT:
        if path is None:
            raise ArgumentError(f"This model needs {option}, with a file or a folder of its {kind} inputs.")
        return _evenly(texts.files_in(path, _SUFFIXES[kind], option) if path.is_dir() else [path], count)
    if path is not None and path.is_dir():
        files = _evenly(texts.files_in(path, texts.SUFFIXES, option), count)
        return [texts.read_text(file, language_model.WINDOW, option) for file in files]
    content = texts.read_text(path, count * language_model.WINDOW, option)
    lines = content.split("\n") if path else re.split(r"(?<=\.)\s+", content)
    return _evenly(list(dict.fromkeys(line.strip() for line in lines if line.strip())), count)


def _from_image(path: Path, processor: Any) -> Any:
    images, image_ops = _library("PIL.Image"), _library("PIL.ImageOps")
    try:
        with images.open(path) as image:
            pixels = image_ops.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise ArgumentError(f"Cannot read {path} as an image: {error}") from None
    return processor(images=pixels, return_tensors="pt")


def _from_recording(path: Path, processor: Any) -> Any:
    soundfile, soxr = _library("soundfile"), _library("soxr")
    try:
        with soundfile.SoundFile(path) as file:
            samples = file.read(_MAX_SECONDS * file.samplerate, "float32", always_2d=True).mean(1)
    except soundfile.SoundFileError as error:
        raise ArgumentError(f"Cannot read {path} as a recording: {error}") from None
    if not len(samples):
        raise ArgumentError(f"{path} holds no sound.")
    rate = processor.sampling_rate
    return processor(soxr.resample(samples, file.samplerate, rate), sampling_rate=rate, return_tensors="pt")


def _from_texts(lines: list[str], tokenizer: Any, model: Any) -> list[Any]:
    can_pad = None not in (tokenizer.pad_token_id, getattr(model.config, "pad_token_id", None))
    size = _TEXTS_A_BATCH if can_pad and not model.can_generate() else 1
    length = min(tokenizer.model_max_length, language_model.context_length(model.config))
    options = {"padding": size > 1, "truncation": True, "max_length": length, "return_tensors": "pt"}
    return [tokenizer(lines[first : first + size], **options) for first in range(0, len(lines), size)]


def _with_own_answer(model: Any, batch: dict[str, Any], index: int) -> dict[str, Any]:
    """A decoder is scored on what the original writes."""
    options = {"max_new_tokens": _DECODED_TOKENS, "do_sample": False, "num_beams": 1}
    try:
        written = model.generate(**batch, **options, return_dict_in_generate=True).sequences
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentError(f"The model cannot run batch {index}: {error!r}") from error
    return batch | {"decoder_input_ids": written[:, :-1]}


def batches(kind: str, given: list[Any], processor: Any, model: Any) -> list[dict[str, Any]]:
    """`given` is from `examples`, and `processor` is the model's tokenizer or its like."""
    if kind == TEXT:
        encoded = _from_texts(given, processor, model)
    else:
        encoded = [(_from_image if kind == IMAGE else _from_recording)(path, processor) for path in given]
    found = [
        {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in each.items()
            if isinstance(value, torch.Tensor)
        }
        for each in encoded
    ]
    if model.can_generate():
        return [_with_own_answer(model, batch, index) for index, batch in enumerate(found)]
    return found
