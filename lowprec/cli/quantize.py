"""`lowprec quantize`: from a model's name or folder to a quantized checkpoint."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import lowprec
from lowprec.checkpoints import carry_over
from lowprec.checkpoints.files import weight_files
from lowprec.checkpoints.loading import usable_device
from lowprec.checkpoints.staging import checked_target
from lowprec.cli import models, output
from lowprec.errors import ArgumentError
from lowprec.evaluation import inputs, texts
from lowprec.formats.recipes import RECIPES, parse_recipe
from lowprec.nn.embedding import table_format
from lowprec.nn.selection import DEFAULT_SKIP
from lowprec.ptq import budget, convert, own_text

_OPTION = "--calibration"


def _recipes(given: list[str], bits: float | None, is_calibrated: bool) -> list[str]:
    if bits is not None:
        budget.check_bits(bits)
    elif len(given) != 1:
        raise ArgumentError("Give one --recipe, or --bits to choose among several.")
    for recipe in given:
        activations = parse_recipe(recipe).activations
        if activations and activations.spec.has_global_scale and not is_calibrated:
            raise ArgumentError(
                f"{recipe} needs --calibration, with a text or 'self': other readers misread it without "
                "static scales."
            )
    return given or list(budget.DEFAULT_RECIPES)


def _source(
    model: str, path: Path | None, max_tokens: int, max_inputs: int, device: torch.device
) -> Callable[[Any], list[Any]]:
    """What makes the batches for the loaded model. A bad input should not wait for its weights."""
    kind = models.input_kind(model)
    if path is None:
        if kind is not None:
            raise ArgumentError(
                f"{model} cannot generate its own calibration text; give {_OPTION} a file or a folder."
            )
        return lambda network: own_text.own_text(network, min(max_tokens, own_text.TOKENS))
    if kind is None:
        text = texts.read_text(path, max_tokens, _OPTION)
        windows = texts.windows(text, models.tokenizer_of(model), models.config_of(model), max_tokens, device)
        return lambda network: [window[None] for window in windows]
    examples = inputs.examples(kind, path, max_inputs, _OPTION)
    processor = models.processor_of(model, kind)
    return lambda network: inputs.batches(kind, examples, processor, network)


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face model: its name or folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    recipe: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(RECIPES)}. Repeatable with --bits.")
    ] = None,
    method: Annotated[str, typer.Option(help="nearest, search, gptq or refine.")] = "search",
    calibration: Annotated[
        str | None,
        typer.Option(help="A file or folder of inputs, or 'self' for a language model's own text."),
    ] = None,
    kv: Annotated[str | None, typer.Option(help="Declare this KV cache, with static scales: fp8.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Calibrate on no more tokens than this.")] = 32768,
    skip: Annotated[
        list[str] | None, typer.Option(help="A layer to leave, beside lm_head; repeatable.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: the GPU, if there is one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint in OUT.")] = False,
    bits: Annotated[float | None, typer.Option(help="Mix recipes, at this mean of bits a weight.")] = None,
    max_inputs: Annotated[int, typer.Option(min=1, help="The most lines, images or recordings.")] = 256,
    embeddings: Annotated[
        str | None, typer.Option(help="A format for the embedding, such as fp8_token.")
    ] = None,
) -> None:
    """Quantize a model, and save it in the compressed-tensors format."""
    is_calibrated = calibration is not None
    recipes = _recipes(recipe or [], bits, is_calibrated)
    convert.check_method(method, is_calibrated)
    convert.check_kv_cache(kv, is_calibrated)
    if embeddings is not None:
        table_format(embeddings)
    target = checked_target(out, overwrite)
    lowprec.settings()  # a bad flag should not wait for a download
    place = models.default_device() if device is None else usable_device(device)
    path = None if calibration is None or own_text.is_self(calibration) else Path(calibration)
    texts.check_exists(path, _OPTION)

    with torch.no_grad(), redirect_stdout(sys.stderr):
        if models.is_quantized(model):
            raise ArgumentError(f"{model} is already quantized; start from the original model.")
        if is_calibrated or bits:
            source = cache(_source(model, path, max_tokens, max_inputs, place))
        network = models.original(model, place, to_save=True)
        carry_over.source_of(network)  # a failed download should not wait for the quantization

        def batches() -> Iterator[Any]:
            """Made once, and only when the other arguments have passed their checks."""
            yield from source(network)

        skipped = (*DEFAULT_SKIP, *models.other_towers(network), *(skip or ()))
        chosen = budget.choose_recipes(network, batches(), bits, recipes, skipped) if bits else recipes[0]
        given = batches() if is_calibrated else None
        lowprec.quantize_model(network, chosen, skipped, method, given, kv, embeddings)
        models.check_quantized(network, model, recipes[0])
        lowprec.save(network, out, overwrite=overwrite)
    if not isinstance(chosen, str):
        counts = Counter(chosen.values()).most_common()
        output.print_line("Chose", ", ".join(f"{name} for {count} layers" for name, count in counts) + ".")
    size = sum(file.stat().st_size for file in weight_files(target))
    output.print_line(f"Wrote {out}: {size / output.MIB:.1f} MiB of weights.")
