"""Showing names and text as they are: never as markup, emoji codes or terminal commands."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

MIB = 2**20
# Control characters, line separators, what reverses the writing direction, and a path's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` on one line, with each control character written as Python's escape."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


class TextConsole(Console):
    """Every string goes through `printable`, also in a table's cells and title. So print line by line."""

    def render_str(self, text: str, **options: Any) -> Text:
        literal: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "highlighter": None}
        return super().render_str(printable(text), **options | literal)
