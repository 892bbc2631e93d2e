"""The `lowprec` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

import lowprec
from lowprec.cli import bench, check, compare, info, inspect, output, quantize, report, tune
from lowprec.errors import LowprecError

app = typer.Typer(help="NVFP4 and FP8 for PyTorch.", add_completion=False, pretty_exceptions_enable=False)
for command in (
    info.info,
    check.check,
    tune.tune,
    report.report,
    quantize.quantize,
    inspect.inspect,
    compare.compare,
    bench.bench,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print("lowprec", lowprec.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """typer takes the options before a command from this signature."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. What the user can mend becomes one line on stderr; a bug keeps its traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(list(arguments) or ["--help"], prog_name="lowprec", standalone_mode=False) or 0
    except typer.Abort:
        message = "interrupted"
        status = 130
    except (LowprecError, OSError, torch.OutOfMemoryError) as error:
        message = str(error)
        status = 1
    except Exception as error:
        # The class of a usage error is click's or typer's own, by version.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
        status = 2
    output.print_line("lowprec:", *(line.strip() for line in message.splitlines()), stderr=True)
    return status
