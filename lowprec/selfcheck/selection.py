"""Which device and which trials the user asked for."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch

from lowprec.dispatch import backend_names
from lowprec.errors import ArgumentError, suggest
from lowprec.ops import OPERATIONS
from lowprec.platform import Target, parse_device
from lowprec.testing.cases import cases_for
from lowprec.testing.cases.base import Case


def chosen_device(name: str | None) -> torch.device:
    """With its index, as a tensor's device has."""
    gpus = torch.cuda.device_count()
    device = parse_device(name or ("cuda" if gpus else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda" and (device.index or 0) < gpus:
        return torch.device("cuda", device.index or 0)
    known = ", ".join(["cpu", *(f"cuda:{index}" for index in range(gpus))])
    raise ArgumentError(f"--device {name!r} is not here. Choose from {known}.")


def _narrowed(option: str, wanted: Sequence[str], known: Collection[str]) -> list[str]:
    for name in wanted:
        if name not in known:
            raise ArgumentError(f"Unknown {option} {name!r}: {suggest(name, known)}")
    return [name for name in known if name in wanted or not wanted]


def chosen_backends(names: Sequence[str]) -> list[str]:
    return _narrowed("--backend", names, backend_names())


def chosen_cases(target: Target, operations: Sequence[str], patterns: Sequence[str]) -> list[Case]:
    every_case = cases_for(target)
    operations = _narrowed("--operation", operations, [operation.name for operation in OPERATIONS])
    cases = [case for name in operations for case in every_case if case.operation == name]
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            raise ArgumentError(f"--case {pattern!r} matches no case; --list shows their names.")
    return [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns or "*")]
