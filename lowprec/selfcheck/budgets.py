"""How far a backend may be from the reference."""

from typing import NamedTuple

import torch

from lowprec.backends.amd.aiter import package
from lowprec.backends.nvidia import flashinfer

# Of one row, relative to its length. Rounding to bfloat16 alone costs up to 2^-8.
PRODUCT_ERROR = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 5e-4}
TWO_ROUNDINGS = 1.6
ATTENTION_ERROR = 1e-2
# Queries and probabilities each lose up to 1/16.
FP8_ATTENTION_ERROR = 0.12
# What an inexact quantizer may add to the reference's own error.
QUANTIZE_ERROR = 5e-2
# The share of a fused SiLU's bytes that may differ, because exp does between devices.
SILU_BYTES = 1e-2


class Budget(NamedTuple):
    """The defaults are lowprec's own promises."""

    # Its quantizer gives the reference's bytes, it rounds a product once, and it repeats bit for bit.
    exact: bool = True
    # The error of a batched `linear`, if that quantizes its input by a rule of its own.
    batched_linear_error: float | None = None
    # Times the usual time limit, for a library that builds a kernel for minutes at its first use.
    patience: int = 1


VENDORS = {
    flashinfer.NAME: Budget(exact=False, patience=15),
    # Reaching 240 in fnuz rounds every value differently, and the two errors add up.
    package.NAME: Budget(exact=False, batched_linear_error=0.1, patience=15),
    "torch": Budget(exact=False),
}


def budget_of(backend: str) -> Budget:
    return VENDORS.get(backend, Budget())
