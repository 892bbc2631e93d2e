"""Replacing the checkpoint in a folder, and nothing else in it.

The new folder is built beside the target, with links to the files that stay, and then takes its place. So
the target never holds parts of two checkpoints, and an interruption destroys nothing.
"""

import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from lowprec.checkpoints import file_roles
from lowprec.checkpoints.dialects import declares_quantization
from lowprec.checkpoints.files import CONFIG, read_json, require, weight_files
from lowprec.errors import ArgumentError


def _folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"path must name a folder, not {path!r}.")
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise ArgumentError(f"{path} exists and is not a folder.")
    if Path.cwd().is_relative_to(target):
        raise ArgumentError(f"{path} holds the working directory and cannot be replaced; name a new folder.")
    if os.path.ismount(target):
        raise ArgumentError(f"{path} is a mount point and cannot be replaced; name a folder inside it.")
    return target


def checked_target(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """The folder to write: a new one, an empty one or, with `overwrite`, a quantized checkpoint."""
    target = _folder(path)
    if not target.exists() or not any(target.iterdir()):
        return target
    config = read_json(target / CONFIG) if (target / CONFIG).exists() else {}
    if "model_type" not in config:
        raise ArgumentError(f"{path} holds other files and is no checkpoint; name a new folder.")
    # No path tells for sure where a model in memory came from, so every unquantized one is protected.
    if not declares_quantization(target, config):
        raise ArgumentError(
            f"{path} holds an unquantized model, and writing there would destroy the original; name "
            "another folder."
        )
    if not overwrite:
        raise ArgumentError(f"{path} already exists; to replace it, pass overwrite=True or --overwrite.")
    return target


def _link(old: str, new: str) -> None:
    try:
        os.link(old, new)
    except OSError as error:
        if error.errno == errno.EXDEV:  # removing the old folder would empty what is mounted in it
            raise ArgumentError(f"{old} is on another mount and cannot be kept; name a new folder.") from None
        shutil.copy2(old, new)  # the file system has no hard links, or the file is another user's


def _keep_other_files(target: Path, new: Path) -> None:
    """A file that `new` brings along, such as a README, gives way to the target's unless loaders read it."""
    old_weights = weight_files(target)
    has_tokenizer = any(file.name in file_roles.TOKENIZER for file in new.iterdir())

    def replaced(folder: str, names: list[str]) -> list[str]:
        found = []
        for name in names:
            old = Path(folder, name)
            place = old.relative_to(target)
            twin = new / place
            if (
                old in old_weights
                or str(place) in file_roles.CHECKPOINT
                or (has_tokenizer and str(place) in file_roles.TOKENIZER)
                or (twin.exists() and name in file_roles.SETTINGS)
            ):
                found.append(name)
            elif twin.is_symlink() or twin.is_file():
                twin.unlink()
            elif twin.is_dir() and (old.is_symlink() or not old.is_dir()):
                shutil.rmtree(twin)
        return found

    # This also gives `new` the target's mode and access lists.
    shutil.copytree(target, new, symlinks=True, ignore=replaced, copy_function=_link, dirs_exist_ok=True)


def _flush(new: Path, target: Path) -> None:
    """A file gets the mode of the one that it replaces, or else no more than its folder allows."""
    default_mode = new.stat().st_mode & 0o666
    if target.exists():
        default_mode &= target.stat().st_mode
    old_weights = [file for file in sorted(weight_files(target)) if file.exists()]
    for file in new.rglob("*"):
        if file.is_file() and not file.is_symlink():
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
            old = target / file.relative_to(new)
            if old.exists():
                file.chmod(old.stat().st_mode & 0o666)
            elif file.suffix == ".safetensors":
                # safetensors leaves its files for their owner alone, so a server's user could not read them.
                file.chmod(old_weights[0].stat().st_mode & 0o666 if old_weights else default_mode)
            else:
                file.chmod(file.stat().st_mode & default_mode)


def _keep_owner(target: Path, new: Path) -> None:
    old = target.stat()
    if old.st_gid != new.stat().st_gid:
        try:
            shutil.chown(new, group=old.st_gid)
        except PermissionError:  # the group's rights must not pass to another group
            new.chmod(old.st_mode & ~stat.S_IRWXG)
    if old.st_uid != new.stat().st_uid:
        with suppress(PermissionError):
            shutil.chown(new, user=old.st_uid)


def _clean_up(work: Path, target: Path) -> None:
    """Undo a save that has not ended. Between its two renames, the only copy of the target is in `work`."""
    if (work / "old").exists() and (work / "new").exists():
        (work / "old").rename(target)
    shutil.rmtree(work / "old", ignore_errors=True)
    shutil.rmtree(work, ignore_errors=True)


@contextmanager
def _turn(lock: Path) -> Iterator[None]:
    with require("filelock").FileLock(lock):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _holds(target: Path, new: Path) -> bool:
    names = [file.name for file in new.iterdir() if file.is_file()]
    return len(filecmp.cmpfiles(target, new, names, shallow=False)[0]) == len(names)


@contextmanager
def staged(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """An empty folder to write in. If the block ends well, its files become the checkpoint at `path`."""
    target = _folder(path)
    work = target.with_name(f".{target.name}.saving")
    new = work / "new"
    # Every rank may run the same call. The first one writes, and the others find their own bytes there.
    has_ranks = dist.is_available() and dist.is_initialized()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _turn(target.with_name(f".{target.name}.lock")):
        _clean_up(work, target)
        checked_target(path, overwrite or has_ranks)
        try:
            work.mkdir(mode=0o700)
            new.mkdir()
            yield new
            if has_ranks and _holds(target, new):
                return
            checked_target(path, overwrite)
            _flush(new, target)
            if target.exists():
                _keep_other_files(target, new)
                _keep_owner(target, new)
                target.rename(work / "old")
            new.rename(target)
        finally:
            _clean_up(work, target)
