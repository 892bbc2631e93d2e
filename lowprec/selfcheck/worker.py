"""The process that runs the kernels, so that the command outlives them. It is started by pool.py."""

import faulthandler
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from lowprec.accuracy.comparisons import Mismatch
from lowprec.errors import ArgumentError
from lowprec.platform import made_current
from lowprec.selfcheck import privacy
from lowprec.testing.trial import Outcome


def import_modules(names: Iterable[str]) -> None:
    """Modules that register backends, each by its name or as a path that ends in .py."""
    for name in names:
        path = Path(privacy.restored(name)).resolve()
        folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path.cwd(), name)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            # stdout is the report's.
            with redirect_stdout(sys.stderr):
                importlib.import_module(module)
        except Exception as error:
            raise ArgumentError(f"--import {name!r} failed: {type(error).__name__}: {error}") from error


def _still_works(device: torch.device) -> bool:
    """After an illegal access, every later call in a CUDA context fails."""
    try:
        return torch.ones(2, device=device).sum().item() == 2
    except Exception:
        return False


def _result(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Mismatch as mismatch:
        return Outcome("wrong", (str(mismatch),))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return Outcome("raised", (f"{type(error).__name__}: {cause}",), traceback.format_exc())


def serve(connection: Connection) -> None:
    """Say when ready, then answer each job with its result and whether this process can go on."""
    faulthandler.enable()
    torch.set_num_threads(1)
    device, modules = connection.recv()
    import_modules(modules)
    with made_current(device), suppress(EOFError):
        # A device that cannot start must not be blamed on the first case.
        torch.ones(1, device=device).item()
        connection.send(None)
        while True:
            function, arguments, seconds = connection.recv()
            # This says where it hung, and ends it even if the command has been killed.
            faulthandler.dump_traceback_later(seconds, exit=True)
            result = _result(function, *arguments, device)
            failed = isinstance(result, Outcome) and result.failed
            connection.send((result, not failed or _still_works(device)))
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
