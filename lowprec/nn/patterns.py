"""The names, globs and regular expressions by which a user picks layers."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

from lowprec.errors import ArgumentError

DEFAULT_SKIP = ("lm_head",)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name or glob fits some run of whole parts of the dotted name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


class Patterns:
    """A user's names, globs and `re:` patterns. Names are looked up, since there may be one a layer."""

    def __init__(self, argument: str, patterns: Any) -> None:
        is_single = isinstance(patterns, str) or not isinstance(patterns, Iterable)
        self._argument = argument
        self._order: dict[str, int] = {}
        self._globs: list[str] = []
        self._regexes: dict[str, re.Pattern[str]] = {}
        for index, pattern in enumerate([patterns] if is_single else patterns):
            if not isinstance(pattern, str):
                raise ArgumentError(f"{argument} must hold layer names or patterns, not {pattern!r:.60}.")
            self._order.setdefault(pattern, index)
            if pattern.startswith("re:"):
                try:
                    self._regexes[pattern] = re.compile(pattern.removeprefix("re:"))
                except re.error as error:
                    raise ArgumentError(f"{pattern!r} in {argument} is not valid: {error}.") from None
            elif set(pattern) & set("*?["):
                self._globs.append(pattern)

    def matching(self, name: str) -> list[str]:
        """The patterns that fit, in the order given."""
        parts = name.split(".")
        runs = {".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2)}
        found = [run for run in runs if run in self._order]
        found += [glob for glob in self._globs if matches(name, [glob])]
        unwrapped = name.removesuffix(".base_layer")
        found += [pattern for pattern, regex in self._regexes.items() if regex.match(unwrapped)]
        return sorted(found, key=self._order.__getitem__)

    def used_by(self, names: Iterable[str]) -> set[str]:
        return {pattern for name in names for pattern in self.matching(name)}

    def check_each_matches(self, names: Iterable[str]) -> None:
        used = self.used_by(names)
        for pattern in self._order:
            if pattern not in used and pattern not in DEFAULT_SKIP:
                raise ArgumentError(
                    f"{pattern!r} in {self._argument} matches no layer. A name or glob must fit whole parts "
                    "of a name in model.named_modules(), and a re: pattern a layer's name from its start."
                )
