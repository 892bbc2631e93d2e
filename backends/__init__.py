"""The table of backends, best first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lowprec.backends import native, portable, reference
from lowprec.interfaces import Implementation

REFERENCE = "reference"


class Backend(NamedTuple):
    implementations: tuple[Implementation[Any, Any], ...]
    # Reasons to prefer a later backend for a problem that this one can run.
    drawbacks: Callable[[Any], list[str]] = lambda problem: []

    def find(self, operation: str) -> Implementation[Any, Any] | None:
        return next((item for item in self.implementations if item.operation == operation), None)


BACKENDS = {
    "torch": Backend((native.TorchMM(),), native.drawbacks),
    "triton": Backend(
        (portable.TritonQuantizer(), portable.TritonDequantizer(), portable.TritonMM()), portable.drawbacks
    ),
    REFERENCE: Backend(
        (reference.ReferenceQuantizer(), reference.ReferenceDequantizer(), reference.ReferenceMM())
    ),
}
