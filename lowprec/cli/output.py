"""Printing results on stdout and progress on stderr. Whatever holds a user's text goes through here."""

import json
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

from rich.console import Console
from rich.progress import Progress

from lowprec.backends import tuning_file
from lowprec.printing import MIB as MIB
from lowprec.printing import TextConsole, printable

_PIPE_WIDTH = 160
_PEER = "humming-kernels"


def print_line(*words: object, stderr: bool = False) -> None:
    """`print`, with control characters escaped."""
    print(*map(printable, words), file=sys.stderr if stderr else sys.stdout)


def console() -> Console:
    result = TextConsole()
    if not result.is_terminal:
        result.width = _PIPE_WIDTH
    return result


def progress() -> Progress:
    errors = Console(stderr=True)
    return Progress(console=errors, transient=True, redirect_stdout=False, disable=not errors.is_terminal)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def versions() -> dict[str, str]:
    found = tuning_file.versions()
    with suppress(metadata.PackageNotFoundError):
        found[_PEER] = metadata.version(_PEER)
    return found
