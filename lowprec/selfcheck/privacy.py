"""Keeping the user's name, home folder and machine out of a report, which is for a public bug tracker."""

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import lowprec

_USER = "<user>"
_GPU_ID = re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*")
_PATH_START = r"(?<![\w./~-])"
_ABSOLUTE_PATH = re.compile(rf"{_PATH_START}~?/[^\s\"']+")


def _user_name() -> str | None:
    # A container may run as a user who has no name.
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def _replaced(text: str, folders: set[str], end: str, by: str) -> str:
    spellings = {spell(folder) for folder in folders for spell in (os.path.abspath, os.path.realpath)}
    for folder in sorted(spellings - {"/"}, key=len, reverse=True):
        text = re.sub(_PATH_START + re.escape(folder) + end, by, text)
    return text


def anonymous(text: str) -> str:
    """With ~ for the home folder, and a placeholder for the user's name in any other path."""
    text = _replaced(text, {os.path.expanduser("~")}, r"(?![\w.-])", "~")
    if (name := _user_name()) is None:
        return text
    word = re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])")
    return _ABSOLUTE_PATH.sub(lambda path: word.sub(_USER, path[0]), text)


def restored(path: str) -> str:
    """A path from `anonymous` as it was, so that a report's command runs again."""
    return os.path.expanduser(path.replace(_USER, _user_name() or _USER))


def scrubbed(text: str) -> str:
    """`anonymous`, and each module's path starts at its package."""
    return anonymous(_replaced(text, {*sys.path, str(Path(lowprec.__file__).parents[1])}, "/", ""))


def public(value: Any) -> Any:
    """JSON data with every string `scrubbed`, and with no host's name and no GPU's serial number."""
    if isinstance(value, dict):
        return {key: public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public(item) for item in value]
    if not isinstance(value, str):
        return value
    text = _GPU_ID.sub(r"\1-<id>", scrubbed(value))
    # As NCCL and others write it in their logs. A bare word may be a backend or a GPU that it was named for.
    return re.sub(rf"(?<![\w.-]){re.escape(socket.gethostname())}(?=:\d)", "<host>", text)
