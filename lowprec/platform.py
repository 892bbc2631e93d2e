"""What kind of chip a device is, or pretends to be."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FN, FNUZ
from lowprec.torch_shims import untraced

KIB = 1024
# The most shared memory that one CTA may use. An unlisted chip gets its vendor's least.
_SHARED_MEMORY = {
    "nvidia": 99 * KIB,
    "sm_80": 163 * KIB,
    "sm_90": 227 * KIB,
    "sm_100": 227 * KIB,
    "sm_103": 227 * KIB,
    "amd": 64 * KIB,
    "gfx950": 160 * KIB,
}
_AMD_FP8_MMA_DTYPES = {"gfx942": FNUZ, "gfx950": FN, "gfx1200": FN, "gfx1201": FN}
_PRETENDED_SMS = 128


class Target(NamedTuple):
    """A kind of chip. It is plain facts, so any machine can reason about any chip."""

    arch: str  # "sm_90", "gfx942", or a device type such as "cpu"
    vendor: str | None = None  # "nvidia", "amd", or None
    num_sms: int = 1  # SMs, or CUs on AMD

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability times ten. 0 elsewhere: ROCm's own numbers mean something else."""
        return int(self.arch[3:]) if self.vendor == "nvidia" else 0

    @property
    def fp8_mma_dtype(self) -> torch.dtype | None:
        """The FP8 type that the tensor cores multiply, if any."""
        return FN if self.sm >= 89 else _AMD_FP8_MMA_DTYPES.get(self.arch)

    @property
    def has_fp4_mma(self) -> bool:
        return self.sm in (100, 103, 120, 121)

    @property
    def fp8_sums_are_coarse(self) -> bool:
        """Ada's and Hopper's FP8 tensor cores cut a sum to about 14 bits, which float32 would show."""
        return self.sm in (89, 90)

    @property
    def fp8_dtype(self) -> torch.dtype:
        return FNUZ if self.arch == "gfx942" else FN

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def shared_memory(self) -> int:
        return _SHARED_MEMORY.get(self.arch) or _SHARED_MEMORY[self.vendor or "amd"]


def parse_target(name: str) -> Target:
    arch = str(name).strip().lower().partition(":")[0]
    if arch == "cpu":
        return Target(arch)
    if sm := re.fullmatch(r"sm_?([1-9]\d{1,2})[af]?", arch):
        return Target(f"sm_{sm[1]}", "nvidia", _PRETENDED_SMS)
    if re.fullmatch(r"gfx[1-9][0-9a-f]{2,3}", arch):
        return Target(arch, "amd", _PRETENDED_SMS)
    raise ArgumentError(f"Unknown target {name!r}: name a chip, as in sm_90, sm_121 or gfx942, or cpu.")


def parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"{device!r} is not a device: name one, as in 'cpu' or 'cuda:0'.") from None


detected: dict[torch.device, Target] = {}


def real_target(device: torch.device) -> Target:
    """The chip behind a tensor's device."""
    if torch.compiler.is_dynamo_compiling():
        return Target(*_untraced_facts(device))
    return detected.get(device) or detected.setdefault(device, _detect(device))


@untraced
def _untraced_facts(device: torch.device) -> tuple[Any, ...]:
    """A trace that filled `detected` would fail its own guards."""
    return tuple(real_target(device))


def _detect(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type)
    chip = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(chip.gcnArchName.partition(":")[0], "amd", chip.multi_processor_count)
    return Target(f"sm_{chip.major}{chip.minor}", "nvidia", chip.multi_processor_count)


class TargetOverride(NamedTuple):
    target: Target
    device: torch.device | None  # None: every device


# Innermost first. A plain list, so that torch.compile sees a change and traces again.
pretences: list[TargetOverride] = []


def pretended_target(device: torch.device) -> Target | None:
    for target, chosen in pretences:
        if chosen is None or (chosen.type == device.type and chosen.index in (None, device.index)):
            return target
    return None


def target_of(device: torch.device) -> Target:
    return pretended_target(device) or real_target(device)


def fp8_dtype_after_move(source: torch.device, destination: torch.device) -> torch.dtype | None:
    """The type that the new chip multiplies. None if it has no FP8 MMA, or if the chip stays the same."""
    moves = source != destination or pretended_target(destination) is not None
    return target_of(destination).fp8_mma_dtype if moves else None


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Vendors' kernels run on the current device, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being recorded into a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
