"""Which versions of transformers we serve."""

from typing import Any

from packaging.specifiers import SpecifierSet

from lowprec.checkpoints.files import require
from lowprec.errors import UnsupportedError

VERSIONS = SpecifierSet(">=5.17,<6", prereleases=True)


def require_transformers() -> Any:
    transformers = require("transformers")
    if transformers.__version__ not in VERSIONS:
        raise UnsupportedError(
            f"lowprec works with transformers{VERSIONS}, and {transformers.__version__} is installed."
        )
    return transformers
