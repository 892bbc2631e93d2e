"""`lowprec report`."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import lowprec
from lowprec.backends import tuned, tuning_file
from lowprec.cli import check, info, output
from lowprec.errors import ArgumentError
from lowprec.platform import real_target
from lowprec.selfcheck import privacy, selection
from lowprec.selfcheck.pool import Pool
from lowprec.selfcheck.report import public_flags
from lowprec.testing.trial import Outcome
from lowprec.tuning import short_bench
from lowprec.tuning.trials import TIMERS


def _info() -> dict[str, Any]:
    """Less the paths of the tuning."""
    found = info.findings()
    devices = [{key: value for key, value in each.items() if key != "tuning"} for each in found["devices"]]
    return found | {"flags": public_flags(), "devices": devices}


def _tuning(device: torch.device) -> dict[str, Any]:
    tuning = tuned.load(lowprec.settings(), device)
    return {
        "machine": tuning_file.machine_of(device).model_dump(),
        "not_used": tuning.obstacle,
        "choices": [choice.model_dump() for choice in tuning.choices.values()],
    }


def _bench(device: torch.device, timeout: int) -> dict[str, Any]:
    if device.type not in TIMERS:
        return {"skipped": "it needs a GPU"}
    jobs = list(short_bench.jobs())
    # One worker, so that it has the GPU to itself.
    with closing(Pool(device, (), 1, timeout)) as pool, output.progress() as progress:
        return {
            job.arguments[0]: result._asdict() if isinstance(result, Outcome) else result
            for job, result in progress.track(pool.run(jobs), len(jobs), description="bench")
        }


def report(
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("lowprec-report.json"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1. Default: the first GPU, or cpu.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Worker processes for the check.")] = check.JOBS,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds after which a case counts as hung.")] = 120,
) -> None:
    """Write info, check, a short benchmark and the tuning to one file, with nothing private, for an issue."""
    place = selection.chosen_device(device)
    if os.path.lexists(out) and not overwrite:
        raise ArgumentError(f"{out} exists; pass --overwrite, or another --out.")
    found: dict[str, Any] = {}

    def add(section: str, value: Any) -> None:
        """The file is written after each section, so an interrupted run leaves those before."""
        found[section] = privacy.public(value)
        out.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")

    add("tuning", _tuning(place))
    add("info", _info())
    cases = selection.chosen_cases(real_target(place), [], [])
    add("check", check.findings(place, cases, [], [], jobs, timeout))
    output.print_line(found["check"]["summary"])
    add("bench", _bench(place, timeout))
    output.print_line(f"Wrote {out}. Read it over, and attach it to an issue.")
