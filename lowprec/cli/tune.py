"""`lowprec tune`."""

import math
import os
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.backends import tuning_file
from lowprec.backends.tuning_file import Choice
from lowprec.bench.gemm import SHAPES
from lowprec.cli import models, output
from lowprec.cli.bench import parse_shape
from lowprec.envconfig.settings import tuning_path
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats.recipes import parse_recipe
from lowprec.selfcheck import selection, worker
from lowprec.selfcheck.pool import OutOfTimeError, Pool
from lowprec.tuning import calls, layers
from lowprec.tuning.search import Search
from lowprec.tuning.trials import TIMERS, Baseline

_USUAL_RECIPES = ("fp8_w8a8", "nvfp4_w4a16")
_MOST_JOBS = 8
# A worker holds a context, one call's operands and its reference in float64.
_BYTES_A_JOB = 6 * 2**30
_now = time.monotonic


class _File:
    """It is read again before each write, so that runs for other models or on twin GPUs add up."""

    def __init__(self, device: torch.device) -> None:
        if (place := tuning_path(lowprec.settings())) is None:
            raise ArgumentError("LOWPREC_TUNING is off, so a tuning would not be used; unset it.")
        self._machine = tuning_file.machine_of(device)
        self.path: Path = tuning_file.path_in(place, self._machine)

    def read(self) -> list[Choice]:
        try:
            return tuning_file.read(self.path, self._machine) if os.path.exists(self.path) else []
        except ArgumentError as error:
            raise ArgumentError(
                f"{self.path} would be overwritten, but {error}. Delete it, or set LOWPREC_TUNING elsewhere."
            ) from None

    def write(self, choices: list[Choice]) -> None:
        tuning_file.write(self.path, self._machine, choices)

    def keep(self, baseline: Baseline, choices: list[Choice]) -> None:
        self.write([each for each in self.read() if not baseline.is_replaced_in(each)] + choices)


def _chosen_calls(
    model: str | None, names: list[str], shapes: list[str], rows: list[int], ranks: int
) -> list[calls.Call]:
    recipes = [parse_recipe(name) for name in dict.fromkeys(names)]
    sizes = [parse_shape(text) for text in shapes] or (() if model else SHAPES)
    if ranks > 1 and not model:
        raise ArgumentError("--tensor-parallel divides a model's layers, so it needs a model.")
    found = layers.layers_of(models.config_folder(model), recipes, ranks) if model else []
    if model and not found:
        raise ArgumentError(f"{model} has no layer that would be quantized.")
    usual = [parse_recipe(name) for name in _USUAL_RECIPES]
    for recipe in recipes or dict.fromkeys(layer.recipe for layer in found) or usual:
        found += [calls.LinearCall(recipe, n, k) for n, k in sizes]
    if unfit := [layer for layer in found if not layers.is_quantizable(layer)]:
        raise ArgumentError(
            f"--shape has a K that is not whole blocks, in {str(unfit[0]).partition(',')[0]}."
        )
    others = () if model or shapes or rows else calls.examples(names or _USUAL_RECIPES)
    return list(dict.fromkeys([*calls.at_rows(found, rows or calls.ROWS), *others]))


def _usual_jobs(device: torch.device) -> int:
    """Compiling takes most of the time, so as many as there is room for."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return max(min(os.cpu_count() or 1, memory // _BYTES_A_JOB, _MOST_JOBS), 1)


def _print(search: Search, path: Path, ending: str) -> None:
    console = output.console()
    table = Table("call", "was", "us", "now", "us", "faster", box=box.SIMPLE_HEAD)
    for problem in search.problems:
        for winner, choice in problem.winners.values():
            before = choice.microseconds_before
            after = choice.microseconds
            was = (choice.instead_of, f"{before:.1f}")
            now = f"{winner}, under CUDA graphs" if choice.needs_cuda_graphs else str(winner)
            table.add_row(str(problem.calls[0]), *was, now, f"{after:.1f}", f"{before / after:.2f}x")
    if table.rows:
        console.print(table)
    kinds = Counter(
        (each.candidate and each.candidate.backend, each.outcome.status) for each in search.dropped
    )
    for call, candidate, outcome in search.dropped:
        # The first of each kind. A wrong result is a bug, so each of those is shown.
        count = kinds.pop((candidate and candidate.backend, outcome.status), 0)
        if count or outcome.status == "wrong" or candidate is None:
            what = f"Dropped {candidate} for {call}" if candidate else f"Could not tune {call}"
            more = f" ({count - 1} more like it)" if count > 1 else ""
            console.print(f"{what}: {outcome.status}, {'; '.join(outcome.reasons)}{more}", soft_wrap=True)
    searched = sum(problem.is_searched for problem in search.problems)
    console.print(
        f"{ending} Timed {searched} of the {len(search.problems)} problems that have a choice, and made "
        f"{sum(bool(problem.winners) for problem in search.problems)} faster.",
        soft_wrap=True,
    )
    console.print(f"The choices are in {path}.", soft_wrap=True)


def _run(search: Search, chosen: list[calls.Call]) -> None:
    with output.progress() as progress:
        task = progress.add_task("compiling the usual kernels", total=None)
        for number, problem in search.run(chosen):
            done = search.problems.index(problem)
            progress.update(task, description=f"round {number}", completed=done, total=len(search.problems))


def tune(
    model: Annotated[
        str | None,
        typer.Argument(help="A folder or a hub name. Only its config is read. Default: Llama-3-8B's shapes."),
    ] = None,
    recipe: Annotated[
        list[str] | None, typer.Option(help="A recipe to tune; repeatable. Default: the checkpoint's own.")
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A weight's NxK; repeatable.")] = None,
    rows: Annotated[
        list[int] | None, typer.Option(min=1, help="A row count; repeatable. Default: all.")
    ] = None,
    tensor_parallel: Annotated[int, typer.Option(min=1, help="Tune one rank's shards, of so many.")] = 1,
    minutes: Annotated[float, typer.Option(help="Stop after this long, and keep what was found.")] = 10,
    device: Annotated[str | None, typer.Option(help="Such as cuda:1. Default: the first GPU.")] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", help="A module or .py file that registers a backend; repeatable."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Worker processes. Default: by cores and GPU memory.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds after which a candidate counts as hung.")
    ] = 120,
) -> int:
    """Time the backends and tiles on this GPU, and keep the fastest in a file that later calls use."""
    if not 0 < minutes < math.inf:
        raise ArgumentError(f"--minutes must be a number above 0, not {minutes:g}.")
    deadline = _now() + 60 * minutes
    worker.import_modules(modules or [])
    chosen = _chosen_calls(model, recipe or [], shape or [], rows or [], tensor_parallel)
    place = selection.chosen_device(device)
    if place.type not in TIMERS:
        raise UnsupportedError("tune needs a GPU. lowprec info --target shows what a GPU would run.")
    file = _File(place)
    earlier = file.read()
    # A folder that cannot be written fails now, and not after minutes.
    file.write(earlier)
    with closing(
        Pool(place, modules or [], jobs or _usual_jobs(place), timeout, lambda: _now() > deadline)
    ) as pool:
        search = Search(pool, TIMERS[place.type], earlier, file.keep)
        ending = "Interrupted."
        try:
            _run(search, chosen)
            ending = "Finished."
        except OutOfTimeError:
            ending = "Out of time; a second run gets further, since compiled kernels are cached."
        finally:
            _print(search, file.path, ending)
    return 1 if any(each.candidate is None for each in search.dropped) else 0
