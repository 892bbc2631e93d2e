"""`lowprec inspect`: a checkpoint's formats, sizes and faults."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from lowprec.checkpoints import inspection
from lowprec.cli import output
from lowprec.errors import ArgumentError

_SHOWN_NOTES = 5


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint: its folder or hub name.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON, with every layer's name.")] = False,
) -> None:
    """List a checkpoint's formats and sizes, and flag bad scales."""
    found = inspection.inspect(checkpoint)
    if json:
        output.print_json(asdict(found))
    else:
        title = f"{found.dialect}, {sum(part.nbytes for part in found.parts) / output.MIB:.1f} MiB"
        table = Table("format", "modules", "values", "MiB", "bits a value", title=title, box=box.SIMPLE_HEAD)
        for part in found.parts:
            sizes = f"{part.nbytes / output.MIB:.2f}", f"{8 * part.nbytes / max(part.values, 1):.2f}"
            table.add_row(part.format, str(len(part.layers)), f"{part.values:,}", *sizes)
        output.console().print(table)
        for note in found.notes[:_SHOWN_NOTES]:
            output.print_line("note:", note)
        if found.notes[_SHOWN_NOTES:]:
            output.print_line(f"note: and {len(found.notes) - _SHOWN_NOTES} more; see --json.")
        for fault in found.faults:
            output.print_line("fault:", fault)
    if found.faults:
        raise ArgumentError(f"{len(found.faults)} faults; the first is {found.faults[0]}")
