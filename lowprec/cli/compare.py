"""`lowprec compare`: the memory, quality and speed of a language model in each recipe or checkpoint."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.checkpoints.hub import folder_of
from lowprec.cli import models, output
from lowprec.errors import ArgumentError, UnsupportedError, suggest
from lowprec.evaluation import language_model, layer_errors, texts
from lowprec.formats.recipes import parse_recipe
from lowprec.ptq.convert import KV_CACHES

_DEFAULT_RECIPES = ("fp8_w8a8", "nvfp4_w4a16", "nvfp4_w4a4")
_ORIGINAL = "original"
_WEIGHTS_ALONE = "weight_only"


def _print_table(results: list[language_model.Result], title: str) -> None:
    headers = ("recipe", "weights MiB", "perplexity", "KL", "prefill tok/s", "decode tok/s", "backends")
    table = Table(*headers, title=title, box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for r in results:
        backends = ", ".join(sorted({name for names in r.backends.values() for name in names}))
        speeds = f"{r.prefill_tokens_per_second:.0f}", f"{r.decode_tokens_per_second:.1f}"
        table.add_row(
            r.label,
            f"{r.weight_bytes / output.MIB:.1f}",
            f"{r.perplexity:.2f}",
            f"{r.kl:.4f}",
            *speeds,
            backends,
        )
    output.console().print(table)
    for r in results:
        output.print_line(f"{r.label}: {r.sample!r}")


def _contenders(
    model: str, recipes: list[str], checkpoints: list[str], device: torch.device
) -> dict[str, Callable[[], Any]]:
    """The first is what the others are measured against. Loading each anew keeps one model in memory."""

    def quantized(recipe: str) -> Any:
        network = lowprec.quantize_model(models.original(model, device), recipe)
        models.check_quantized(network, model, recipe)
        return network

    if clashes := set(checkpoints) & {_ORIGINAL, _WEIGHTS_ALONE, *recipes}:
        raise ArgumentError(
            f"--checkpoint {min(clashes)} has the name of another row; write ./{min(clashes)}."
        )
    # A wrong name should not wait until the others are measured.
    stored: dict[str, Any] = {name: partial(lowprec.load, folder_of(name), device) for name in checkpoints}
    if not models.is_quantized(model):
        models.config_of(model)
        recipes = recipes or ([] if checkpoints else list(_DEFAULT_RECIPES))
        return (
            {_ORIGINAL: partial(models.original, model, device)}
            | {name: partial(quantized, name) for name in recipes}
            | stored
        )
    if recipes:
        raise ArgumentError(
            f"{model} is already quantized; for --recipe, give the original and --checkpoint {model}."
        )
    whole = partial(lowprec.load, model, device)
    return {_WEIGHTS_ALONE: partial(whole, weight_only=True), model: whole} | stored


def _check_plot(path: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UnsupportedError("--plot needs matplotlib; install lowprec's plot extra.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ArgumentError(f"--plot {path} must be a .png, .svg or .pdf file in a folder that exists.")


def compare(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal language model: its name or folder.")],
    recipe: Annotated[list[str] | None, typer.Option(help="A recipe to try; repeatable.")] = None,
    checkpoint: Annotated[
        list[str] | None, typer.Option(help="A quantized MODEL to try; repeatable.")
    ] = None,
    kv: Annotated[str | None, typer.Option(help="Also run each with this KV cache: fp8.")] = None,
    text: Annotated[Path | None, typer.Option(help="The text to score. Default: a built-in essay.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Score no more tokens than this.")] = 4096,
    plot: Annotated[Path | None, typer.Option(help="Draw each layer's error in this image.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run a model unquantized and in each recipe or checkpoint, and show what each saves and costs."""
    for name in recipe or ():
        parse_recipe(name)
    if kv not in (None, *KV_CACHES):
        raise ArgumentError(f"Unknown --kv {kv!r}: {suggest(kv, KV_CACHES)}")
    if plot is not None:
        _check_plot(plot)
    lowprec.settings()  # a bad flag should not wait for a download
    content = texts.read_text(text, max_tokens)
    device = models.default_device()
    results: list[language_model.Result] = []
    errors: dict[str, dict[str, float]] = {}

    with torch.no_grad(), redirect_stdout(sys.stderr):
        contenders = _contenders(model, recipe or [], checkpoint or [], device)
        tokenizer = models.tokenizer_of(model)
        for name, get in contenders.items():
            network = get()
            if not results:
                windows = texts.windows(content, tokenizer, network.config, max_tokens, device)
                original = language_model.original_logits(network, windows)
                recording = layer_errors.record(network, windows[0]) if plot else {}
            for cache in dict.fromkeys((None, kv)):
                results.append(language_model.measure(name, network, tokenizer, windows, original, cache))
            if plot and name != results[0].recipe:
                errors[name] = layer_errors.errors(network, recording)
            del network

    tokens = sum(len(window) for window in windows)
    if json:
        rows = [asdict(result) for result in results]
        extra = {"layer_errors": errors} if plot else {}
        output.print_json({"model": model, "device": device.type, "tokens": tokens, "results": rows} | extra)
    else:
        _print_table(results, f"{model} on {device}, {tokens} tokens")
    if plot is not None:
        layer_errors.plot(errors, model, plot)
