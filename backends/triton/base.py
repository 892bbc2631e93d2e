"""What the implementations of the `triton` backend share."""

from collections.abc import Collection

from lowprec.envconfig.settings import Settings
from lowprec.formats import Format, family
from lowprec.interfaces import (
    Problem,
    unmet,
)


class TritonKernel:
    formats: Collection[Format | str] = family("nvfp4", "fp8", "mx")

    def drawbacks(self, problem: Problem, settings: Settings) -> list[str]:
        return unmet((problem.target.vendor, "Triton's interpreter is for tests"))
