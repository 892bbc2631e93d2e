"""`lowprec bench`."""

import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from lowprec.bench import (
    attention,
    batched,
    experts,
    flux,
    gemm,
    host,
    kv_cache,
    layers,
    operations,
    peers,
    plot,
    quantizers,
    report,
)
from lowprec.bench.results import DEEPGEMM, FLASHINFER, HUMMING, TORCHAO, TRITON_KERNELS
from lowprec.cli import output
from lowprec.errors import ArgumentError, UnsupportedError, suggest
from lowprec.formats import NVFP4_BLOCK
from lowprec.formats.recipes import RECIPES, parse_recipe
from lowprec.ops import OPERATIONS
from lowprec.platform import Target, real_target

_SECTIONS = (
    "quantize",
    "products",
    "untuned",
    "batched",
    "experts",
    "attention",
    "operations",
    "host",
    "model",
    "kv-cache",
    "flux",
)
_PEERS = {
    "products": (HUMMING, DEEPGEMM),
    "untuned": (HUMMING, DEEPGEMM),
    "experts": (HUMMING, TRITON_KERNELS),
    "attention": (FLASHINFER,),
    "flux": (TORCHAO,),
}


def parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*[xX,]\s*([1-9]\d*)\s*", text)
    if match is None or int(match[2]) % NVFP4_BLOCK:
        raise ArgumentError(
            f"--shape {text!r} must be NxK with K a multiple of {NVFP4_BLOCK}, as in 4096x14336."
        )
    return int(match[1]), int(match[2])


def announce_peers(sections: Sequence[str], target: Target) -> dict[str, str]:
    """Says which peers of these sections are left out, and returns the versions of the others."""
    versions: dict[str, str] = {}
    for name in dict.fromkeys(name for section in sections for name in _PEERS.get(section, ())):
        if obstacle := peers.why_not(name, target):
            output.print_line(f"{name} is not timed: {obstacle}.", stderr=True)
        else:
            versions |= peers.version_of(name)
    return versions


def bench(
    recipe: Annotated[
        list[str] | None, typer.Option(help="A recipe to time; repeatable. Default: all.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="A weight's NxK; repeatable. Default: Llama-3-8B's.")
    ] = None,
    rows: Annotated[list[int] | None, typer.Option(min=1, help="A row count; repeatable.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(_SECTIONS)}; repeatable.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for bench.txt, .json and .png.")] = Path(
        "bench-results"
    ),
) -> None:
    """Time lowprec beside a device copy, bf16, torch's FP8 and, if installed, other libraries' kernels."""
    recipes = list(dict.fromkeys(recipe or RECIPES))
    for name in recipes:
        parse_recipe(name)
    shapes = [parse_shape(text) for text in shape] if shape else gemm.SHAPES
    # An option that chooses among the GEMMs leaves out what it cannot narrow.
    sections = only or _SECTIONS[: 2 if recipe or shape or rows else None]
    if unknown := [name for name in sections if name not in _SECTIONS]:
        raise ArgumentError(f"Unknown --only {unknown[0]!r}: {suggest(unknown[0], _SECTIONS)}")
    if not torch.cuda.is_available():
        raise UnsupportedError("bench needs a GPU, and torch finds none.")
    out.mkdir(parents=True, exist_ok=True)
    peer_versions = announce_peers(sections, real_target(torch.device("cuda", torch.cuda.current_device())))
    torch.manual_seed(0)
    with torch.no_grad(), output.progress() as progress:

        def run(section: str, results: Iterator[Any], count: int) -> list[Any]:
            return list(progress.track(results, count, description=section)) if section in sections else []

        quantized = run("quantize", quantizers.results(), len(quantizers.CASES))
        weights = (list(gemm.results(name, *size, rows or gemm.ROWS)) for name in recipes for size in shapes)
        multiplied = [
            result for layer in run("products", weights, len(recipes) * len(shapes)) for result in layer
        ]
        untuned = run("untuned", (list(gemm.untuned(*case)) for case in gemm.UNTUNED), len(gemm.UNTUNED))
        comparisons = [comparison for some in untuned for comparison in some]
        comparisons += run("batched", batched.comparisons(), len(batched.CASES))
        for some in run(
            "experts", (list(experts.comparisons(case)) for case in experts.CASES), len(experts.CASES)
        ):
            comparisons += some
        comparisons += run("attention", attention.comparisons(), len(attention.CASES))
        for some in run("operations", map(operations.comparisons, OPERATIONS), len(OPERATIONS)):
            comparisons += some
        comparisons += run("host", host.comparisons(), len(host.CASES))
        if "model" in sections and (obstacle := layers.cannot_decode()):
            print(f"The whole model is not timed: {obstacle}.", file=sys.stderr)
        else:
            for some in run("model", layers.decodes(), len(layers.RECIPES)):
                comparisons += some
            comparisons += run("model", layers.expert_decodes(), 1)
        if "kv-cache" in sections and not importlib.util.find_spec("transformers"):
            print("generate with fp8_cache is not timed: it needs the models extra.", file=sys.stderr)
        else:
            comparisons += run("kv-cache", kv_cache.comparisons(), len(kv_cache.FORMS))
        if "flux" in sections and not importlib.util.find_spec("diffusers"):
            print("Flux is not timed: it needs the diffusers extra.", file=sys.stderr)
        else:
            comparisons += run("flux", flux.comparisons(), len(flux.FORMS))

    gpu = torch.cuda.get_device_name()
    machine = {"gpu": gpu, **output.versions(), **peer_versions}
    results = report.as_json(machine, quantized, multiplied, comparisons)
    (out / "bench.json").write_text(json.dumps(results, indent=1))
    console = output.console()
    console.record = True
    console.print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))
    tables = (*report.tables(quantized, multiplied), *report.comparison_tables(comparisons))
    console.print(*(table for table in tables if table.rows))
    console.save_text(str(out / "bench.txt"))
    if not multiplied:
        return
    if importlib.util.find_spec("matplotlib"):
        plot.draw(multiplied, f"{gpu}: geometric mean over the shapes", out / "bench.png")
    else:
        print("No plot was drawn: install the plot extra, which brings matplotlib.", file=sys.stderr)
