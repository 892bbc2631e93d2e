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
from lowprec.ops import OPERATIONS
from lowprec.platform import Target, parse_target, real_target


def _choices() -> Iterator[dict[str, Any]]:
    """Meta tensors have the sizes of a real layer, and take no memory."""
    for operation in OPERATIONS:
        for label, args, kwargs in operation.examples("meta"):
            choice = lowprec.explain(operation.function, *args, **kwargs)
            yield {"operation": operation.interface.operation, "case": label} | asdict(choice)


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
