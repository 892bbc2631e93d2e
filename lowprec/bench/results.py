"""What a case reports, and the check that comes before its clock."""

from dataclasses import dataclass
from typing import Any

import torch

from lowprec.errors import LowprecError

OURS = "lowprec"
COPY = "copy"
BF16 = "bf16"
TORCH = "torch"
HUMMING = "humming"
W4A16 = "our w4a16"
NON_MX = "our non-mx"
FLASHINFER = "flashinfer"
DEEPGEMM = "deepgemm"
TRITON_KERNELS = "triton_kernels"
TORCHAO = "torchao"
BEST_PEER = "best peer"
_ROW_ERROR = 5e-3
# Peers may round twice. This only has to show that they compute the same thing.
_PEER_ROW_ERROR = 2e-2
# Another quantizer may round an input the other way.
OTHER_ROUNDING = 3e-2


@dataclass(frozen=True)
class QuantizeResult:
    case: str
    backend: str | None
    microseconds: float
    terabytes_per_second: float
    share_of_copy: float


@dataclass(frozen=True)
class GemmResult:
    recipe: str
    m: int
    n: int
    k: int
    backend: str | None
    microseconds: dict[str, float]
    row_error: float
    bits_per_weight: float
    memory_microseconds: float  # to move its operands and result once, at the speed of a copy


@dataclass(frozen=True)
class Comparison:
    case: str
    groups: tuple[str, ...]  # the means that it counts towards
    backend: str | None
    microseconds: dict[str, float]
    row_error: float
    share_of_copy: float | None = None


def gaussian(*shape: int, device: torch.device | str = "cuda") -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def checked_error(name: str, case: str, result: Any, expected: torch.Tensor, allowance: float = 0.0) -> float:
    error = ((result.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error < (_ROW_ERROR if name == OURS else _PEER_ROW_ERROR) + allowance:
        raise LowprecError(f"{name} has a row error of {error:.2g} in {case}; it was not timed.")
    return error
