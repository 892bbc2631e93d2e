"""`lowprec check`."""

import itertools
import os
import time
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.cli import output
from lowprec.platform import real_target
from lowprec.selfcheck import pool, report, selection, worker
from lowprec.testing.cases.base import Case
from lowprec.testing.trial import Outcome, Trial

# Each worker holds a context on the GPU, and a copy of torch in memory.
JOBS = min(os.cpu_count() or 1, 4)
_DISABLED = Outcome("skipped", ("LOWPREC_DISABLED_BACKENDS names it",))


def _style(row: dict[str, Any]) -> str | None:
    if row["failed"]:
        return "red"
    return None if row["passed"] else "dim"


def _table(results: list[dict[str, Any]]) -> Table:
    table = Table("backend", "operation", box=box.SIMPLE_HEAD)
    for count in ("passed", "failed", "skipped"):
        table.add_column(count, justify="right")
    table.add_column("why none ran")
    for backend, group in itertools.groupby(results, lambda row: row["backend"]):
        rows = list(group)
        offered = [
            row for row in rows if f"it does not implement {row['operation']}" not in row["why_skipped"]
        ]
        for row in offered or rows:
            counts = (str(row[count] or "-") for count in ("passed", "failed", "skipped"))
            why = "" if row["passed"] or row["failed"] else "; ".join(row["why_skipped"])
            table.add_row(backend, row["operation"], *counts, why, style=_style(row))
    return table


def _print(found: dict[str, Any]) -> None:
    console = output.console()
    console.print(", ".join(f"{name} {version}" for name, version in found["versions"].items()))
    console.print("{device}: {name}, target {target}, default FP8 type {fp8_dtype}".format(**found["device"]))
    console.print(_table(found["results"]))
    shown = set()
    for failure in found["failures"]:
        if (kind := (failure["backend"], failure["operation"], failure["status"])) not in shown:
            shown.add(kind)
            # Unwrapped, so that the command can be copied.
            for line in ("{backend}, {case}", "  {status}: {reason}", "  {rerun}", ""):
                console.print(line.format(**failure), soft_wrap=True)
    if shown:
        console.print("These are the smallest failures of each kind. For a bug report, add --json.")
    console.print(f"{found['summary']} ({found['seconds']:.0f} s)", soft_wrap=True)


def findings(
    device: torch.device, cases: list[Case], named: list[str], modules: list[str], jobs: int, timeout: int
) -> dict[str, Any]:
    """Of the backends `named`, or of all."""
    start = time.monotonic()
    trials = [Trial(name, each) for name in selection.chosen_backends(named) for each in cases]
    disabled = set(lowprec.settings().lowprec_disabled_backends) - set(named)
    outcomes = dict.fromkeys(trials, _DISABLED)
    enabled = [trial for trial in trials if trial.backend not in disabled]
    with output.progress() as progress:
        finished = pool.run(enabled, device, modules, jobs, timeout)
        outcomes.update(progress.track(finished, len(enabled), description="check"))
    options = ["--device", str(device), *(word for name in modules for word in ("--import", name))]
    found = report.machine(device, output.versions()) | report.findings(outcomes, device, named, options)
    return found | {"seconds": round(time.monotonic() - start, 1)}


def check(
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1. Default: the first GPU, or cpu.")
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Only this backend; repeatable.")] = None,
    operation: Annotated[list[str] | None, typer.Option(help="Only this operation; repeatable.")] = None,
    case: Annotated[
        list[str] | None, typer.Option(help="Only this case, or a pattern such as '*nvfp4*'; repeatable.")
    ] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", help="A module or .py file that registers a backend; repeatable."),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Worker processes.")] = JOBS,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds after which a case counts as hung.")] = 120,
    list_cases: Annotated[bool, typer.Option("--list", help="Print the cases' names, and run none.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> int:
    """Run every backend that this device has against the reference. Exits with 1 if any case fails."""
    modules = modules or []
    worker.import_modules(modules)
    place = selection.chosen_device(device)
    cases = selection.chosen_cases(real_target(place), operation or [], case or [])
    selection.chosen_backends(backend or [])
    if list_cases:
        print(*(each.name for each in cases), sep="\n")
        return 0
    found = findings(place, cases, backend or [], modules, jobs, timeout)
    (output.print_json if json else _print)(found)
    return 0 if found["ok"] else 1
