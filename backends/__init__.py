"""The table of backends, best first. A backend is its implementations, which hold all its facts."""

from typing import Any, NamedTuple

from lowprec.backends import reference, torch_mm, triton
from lowprec.backends.amd.aiter import attention as aiter_attention
from lowprec.backends.amd.aiter import experts as aiter_experts
from lowprec.backends.amd.aiter import gemm as aiter_gemm
from lowprec.backends.amd.aiter import quantize as aiter_quantize
from lowprec.backends.nvidia import flashinfer, flashinfer_experts, hopper
from lowprec.interfaces import Implementation

REFERENCE = "reference"


class Backend(NamedTuple):
    implementations: tuple[Implementation[Any, Any], ...]

    def find(self, operation: str) -> Implementation[Any, Any] | None:
        return next((item for item in self.implementations if item.operation == operation), None)


BACKENDS = {
    "flashinfer": Backend(
        (flashinfer.FlashInferQuantizer(), flashinfer.FlashInferMM(), flashinfer_experts.FlashInferMoE())
    ),
    "aiter": Backend(
        (
            aiter_quantize.AiterQuantizer(),
            aiter_gemm.AiterMM(),
            aiter_attention.AiterAttention(),
            aiter_experts.AiterMoE(),
        )
    ),
    "hopper": Backend(hopper.IMPLEMENTATIONS),
    "torch": Backend((torch_mm.TorchMM(),)),
    "triton": Backend(triton.IMPLEMENTATIONS),
    REFERENCE: Backend(reference.IMPLEMENTATIONS),
}
