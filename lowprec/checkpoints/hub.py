"""Finding a checkpoint's folder, on the disk or on the hub."""

import glob
import os
from pathlib import Path, PurePosixPath

from lowprec.checkpoints.files import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    WEIGHTS,
    require,
    weight_map,
)
from lowprec.errors import ArgumentError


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


def folder_of(
    source: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
) -> Path:
    """A local folder, or the download of a hub name."""
    if not isinstance(subfolder, str) or subfolder.startswith("/") or ".." in PurePosixPath(subfolder).parts:
        raise ArgumentError(f"subfolder must be a path inside the checkpoint, not {subfolder!r}.")
    if folder := local_folder(source):
        if revision is not None:
            raise ArgumentError(f"revision is for a hub name, and {source} is a folder.")
        return folder / subfolder

    def download(names: list[str], revision: str | None) -> Path:
        hub = require("huggingface_hub")
        patterns = [glob.escape(str(PurePosixPath(subfolder, name))) for name in names]
        credentials = {} if token is None else {"token": token}
        try:
            return Path(
                hub.snapshot_download(source, revision=revision, allow_patterns=patterns, **credentials)
            )
        except Exception as error:
            cause = " ".join(str(error).split())
            raise ArgumentError(f"{source} is not a folder, and the hub did not give it: {cause}") from error

    snapshot = download([CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, INDEX, WEIGHTS], revision)
    folder = snapshot / subfolder
    if not (folder / WEIGHTS).is_file() and (folder / INDEX).is_file():
        shards = {str(name) for name in weight_map(folder / INDEX).values()}
        # A snapshot is named for its commit, so a push in between changes nothing.
        download(sorted(name for name in shards if name.endswith(".safetensors")), snapshot.name)
    return folder
