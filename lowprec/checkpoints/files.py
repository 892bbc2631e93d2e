"""A checkpoint's folder: its JSON files, and its tensors one at a time."""

import glob
import importlib
import json
import math
import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError, UnsupportedError

CONFIG = "config.json"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_BYTES = {"64": 8, "32": 4, "16": 2}


def needed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(f"Checkpoints need {module}; install lowprec's models extra.") from None


def local_folder(source: str | os.PathLike[str]) -> Path | None:
    """None for a hub name."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"A checkpoint is a folder or a hub name, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if os.path.isdir(path):
        return path
    is_name = isinstance(source, str) and source[:1] not in (".", "/", "~") and source[-1:] != "/"
    if os.path.exists(path) or not is_name or os.fspath(source).count("/") > 1:
        raise ArgumentError(f"Cannot load {source}: it is not a folder.")
    return None


def folder_of(source: str | os.PathLike[str]) -> Path:
    """A local folder, or the download of a hub name."""
    if folder := local_folder(source):
        return folder
    source = os.fspath(source)
    folder = _download(source, ["*config.json", _INDEX, _SINGLE])
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return folder
    shards = {str(name) for name in _places(folder / _INDEX).values()}
    return _download(source, sorted(glob.escape(name) for name in shards if name.endswith(".safetensors")))


def _download(source: str, patterns: list[str]) -> Path:
    hub = needed("huggingface_hub")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=patterns))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"{source} is not a folder, and the hub did not give it: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ArgumentError(f"{path} must hold a JSON object, not {content!r:.40}.")
    return content


class Entry(NamedTuple):
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.values * _BYTES.get(self.dtype[-2:], 1)


def _opened(file: Path) -> Any:
    safetensors = needed("safetensors")
    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError) as error:
        raise ArgumentError(f"{file} is truncated or damaged ({error}); get it again.") from None


def _entries(file: Path) -> dict[str, Entry]:
    with _opened(file) as opened:
        names = opened.keys()
        slices = {name: opened.get_slice(name) for name in names}
        return {name: Entry(file, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}


def _shard(index: Path, tensor: str, name: object) -> Path:
    """Judged by its name: a hub's cache makes every file a link to somewhere else."""
    paths = [kind(name) for kind in (PurePosixPath, PureWindowsPath)] if isinstance(name, str) else []
    if not paths or any(path.anchor or ".." in path.parts for path in paths):
        raise ArgumentError(f"{index} puts {tensor} in {name!r}, which is outside its folder.")
    file = index.parent / str(name)
    if file.suffix != ".safetensors":
        raise ArgumentError(f"{index} puts {tensor} in {name!r}, but only safetensors files are read.")
    # Path.is_file would raise for a name that is too long.
    if not os.path.isfile(file):
        raise ArgumentError(f"{file} is missing, and {index.name} puts {tensor} in it.")
    return file


def _places(index: Path) -> dict[str, Any]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ArgumentError(f"{index} has no weight_map from tensors to files.")
    return places


def _sharded_entries(index: Path) -> dict[str, Entry]:
    files = {tensor: _shard(index, tensor, name) for tensor, name in _places(index).items()}
    entries: dict[str, Entry] = {}
    for file in dict.fromkeys(files.values()):
        for name, entry in _entries(file).items():
            if entries.setdefault(name, entry) is not entry:
                raise ArgumentError(f"{name} is in both {entries[name].file} and {file}.")
    for name, file in files.items():
        if name not in entries:
            raise ArgumentError(f"{file} lacks {name}, which {index.name} puts there.")
    return entries


class Tensors:
    """The tensors of a folder. `unread` keeps count, so that none is passed over in silence."""

    def __init__(self, folder: Path) -> None:
        self.listing = folder / (_SINGLE if (folder / _SINGLE).is_file() else _INDEX)
        if not self.listing.is_file():
            raise ArgumentError(f"{folder} has neither {_SINGLE} nor {_INDEX}; only safetensors is read.")
        self.entries = (
            _entries(self.listing) if self.listing.name == _SINGLE else _sharded_entries(self.listing)
        )
        self.unread = set(self.entries)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def error(self, name: str, fault: str) -> ArgumentError:
        return ArgumentError(f"{self.entries[name].file if name in self else self.listing}: {name} {fault}.")

    def read(self, name: str) -> torch.Tensor:
        """Mapped from its file, so only the parts that are used are read. Copy what is to be kept."""
        if name not in self:
            raise self.error(name, "is missing")
        self.unread.discard(name)
        with _opened(self.entries[name].file) as opened:
            return opened.get_tensor(name)
