"""How large a checkpoint's description may be. Each limit is far above the largest published model's."""

import re
from pathlib import Path
from typing import Any

from lowprec.errors import ArgumentError

CONFIG_BYTES = 32 * 2**20
INDEX_BYTES = 128 * 2**20
TENSORS = 1_000_000
LAYERS = 4096
LABELS = 2**18
COMPUTED_BUFFER_BYTES = 4 * 2**30
PATTERNS = 4096  # globs and regular expressions; plain names are looked up in a table
PATTERN_CHARACTERS = 2**17
PATTERN_SECONDS = 1.0

# The config classes of transformers loop over these fields as they are built.
_COUNTS = ((re.compile(r"(layer|block|depth)s?$"), LAYERS), (re.compile(r"^num_labels$"), LABELS))


def check_counts(config: dict[str, Any], file: Path) -> None:
    """Refuse a config with too many layers or labels, also in its nested configs."""
    sections = [config]
    while sections:
        for field, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            elif isinstance(value, int):
                for names, most in _COUNTS:
                    if value > most and names.search(field) and "_per_" not in field:
                        raise ArgumentError(f"{file}: {field} is {value}, and the limit is {most:,}.")


def most_parameters(stored_tensors: int) -> int:
    """A model may have more parameters than its checkpoint has tensors, since tied ones are stored once."""
    return 2 * stored_tensors + 4096
