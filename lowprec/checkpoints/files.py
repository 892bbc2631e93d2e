"""A checkpoint's folder: its JSON files, and its tensors one at a time."""

import importlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import torch

from lowprec.checkpoints import limits
from lowprec.errors import ArgumentError, UnsupportedError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# A key of a safetensors file's metadata: the tensors that `save` carried over though the model has no use
# for them, one on each line.
CARRIED = "lowprec.carried"
# The model_type of a folder that holds any other module than a transformers model.
OWN_MODULE = "lowprec_module"
# Opening a file parses its whole header, and keeping it open keeps every page that was read in memory.
# So it stays open until this much is read for each of its tensors, which makes both costs small and linear.
_BYTES_PER_HEADER_ENTRY = 2048
# A large tensor is copied in pieces, each through a mapping of its own, or it would be in memory twice.
_FEWEST_BYTES_PER_PIECE = 2**22
_MOST_PIECES = 16


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(f"Checkpoints need {module}; install lowprec's models extra.") from None


def _version(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Raise if the checkpoint is replaced during the block, which may then have read parts of two."""
    versions = {file: _version(file) for file in (folder / CONFIG, *folder.glob("*.safetensors"))}
    try:
        yield
    finally:
        if any(_version(file) != version for file, version in versions.items()):
            raise ArgumentError(f"{folder} was replaced while it was being read; read it again.")


def read_json(path: Path, most_bytes: int = limits.CONFIG_BYTES) -> dict[str, Any]:
    try:
        # A pipe or a device has no size, and may have no end.
        size = path.stat().st_size
        text = path.read_bytes() if size <= most_bytes and path.is_file() else b""
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    if size > most_bytes:
        raise ArgumentError(f"{path} has {size:,} bytes, and the limit is {most_bytes // 2**20} MiB.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ArgumentError(f"{path} must hold a JSON object, not {content!r:.40}.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    limits.check_counts(config, folder / CONFIG)
    return config


class Entry(NamedTuple):
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    is_carried: bool

    @property
    def is_quantized(self) -> bool:
        return self.dtype.startswith(("F8", "F4", "U8"))

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.values * (int(bits[0]) if bits else 8) // 8


def _opened(file: Path) -> Any:
    safetensors = require("safetensors")
    try:
        file.open("rb").close()  # safetensors reports any file that it cannot open as missing
    except OSError as error:
        raise ArgumentError(f"Cannot read {file}: {error.strerror}.") from None
    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError) as error:
        raise ArgumentError(f"{file} is truncated or damaged ({error}); get it again.") from None


def _check_count(file: Path, tensors: int) -> None:
    if tensors > limits.TENSORS:
        raise ArgumentError(f"{file} brings the tensors to {tensors:,}, and the limit is {limits.TENSORS:,}.")


def _entries(file: Path) -> dict[str, Entry]:
    with _opened(file) as opened:
        names = opened.keys()
        _check_count(file, len(names))
        carried = set((opened.metadata() or {}).get(CARRIED, "").splitlines())
        slices = {name: opened.get_slice(name) for name in names}
        return {
            name: Entry(file, part.get_dtype(), tuple(part.get_shape()), name in carried)
            for name, part in slices.items()
        }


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


def weight_map(index: Path) -> dict[str, Any]:
    places = read_json(index, limits.INDEX_BYTES).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ArgumentError(f"{index} has no weight_map from tensors to files.")
    _check_count(index, len(places))
    return places


def weight_files(folder: Path) -> set[Path]:
    """The safetensors files of the model in a folder, whether or not they are whole."""
    files = {folder / WEIGHTS} if (folder / WEIGHTS).exists() else set()
    if (folder / INDEX).exists():
        names = {str(name) for name in weight_map(folder / INDEX).values()}
        files |= {folder / name for name in names if name.endswith(".safetensors")}
    return files


def _entries_of(files: Iterable[Path]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for file in dict.fromkeys(files):
        for name, entry in _entries(file).items():
            if entries.setdefault(name, entry) is not entry:
                raise ArgumentError(f"{name} is in both {entries[name].file} and {file}.")
        _check_count(file, len(entries))
    return entries


def _sharded_entries(index: Path) -> dict[str, Entry]:
    places = weight_map(index)
    files: dict[str, Path] = {}
    for tensor, place in places.items():
        if not isinstance(place, str) or place not in files:
            files[place] = _shard(index, tensor, place)
    entries = _entries_of(files.values())
    for name, place in places.items():
        if name not in entries:
            raise ArgumentError(f"{files[place]} lacks {name}, which {index.name} puts there.")
    return entries


class TensorSource:
    """A checkpoint's tensors by name. `unread` keeps count, so that none is passed over in silence."""

    unread: set[str]

    def __contains__(self, name: str) -> bool:
        raise NotImplementedError

    def _get(self, name: str) -> torch.Tensor:
        raise NotImplementedError

    def is_quantized(self, name: str) -> bool:
        """Whether the tensor exists, and holds codes."""
        return name in self and self._get(name).element_size() == 1

    def error(self, name: str, fault: str) -> ArgumentError:
        return ArgumentError(f"{name} {fault}.")

    def read(self, name: str) -> torch.Tensor:
        """Not a copy, so copy what is to be kept."""
        if name not in self:
            raise self.error(name, "is missing")
        self.unread.discard(name)
        return self._get(name)

    def pass_over(self, names: Iterable[str]) -> None:
        self.unread.difference_update(names)


class LoadedTensors(TensorSource):
    """Those that a host has read."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self.unread = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _get(self, name: str) -> torch.Tensor:
        return self._tensors[name]


class Tensors(TensorSource):
    """Those of a folder, or of these files in it. They are mapped, so only the parts in use are read."""

    def __init__(self, folder: Path, files: Sequence[Path] = ()) -> None:
        self.listing = folder / (WEIGHTS if (folder / WEIGHTS).is_file() else INDEX)
        if files:
            self.entries = _entries_of(files)
        elif not self.listing.is_file():
            raise ArgumentError(f"{folder} has neither {WEIGHTS} nor {INDEX}; only safetensors is read.")
        elif self.listing.name == WEIGHTS:
            self.entries = _entries(self.listing)
        else:
            self.entries = _sharded_entries(self.listing)
        self.unread = {name for name, entry in self.entries.items() if not entry.is_carried}
        self._counts = Counter(entry.file for entry in self.entries.values())
        self._open: dict[Path, tuple[Any, int]] = {}  # each file's mapping, and the bytes read through it

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def error(self, name: str, fault: str) -> ArgumentError:
        return ArgumentError(f"{self.entries[name].file if name in self else self.listing}: {name} {fault}.")

    def _get(self, name: str) -> torch.Tensor:
        entry = self.entries[name]
        opened, nbytes = self._open.pop(entry.file) if entry.file in self._open else (_opened(entry.file), 0)
        nbytes += entry.nbytes
        if nbytes < _BYTES_PER_HEADER_ENTRY * self._counts[entry.file]:
            self._open[entry.file] = (opened, nbytes)
        return opened.get_tensor(name)

    def copy(self, name: str) -> torch.Tensor:
        """It does not depend on its file."""
        whole = torch.empty_like(self.read(name))
        count = min(max(whole.nbytes // _FEWEST_BYTES_PER_PIECE, 1), _MOST_PIECES)
        for index, piece in enumerate(whole.view(-1).tensor_split(count)):
            piece.copy_(self._get(name).view(-1).tensor_split(count)[index])
        return whole

    def is_quantized(self, name: str) -> bool:
        return name in self.entries and self.entries[name].is_quantized
