"""Writing a folder beside its target and renaming it, so that an interruption destroys nothing."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lowprec.checkpoints.files import CONFIG
from lowprec.errors import ArgumentError


def checked_target(path: str | os.PathLike[str], overwrite: bool) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"path must name a folder, not {path!r}.")
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise ArgumentError(f"{path} exists and is not a folder.")
    if Path.cwd().is_relative_to(target):
        raise ArgumentError(
            f"{path} holds the working directory, which cannot be replaced; name a new folder."
        )
    items = list(target.iterdir()) if target.exists() else []
    if items and not overwrite:
        raise ArgumentError(f"{path} already exists; to replace it, pass overwrite=True or --overwrite.")
    if not (target / CONFIG).exists() and any(item.is_dir() for item in items):
        raise ArgumentError(
            f"{path} holds folders and no {CONFIG}, so it is no checkpoint, and is not replaced."
        )
    return target


def _finish(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            # safetensors leaves its files for their owner alone, so a server's user could not read them.
            file.chmod(folder.stat().st_mode & 0o666)
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())


@contextmanager
def staged(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    target, tag = checked_target(path, overwrite), uuid.uuid4().hex[:8]
    new, old = (target.with_name(f"{target.name}.{kind}-{tag}") for kind in ("partial", "replaced"))
    new.mkdir(parents=True)
    try:
        yield new
        _finish(new)
        if checked_target(path, overwrite).exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
