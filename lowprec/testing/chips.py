"""The chips that the tests cover, and standing in for one that is not here."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from lowprec import platform
from lowprec.backends.triton.support import interprets_dot_scaled
from lowprec.envconfig import state
from lowprec.formats import FNUZ
from lowprec.platform import parse_target, real_target
from lowprec.testing import pretend

# One chip for each set of instructions that a vendor's tensor cores have.
CHIPS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1201")


def default_device() -> torch.device:
    """The first GPU, or the CPU."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def is_here(chip: str) -> bool:
    return real_target(default_device()).arch == chip


def on_chip(chip: str) -> AbstractContextManager[object]:
    """The real chip where it is here, and `pretend` where not."""
    return nullcontext() if is_here(chip) else pretend(chip)


def can_run_kernels_of(chip: str) -> bool:
    """Whether this machine has all that our kernels for `chip` ask for."""
    here = real_target(default_device())
    target = parse_target(chip)
    if here.vendor is None:
        # The interpreter has every instruction but Blackwell's for NVFP4 and, if it is old, AMD's for MX
        # and for fnuz.
        needs_new_interpreter = target.chip.block_scales or target.fp8_mma_dtype == FNUZ
        return not target.has_fp4_mma and (not needs_new_interpreter or interprets_dot_scaled())
    return (
        target.fp8_mma_dtype is None and target.sm <= here.sm and target.shared_memory <= here.shared_memory
    )


@contextmanager
def with_kernels_of(chip: str) -> Iterator[None]:
    """Have the default device pass for `chip`, so that our kernels take its tiles and instructions."""
    device = default_device()
    here = real_target(device)
    platform.detected[device] = parse_target(chip)
    state.forget_plans()
    try:
        # Unlike Triton's kernels, `hopper`'s run on no other chip.
        with state.override(lowprec_disabled_backends="hopper"):
            yield
    finally:
        platform.detected[device] = here
        state.forget_plans()
