"""`lowprec info`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.cli import output
from lowprec.formats import Format
from lowprec.formats.recipes import RECIPES
from lowprec.platform import Target, parse_target, real_target

_WIDTH, _HEAD_SIZE, _PAGE = 4096, 128, 16
_ROWS = (1, 4096)


def _attention_choices(x: torch.Tensor) -> Iterator[dict[str, Any]]:
    tokens, indices = x.view(len(x), -1, _HEAD_SIZE), x.new_empty(len(x), dtype=torch.int32)
    cache = lowprec.quantize(tokens, "fp8_tensor").data.unflatten(0, (-1, _PAGE))
    choice = lowprec.explain(lowprec.write_kv, tokens, tokens, cache, cache, indices)
    yield {"operation": "write_kv", "case": "fp8"} | asdict(choice)
    for case, query, starts in (("decode", tokens[:1], None), ("prefill", tokens, indices[:2])):
        choice = lowprec.explain(
            lowprec.paged_attention, query, cache, cache, indices[None], indices[:1], cu_query_lens=starts
        )
        yield {"operation": "paged_attention", "case": case} | asdict(choice)


def _choices() -> Iterator[dict[str, Any]]:
    """Meta tensors have the sizes of a real layer, and take no memory."""
    x = torch.empty(_WIDTH, _WIDTH, dtype=torch.bfloat16, device="meta")
    for operation in (lowprec.quantize, lowprec.silu_mul_quantize):
        for format in Format:
            choice = lowprec.explain(operation, x, format)
            yield {"operation": operation.__name__, "case": format.value} | asdict(choice)
    for format in Format:
        choice = lowprec.explain(lowprec.quantize(x, format).dequantize)
        yield {"operation": "dequantize", "case": format.value} | asdict(choice)
    for name, recipe in RECIPES.items():
        w = lowprec.prepare(lowprec.quantize(x, recipe.weights))
        for rows in _ROWS:
            choice = lowprec.explain(lowprec.linear, x[:rows], w, activations=recipe.activations)
            yield {"operation": "scaled_mm", "case": f"{name}, M={rows}"} | asdict(choice)
    batches = x.view(-1, _HEAD_SIZE, _WIDTH)
    choice = lowprec.explain(
        lowprec.linear, batches, lowprec.quantize(batches, "fp8_tensor"), activations="fp8_group"
    )
    yield {"operation": "scaled_mm", "case": "fp8, batched"} | asdict(choice)
    yield from _attention_choices(x)


def _describe(device: str, name: str, target: Target) -> dict[str, Any]:
    with lowprec.testing.pretend(target.arch):
        operations = list(_choices())
    fp8 = str(target.fp8_dtype).removeprefix("torch.")
    return {"device": device, "name": name, "target": target.arch, "fp8_dtype": fp8, "operations": operations}


def _devices() -> list[dict[str, Any]]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    described = [_describe(str(gpu), torch.cuda.get_device_name(gpu), real_target(gpu)) for gpu in gpus]
    return described or [_describe("cpu", "CPU", parse_target("cpu"))]


def _winners(rows: list[dict[str, Any]]) -> Table:
    cases = defaultdict(list)
    for row in rows:
        cases[row["operation"], row["backend"] or "none"].append(row["case"])
    table = Table("operation", "backend", "cases", box=box.SIMPLE_HEAD)
    for choice, names in cases.items():
        table.add_row(*choice, "; ".join(names))
    return table


def _scope(some: list[dict[str, Any]], rows: list[dict[str, Any]]) -> str:
    """The shortest name for `some` of the rows."""
    if some == rows:
        return "everything"
    parts = []
    for operation, count in Counter(row["operation"] for row in rows).items():
        if cases := [row["case"] for row in some if row["operation"] == operation]:
            parts.append(operation if len(cases) == count else f"{operation} ({'; '.join(cases)})")
    return ", ".join(parts)


def _losers(rows: list[dict[str, Any]]) -> Table:
    """Each reason once, since most hold for many cases."""
    table = Table("backend", "why not", "for", box=box.SIMPLE_HEAD)
    for backend in dict.fromkeys(name for row in rows for name in row["rejected"]):
        reasons = defaultdict(list)
        for row in rows:
            for reason in row["rejected"].get(backend, ()):
                reasons[reason].append(row)
        for reason, some in reasons.items():
            table.add_row(backend, reason, _scope(some, rows))
    return table


def info(
    target: Annotated[
        str | None, typer.Option(help="Answer for this chip, such as gfx942 or sm_121.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the devices, the flags, and the backend that each operation would run on."""
    flags = {name.upper(): value for name, value in lowprec.settings()}
    devices = _devices() if target is None else [_describe("pretended", target, parse_target(target))]
    if json:
        output.print_json({"versions": output.versions(), "flags": flags, "devices": devices})
        return
    console = output.console()
    console.print(", ".join(f"{name} {version}" for name, version in output.versions().items()))
    table = Table("flag", "value", box=box.SIMPLE_HEAD)
    for name, value in flags.items():
        table.add_row(name, ",".join(value) or "none" if isinstance(value, tuple) else str(value))
    console.print(table)
    for device in devices:
        console.print("{device}: {name}, target {target}, default FP8 type {fp8_dtype}".format(**device))
        console.print(_winners(device["operations"]), _losers(device["operations"]))
