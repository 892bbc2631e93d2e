"""The layer names and patterns of a `quantization_config`, matched in bounded time."""

import fnmatch
import math
import re
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from lowprec.checkpoints import limits
from lowprec.checkpoints.files import CONFIG, require
from lowprec.errors import ArgumentError

REGEX_PREFIX = "re:"
_WILDCARD = re.compile(r"[*?\[]")
_COUNTED_REPEAT = re.compile(r"\{(\d+)")
# Far more than an ordinary match takes, so that only backtracking uses up the time limit.
_FREE_SECONDS_PER_MATCH = 5e-5


def _size(pattern: str) -> float:
    """At least its length with every counted repeat written out, which is how it is compiled."""
    return len(pattern) * math.prod(max(float(count), 1) for count in _COUNTED_REPEAT.findall(pattern))


def _compiled(pattern: str, expression: str) -> Any:
    """`regex`, unlike `re`, can give up on a match."""
    regex = require("regex")
    try:
        re.compile(expression)  # the syntax is `re`'s
        return regex.compile(expression)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression ({error})") from None


def _runs_of_parts(name: str) -> Iterator[str]:
    parts = name.split(".")
    for start in range(len(parts)):
        for end in range(start, len(parts)):
            yield ".".join(parts[start : end + 1])


class PatternList:
    """Each entry is a name, a glob, or a regular expression after `re:`. A bad one raises ValueError."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._places = {entry: place for place, entry in enumerate(dict.fromkeys(entries))}
        patterns = [each for each in self._places if each.startswith(REGEX_PREFIX) or _WILDCARD.search(each)]
        if len(patterns) > limits.PATTERNS:
            raise ValueError(f"it has {len(patterns):,} patterns, and the limit is {limits.PATTERNS:,}")
        if sum(map(_size, patterns)) > limits.PATTERN_CHARACTERS:
            raise ValueError(
                f"its globs and regular expressions, such as {max(patterns, key=_size)!r:.80}, are past "
                f"the limit of {limits.PATTERN_CHARACTERS:,} characters with their repeats written out"
            )
        self._globs = [each for each in patterns if not each.startswith(REGEX_PREFIX)]
        self._expressions = {
            each: _compiled(each, each.removeprefix(REGEX_PREFIX))
            for each in patterns
            if each.startswith(REGEX_PREFIX)
        }
        self._seconds_left = limits.PATTERN_SECONDS

    @cached_property
    def _whole_globs(self) -> dict[str, Any]:
        return {each: _compiled(each, fnmatch.translate(each)) for each in self._globs}

    @cached_property
    def _inner_globs(self) -> dict[str, Any]:
        return {each: _compiled(each, fnmatch.translate(f"*.{each}.*")) for each in self._globs}

    def _matching(self, patterns: dict[str, Any], name: str) -> list[str]:
        found = []
        for pattern, compiled in patterns.items():
            start = time.thread_time()
            try:
                if compiled.match(name, timeout=limits.PATTERN_SECONDS):
                    found.append(pattern)
            except TimeoutError:
                self._seconds_left = 0
            self._seconds_left -= time.thread_time() - start - _FREE_SECONDS_PER_MATCH
            if self._seconds_left <= 0:
                raise ArgumentError(
                    f"{CONFIG}: matching the pattern {pattern!r:.80} takes more than the limit of "
                    f"{limits.PATTERN_SECONDS:g} s; simplify it."
                )
        return found

    def __contains__(self, entry: str) -> bool:
        return entry in self._places

    def fitting(self, names: Iterable[str]) -> list[str]:
        """The entries that fit a whole name, in order. A regular expression need only fit its start."""
        found = []
        for name in names:
            found += self._matching(self._expressions, name) + self._matching(self._whole_globs, name)
            if name in self:
                found.append(name)
        return sorted(found, key=self._places.__getitem__)

    def covers(self, name: str) -> bool:
        """Whether an entry fits the layer, or a module that holds it."""
        return bool(
            any(run in self._places for run in _runs_of_parts(name))
            or self._matching(self._expressions, name)
            or self._matching(self._inner_globs, f".{name}.")
        )
