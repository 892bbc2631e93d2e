"""`lowprec quantize`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import torch
import typer

import lowprec
from lowprec.checkpoints.staging import checked_target
from lowprec.cli import models, output
from lowprec.errors import ArgumentError
from lowprec.evaluation import texts
from lowprec.formats.recipes import RECIPES, parse_recipe
from lowprec.nn.selection import DEFAULT_SKIP
from lowprec.platform import parse_device
from lowprec.ptq import convert


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal language model: its name or folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    recipe: Annotated[str, typer.Option(help=f"One of {', '.join(RECIPES)}.")],
    method: Annotated[str, typer.Option(help="nearest, search or gptq.")] = "search",
    calibration: Annotated[Path | None, typer.Option(help="A text, for gptq and for static scales.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Calibrate on no more tokens than this.")] = 32768,
    skip: Annotated[
        list[str] | None, typer.Option(help="A layer to leave, beside lm_head; repeatable.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: the GPU, if there is one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Quantize a model, and save it in the compressed-tensors format."""
    parse_recipe(recipe)
    convert.check_method(method, calibration is not None)
    target = checked_target(out, overwrite)
    if Path(model).is_dir() and Path(model).resolve().is_relative_to(target):
        raise ArgumentError(f"Writing {out} would destroy the original {model}; name another folder.")
    lowprec.settings()  # a bad flag should not wait for a download
    place = models.default_device() if device is None else parse_device(device)
    text = None if calibration is None else texts.read_text(calibration, max_tokens, "--calibration")

    with torch.no_grad(), redirect_stdout(sys.stderr):
        if models.is_quantized(model):
            raise ArgumentError(f"{model} is already quantized; start from the original model.")
        config = models.config_of(model)
        tokenizer = models.tokenizer_of(model) if text or models.has_tokenizer(model) else None
        windows = text and texts.windows(text, tokenizer, config, max_tokens, place)
        network = models.original(model, place)
        batches = [window[None] for window in windows] if windows else None
        lowprec.quantize_model(network, recipe, (*DEFAULT_SKIP, *(skip or ())), method, batches)
        models.check_quantized(network, model, recipe)
        lowprec.save(network, out, overwrite=overwrite, tokenizer=tokenizer)
    output.print_line(
        f"Wrote {out}: {sum(file.stat().st_size for file in target.iterdir()) / output.MIB:.1f} MiB."
    )
