"""`lowprec compare`: what each recipe or checkpoint saves and costs, by a measure that suits the model."""

import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.checkpoints.hub import folder_of
from lowprec.cli import models, output
from lowprec.errors import ArgumentError, UnsupportedError, suggest
from lowprec.evaluation import comparison, inputs, language_model, layer_errors, report, texts
from lowprec.evaluation.report import Report
from lowprec.formats.recipes import parse_recipe
from lowprec.ptq.convert import KV_CACHES

_DEFAULT_RECIPES = ("fp8_w8a8", "nvfp4_w4a16", "nvfp4_w4a4")
_ORIGINAL = "original"
_WEIGHTS_ALONE = "weight_only"
_OPTION = "--inputs"
Contenders = dict[str, Callable[[], Any]]


class _Findings(NamedTuple):
    unit: str
    size: int  # of the inputs, in that unit
    rows: list[dict[str, Any]]
    layer_errors: dict[str, dict[str, float]]
    print_table: Callable[[str], None]  # it takes the title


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


def _contenders(model: str, recipes: list[str], checkpoints: list[str], device: torch.device) -> Contenders:
    """The first is what the others are measured against. Each is loaded anew."""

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


def _compare_language_models(
    model: str, contenders: Contenders, content: str, max_tokens: int, kv: str | None, for_plot: bool
) -> _Findings:
    """One model is in memory at a time."""
    device = models.default_device()
    results: list[language_model.Result] = []
    errors = {}
    tokenizer = models.tokenizer_of(model)
    for name, get in contenders.items():
        network = get()
        if not results:
            windows = texts.windows(content, tokenizer, network.config, max_tokens, device)
            original = language_model.original_logits(network, windows)
            recording = layer_errors.record(network, windows[0])
        for cache in dict.fromkeys((None, kv)):
            results.append(language_model.measure(name, network, tokenizer, windows, original, cache))
        if name != results[0].recipe:
            errors[name] = layer_errors.errors(network, recording, for_plot)
        del network
    rows = [asdict(result) for result in results]
    return _Findings("tokens", sum(map(len, windows)), rows, errors, partial(_print_table, results))


def _print_reports(reports: dict[str, Report], rows: list[dict[str, Any]], title: str) -> None:
    headers = next(iter(reports.values())).measures()
    table = Table("recipe", "weights MiB", *headers, title=title, box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for row in rows:
        measures = reports[row["recipe"]].measures() if row["recipe"] in reports else {}
        table.add_row(row["recipe"], f"{row['weight_bytes'] / output.MIB:.1f}", *measures.values())
    output.console().print(table)


def _compare_others(model: str, contenders: Contenders, kind: str, examples: list[Any]) -> _Findings:
    processor = models.processor_of(model, kind)
    (first, get_original), *others = contenders.items()
    original = get_original()
    batches = inputs.batches(kind, examples, processor, original)
    reports = {}
    rows: list[dict[str, Any]] = [{"recipe": first, "weight_bytes": language_model.weight_bytes(original)}]
    for name, get in others:
        network = get()
        found = reports[name] = comparison.compare(original, network, batches)
        if math.inf in (found.error, found.kl):
            raise UnsupportedError(f"The model's output as {name} holds Inf, so it cannot be scored.")
        measures = {"error": found.error, "kl": found.kl, "agreement": found.agreement}
        rows.append({"recipe": name, "weight_bytes": language_model.weight_bytes(network)} | measures)
        del network
    errors = {name: found.layers for name, found in reports.items()}
    return _Findings("inputs", len(examples), rows, errors, partial(_print_reports, reports, rows))


def compare(
    model: Annotated[str, typer.Argument(help="A Hugging Face model: its name or folder.")],
    recipe: Annotated[list[str] | None, typer.Option(help="A recipe to try; repeatable.")] = None,
    checkpoint: Annotated[
        list[str] | None, typer.Option(help="A quantized MODEL to try; repeatable.")
    ] = None,
    kv: Annotated[str | None, typer.Option(help="Also run each with this KV cache: fp8.")] = None,
    text: Annotated[
        Path | None,
        typer.Option("--text", "--inputs", help="A file or folder of inputs. Default: a built-in essay."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Score no more tokens than this.")] = 4096,
    plot: Annotated[Path | None, typer.Option(help="Draw each layer's error in this image.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    max_inputs: Annotated[int, typer.Option(min=1, help="The most lines, images or recordings.")] = 256,
) -> None:
    """Run a model unquantized and in each recipe or checkpoint, and show what each saves and costs."""
    for name in recipe or ():
        parse_recipe(name)
    if kv not in (None, *KV_CACHES):
        raise ArgumentError(f"Unknown --kv {kv!r}: {suggest(kv, KV_CACHES)}")
    if plot is not None:
        report.check_plot(plot, "--plot")
    lowprec.settings()  # a bad flag should not wait for a download
    texts.check_exists(text, _OPTION)
    device = models.default_device()

    with torch.no_grad(), redirect_stdout(sys.stderr):
        contenders = _contenders(model, recipe or [], checkpoint or [], device)
        kind = models.input_kind(model)
        if kind is None:
            content = texts.read_text(text, max_tokens, _OPTION)
            found = _compare_language_models(model, contenders, content, max_tokens, kv, plot is not None)
        elif kv:
            raise ArgumentError(f"--kv needs a causal language model, and {model} is not one.")
        else:
            found = _compare_others(model, contenders, kind, inputs.examples(kind, text, max_inputs, _OPTION))

    if json:
        facts = {"model": model, "device": device.type, found.unit: found.size, "results": found.rows}
        output.print_json(facts | ({"layer_errors": found.layer_errors} if found.layer_errors else {}))
    else:
        found.print_table(f"{model} on {device}, {found.size} {found.unit}")
        for name, layers in found.layer_errors.items():
            output.console().print(report.layer_table(layers, name))
    if plot is not None:
        report.plot(found.layer_errors, model, plot)
