"""`lowprec quantize`: from a model's name or folder to a quantized checkpoint."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import torch
import typer

import lowprec
from lowprec.checkpoints import carry_over
from lowprec.checkpoints.files import weight_files
from lowprec.checkpoints.loading import usable_device
from lowprec.checkpoints.staging import checked_target
from lowprec.cli import models, output
from lowprec.errors import ArgumentError
from lowprec.evaluation import texts
from lowprec.formats.recipes import RECIPES, parse_recipe
from lowprec.nn.selection import DEFAULT_SKIP
from lowprec.ptq import convert


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face model: its name or folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    recipe: Annotated[str, typer.Option(help=f"One of {', '.join(RECIPES)}.")],
    method: Annotated[str, typer.Option(help="nearest, search or gptq.")] = "search",
    calibration: Annotated[Path | None, typer.Option(help="A text, for gptq and for static scales.")] = None,
    kv: Annotated[str | None, typer.Option(help="Declare this KV cache, with static scales: fp8.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Calibrate on no more tokens than this.")] = 32768,
    skip: Annotated[
        list[str] | None, typer.Option(help="A layer to leave, beside lm_head; repeatable.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: the GPU, if there is one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint in OUT.")] = False,
) -> None:
    """Quantize a model, and save it in the compressed-tensors format."""
    activations = parse_recipe(recipe).activations
    convert.check_method(method, calibration is not None)
    convert.check_kv_cache(kv, calibration is not None)
    if activations and activations.spec.has_global_scale and calibration is None:
        raise ArgumentError(f"{recipe} needs --calibration: other readers misread it without static scales.")
    target = checked_target(out, overwrite)
    lowprec.settings()  # a bad flag should not wait for a download
    place = models.default_device() if device is None else usable_device(device)
    text = None if calibration is None else texts.read_text(calibration, max_tokens, "--calibration")

    with torch.no_grad(), redirect_stdout(sys.stderr):
        if models.is_quantized(model):
            raise ArgumentError(f"{model} is already quantized; start from the original model.")
        batches = None
        if text:
            config = models.config_of(model)
            windows = texts.windows(text, models.tokenizer_of(model), config, max_tokens, place)
            batches = [window[None] for window in windows]
        network = models.original(model, place, to_save=True)
        carry_over.source_of(network)  # a failed download should not wait for the quantization
        skipped = (*DEFAULT_SKIP, *models.other_towers(network), *(skip or ()))
        lowprec.quantize_model(network, recipe, skipped, method, batches, kv)
        models.check_quantized(network, model, recipe)
        lowprec.save(network, out, overwrite=overwrite)
    size = sum(file.stat().st_size for file in weight_files(target))
    output.print_line(f"Wrote {out}: {size / output.MIB:.1f} MiB of weights.")
