"""The exceptions and the warning that lowprec raises."""

import difflib
import warnings
from collections.abc import Iterable


class LowprecError(Exception):
    """The base of every error that lowprec raises."""


class ArgumentError(LowprecError, ValueError):
    """An argument or a file is not what the call needs."""


class FlagError(LowprecError, ValueError):
    """A flag has a value that it cannot take."""


class UnsupportedError(LowprecError, RuntimeError):
    """The request is well formed, but nothing here can carry it out."""


class LowprecWarning(UserWarning):
    """The result is right, but something was probably not meant."""


def suggest(given: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(given), names, n=1)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from {', '.join(names)}."


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, LowprecWarning, stacklevel=2)
        _warned.add(message)
