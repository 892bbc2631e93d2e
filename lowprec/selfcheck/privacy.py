"""Keeping the user's name and home folder out of a report, which is meant for a public bug tracker."""

import getpass
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import lowprec

_USER = "<user>"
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
