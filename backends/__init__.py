"""The table of backends, best first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lowprec.backends import reference, torch_mm, triton
from lowprec.backends.amd.aiter import attention, gemm, package, quantize
from lowprec.backends.nvidia import flashinfer, hopper
from lowprec.envconfig.settings import Settings
from lowprec.interfaces import Implementation, MMProblem

REFERENCE = "reference"


class Backend(NamedTuple):
    implementations: tuple[Implementation[Any, Any], ...]
    # Reasons to prefer a later backend for a problem that this one can run.
    drawbacks: Callable[[Any, Settings], list[str]] = lambda problem, settings: []
    # Whether the kernel must give a known answer before it is trusted.
    needs_check: Callable[[Any], bool] = lambda problem: False
    # Whether its product takes over `problem.quantize`, and so plans a FusedPlan.
    fuses: Callable[[MMProblem], bool] = lambda problem: False
    # The backend whose quantizer its FusedPlan runs, if it has none of its own.
    quantizes_with: str | None = None

    def find(self, operation: str) -> Implementation[Any, Any] | None:
        return next((item for item in self.implementations if item.operation == operation), None)


BACKENDS = {
    flashinfer.NAME: Backend(
        (flashinfer.FlashInferQuantizer(), flashinfer.FlashInferMM()),
        flashinfer.drawbacks,
        lambda problem: True,
    ),
    package.NAME: Backend(
        (quantize.AiterQuantizer(), gemm.AiterMM(), attention.AiterAttention()),
        needs_check=lambda problem: True,
        fuses=gemm.fuses,
    ),
    hopper.NAME: Backend(
        (hopper.HopperMM(),), hopper.drawbacks, lambda problem: True, hopper.fuses, "triton"
    ),
    "torch": Backend((torch_mm.TorchMM(),), torch_mm.drawbacks, lambda problem: True),
    "triton": Backend(triton.IMPLEMENTATIONS, triton.drawbacks, triton.needs_check, triton.fuses),
    REFERENCE: Backend(reference.IMPLEMENTATIONS),
}
