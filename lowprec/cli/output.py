"""Printing results on stdout and progress on stderr."""

import json
from importlib import metadata
from typing import Any

from rich.console import Console
from rich.progress import Progress

MIB = 2**20
_PIPE_WIDTH = 160


def console() -> Console:
    result = Console(markup=False, highlight=False)
    if not result.is_terminal:
        result.width = _PIPE_WIDTH
    return result


def progress() -> Progress:
    errors = Console(stderr=True)
    return Progress(console=errors, transient=True, redirect_stdout=False, disable=not errors.is_terminal)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def versions() -> dict[str, str]:
    import lowprec

    found = {"lowprec": lowprec.__version__}
    installed = {
        package.name.lower(): package.version for package in metadata.distributions() if package.name
    }
    wanted = (
        "torch",
        "triton",
        "triton-rocm",
        "pytorch-triton-rocm",
        "cuda-bindings",
        "humming-kernels",
        "flashinfer-python",
        "amd-aiter",
    )
    return found | {name: installed[name] for name in wanted if name in installed}
