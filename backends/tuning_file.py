"""The file that `lowprec tune` writes. It holds names and numbers, for one GPU and one set of versions."""

import hashlib
import importlib
import os
import re
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lowprec.errors import ArgumentError
from lowprec.platform import real_target

_MOST_BYTES = 2**24
_SUFFIX = ".json"
_PACKAGES = (
    "torch",
    "triton",
    "triton-rocm",
    "pytorch-triton-rocm",
    "cuda-bindings",
    "flashinfer-python",
    "amd-aiter",
)
_Name = Annotated[str, Field(pattern="^[ -~]+$")]
_Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Choice(_Data):
    """What ran a problem faster than the backend that dispatch would choose for it."""

    problem: _Name
    instead_of: _Name
    backend: _Name
    tile: dict[str, int | bool] | None  # None: the backend's own
    microseconds: _Microseconds
    microseconds_before: _Microseconds
    needs_cuda_graphs: bool = False  # it takes the host longer to launch


class Machine(_Data):
    gpu: str
    chip: str
    processors: int
    versions: dict[str, str]

    def facts(self) -> dict[str, object]:
        return self.model_dump(exclude={"versions"}) | self.versions


class Contents(_Data):
    format: Literal[1]
    machine: Machine
    choices: list[Choice]


def versions() -> dict[str, str]:
    """Of lowprec, and of the packages that its kernels come from or are compiled by."""
    # The package imports this module, so it cannot be imported above.
    found = {"lowprec": importlib.import_module("lowprec").__version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def machine_of(device: torch.device) -> Machine:
    target = real_target(device)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    runtime = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    found = versions() | {name: version for name, version in runtime.items() if version}
    return Machine(gpu=gpu, chip=target.arch, processors=target.num_sms, versions=found)


def names_a_file(place: Path) -> bool:
    return place.suffix.lower() == _SUFFIX or os.path.isfile(place)


def _stem(machine: Machine) -> str:
    return re.sub(r"\W+", "_", f"{machine.gpu} {machine.chip} {machine.processors}", flags=re.ASCII)


def path_in(place: Path, machine: Machine) -> Path:
    """In a folder, each GPU and each set of versions has a file of its own."""
    if names_a_file(place):
        return place
    digest = hashlib.sha256(repr(sorted(machine.versions.items())).encode()).hexdigest()
    return place / f"{_stem(machine)}-{digest[:8]}{_SUFFIX}"


def _parsed(path: Path) -> Contents:
    try:
        if not path.is_file():
            raise ArgumentError("it is not a file" if path.exists() else "it does not exist")
        if path.stat().st_size > _MOST_BYTES:
            raise ArgumentError(f"it is larger than {_MOST_BYTES // 2**20} MiB")
        return Contents.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ArgumentError(f"it cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise ArgumentError("it is not UTF-8 text") from error
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the file"
        raise ArgumentError(f"it is damaged, or is no tuning file ({place:.80}: {fault['msg']})") from None


def read(path: Path, machine: Machine) -> list[Choice]:
    """An ArgumentError says why the file is of no use on this machine."""
    contents = _parsed(path)
    theirs = contents.machine.facts()
    ours = machine.facts()
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise ArgumentError(
                f"it was made with {name} {theirs.get(name, 'absent')!s:.80}, and here that is "
                f"{ours.get(name, 'absent')}"
            )
    return contents.choices


def path_to_read(place: Path, machine: Machine) -> Path | None:
    """In a folder with no file for these versions, this GPU's file for others, so that it is named."""
    path = path_in(place, machine)
    if names_a_file(place) or os.path.exists(path):
        return path
    return min(place.glob(f"{_stem(machine)}-*{_SUFFIX}"), default=None)


def write(path: Path, machine: Machine, choices: list[Choice]) -> None:
    """A reader, or an interruption, finds the old file or the new one."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    text = Contents(format=1, machine=machine, choices=choices).model_dump_json(indent=1)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_text(text + "\n", encoding="utf-8")
        os.replace(Path(folder, path.name), path)
