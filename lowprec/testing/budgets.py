"""What each backend is held to."""

from typing import NamedTuple

from lowprec.backends.amd.aiter import package
from lowprec.backends.nvidia import flashinfer


class Budget(NamedTuple):
    """The defaults are lowprec's own promises."""

    # Its quantizer gives the reference's bytes, it rounds a GEMM once, and it repeats bit for bit.
    exact: bool = True
    # The error of a batched `linear`, if that quantizes its input by a rule of its own.
    batched_linear_error: float | None = None
    # The error of a layer of experts, if that quantizes its activations by a rule of its own.
    experts_error: float | None = None
    # Times the usual time limit, for a library that builds a kernel for minutes at its first use.
    patience: int = 1


VENDORS = {
    flashinfer.NAME: Budget(exact=False, experts_error=0.25, patience=15),
    package.NAME: Budget(exact=False, batched_linear_error=0.1, experts_error=0.15, patience=15),
    "torch": Budget(exact=False),
}


def budget_of(backend: str) -> Budget:
    return VENDORS.get(backend, Budget())
