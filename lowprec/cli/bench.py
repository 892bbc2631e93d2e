"""`lowprec bench`."""

import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from lowprec.bench import cases, report
from lowprec.cli import output
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import NVFP4_BLOCK
from lowprec.recipes import RECIPES, parse_recipe


def _parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*[xX,]\s*([1-9]\d*)\s*", text)
    if match is None or int(match[2]) % NVFP4_BLOCK:
        raise ArgumentError(
            f"--shape {text!r} must be NxK with K a multiple of {NVFP4_BLOCK}, as in 4096x14336."
        )
    return int(match[1]), int(match[2])


def bench(
    recipe: Annotated[
        list[str] | None, typer.Option(help="A recipe to time; repeatable. Default: all.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="A weight's NxK; repeatable. Default: Llama-3-8B's.")
    ] = None,
    rows: Annotated[list[int] | None, typer.Option(min=1, help="A row count; repeatable.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for bench.txt, .json and .png.")] = Path(
        "bench-results"
    ),
) -> None:
    """Time lowprec beside a device copy, bf16, torch's FP8 and, if installed, Humming."""
    recipes = list(dict.fromkeys(recipe or RECIPES))
    for name in recipes:
        parse_recipe(name)
    shapes = [_parse_shape(text) for text in shape] if shape else cases.SHAPES
    if not torch.cuda.is_available():
        raise UnsupportedError("bench needs a GPU, and torch finds none.")
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with torch.no_grad(), output.progress() as progress:
        quantizers = list(progress.track(cases.quantizers(), len(cases.QUANTIZERS), description="Quantize"))
        layers = progress.track(
            [(name, *size) for name in recipes for size in shapes], description="Products"
        )
        products = [result for layer in layers for result in cases.products(*layer, rows or cases.ROWS)]

    gpu = torch.cuda.get_device_name()
    results = report.as_json({"gpu": gpu, **output.versions()}, quantizers, products)
    (out / "bench.json").write_text(json.dumps(results, indent=1))
    console = output.console()
    console.record = True
    console.print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))
    console.print(*report.tables(quantizers, products))
    console.save_text(str(out / "bench.txt"))
    if importlib.util.find_spec("matplotlib"):
        report.plot(products, f"{gpu}: geometric mean over the shapes", out / "bench.png")
    else:
        print("No plot was drawn: install the plot extra, which brings matplotlib.", file=sys.stderr)
