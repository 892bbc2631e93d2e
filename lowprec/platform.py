"""What kind of chip a device is, or pretends to be."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import FN, FNUZ
from lowprec.torch_shims import untraced

KIB = 1024
_PRETENDED_SMS = 128


class Chip(NamedTuple):
    family: str
    shared_memory: int  # the most that one CTA may use
    mma: str  # its tensor cores' best instruction
    fp8: torch.dtype | None  # the FP8 type that they multiply
    block_scales: tuple[str, ...]  # the families of formats whose scales they apply
    products: dict[str, int]  # each with the SMs that its driver reports: CUs on CDNA, pairs of CUs on RDNA


_ALL = ("nvfp4", "mx")
CHIPS = {
    "sm_80": Chip("Ampere", 163 * KIB, "mma.sync", None, (), {"A100": 108}),
    "sm_86": Chip("Ampere", 99 * KIB, "mma.sync", None, (), {"A10": 72, "RTX 3090": 82}),
    "sm_89": Chip("Ada", 99 * KIB, "mma.sync", FN, (), {"L4": 58, "L40S": 142, "RTX 4090": 128}),
    "sm_90": Chip("Hopper", 227 * KIB, "wgmma", FN, (), {"H100": 132, "H200": 132, "GH200": 132, "H20": 78}),
    "sm_100": Chip("Blackwell", 227 * KIB, "tcgen05", FN, _ALL, {"B200": 148, "GB200": 152}),
    "sm_103": Chip("Blackwell", 227 * KIB, "tcgen05", FN, _ALL, {"B300": 148, "GB300": 152}),
    "sm_107": Chip("Rubin", 227 * KIB, "tcgen05", FN, _ALL, {}),
    "sm_110": Chip("Blackwell", 227 * KIB, "tcgen05", FN, _ALL, {"Jetson Thor": 20}),
    "sm_120": Chip(
        "Blackwell", 99 * KIB, "mma.sync", FN, _ALL, {"RTX 5080": 84, "RTX 5090": 170, "RTX PRO 6000": 188}
    ),
    "sm_121": Chip("Blackwell", 99 * KIB, "mma.sync", FN, _ALL, {"DGX Spark": 48, "GB10": 48}),
    "gfx90a": Chip("CDNA 2", 64 * KIB, "mfma", None, (), {"MI210": 104, "MI250": 104, "MI250X": 110}),
    "gfx942": Chip("CDNA 3", 64 * KIB, "mfma", FNUZ, (), {"MI300X": 304, "MI300A": 228, "MI325X": 304}),
    "gfx950": Chip("CDNA 4", 160 * KIB, "mfma", FN, ("mx",), {"MI350X": 256, "MI355X": 256}),
    "gfx1100": Chip("RDNA 3", 64 * KIB, "wmma", None, (), {"RX 7900 XTX": 48, "W7900": 48}),
    "gfx1151": Chip("RDNA 3.5", 64 * KIB, "wmma", None, (), {"Strix Halo": 20, "8060S": 20}),
    "gfx1200": Chip("RDNA 4", 64 * KIB, "wmma", FN, (), {"RX 9060 XT": 16}),
    "gfx1201": Chip("RDNA 4", 64 * KIB, "wmma", FN, (), {"RX 9070 XT": 32, "R9700": 32}),
    "gfx1250": Chip("CDNA 5", 320 * KIB, "wmma", FN, ("mx",), {"MI400": 256}),
}
# A chip that is not listed gets the least that its vendor's have. NVIDIA's all multiply FP8 since Ada.
_UNLISTED = Chip("unlisted", 64 * KIB, "wmma", None, (), {})
_UNLISTED_CDNA = _UNLISTED._replace(mma="mfma")
_UNLISTED_NVIDIA = _UNLISTED._replace(shared_memory=99 * KIB, mma="mma.sync")
_UNLISTED_SINCE_ADA = _UNLISTED_NVIDIA._replace(fp8=FN)
_BRANDS = re.compile(r"\b(nvidia|geforce|amd|instinct|radeon|ai|pro|rtx|rx|agx|jetson|dgx)(?![a-z])|[\W_]")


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
    def is_listed(self) -> bool:
        return self.arch in CHIPS

    @property
    def chip(self) -> Chip:
        if self.is_listed:
            return CHIPS[self.arch]
        if self.vendor == "nvidia":
            return _UNLISTED_SINCE_ADA if self.sm >= 89 else _UNLISTED_NVIDIA
        return _UNLISTED_CDNA if self.arch.startswith("gfx9") else _UNLISTED

    @property
    def fp8_mma_dtype(self) -> torch.dtype | None:
        """The FP8 type that the tensor cores multiply, if any."""
        return self.chip.fp8

    @property
    def has_fp4_mma(self) -> bool:
        """For NVFP4, with the instructions that convert to it."""
        return "nvfp4" in self.chip.block_scales

    @property
    def fp8_sums_are_coarse(self) -> bool:
        """Ada's and Hopper's FP8 tensor cores cut a sum to about 14 bits, which float32 would show."""
        return self.sm in (89, 90)

    @property
    def fp8_dtype(self) -> torch.dtype:
        return self.chip.fp8 or FN

    @property
    def warp_size(self) -> int:
        return 64 if self.chip.mma == "mfma" else 32

    @property
    def shared_memory(self) -> int:
        return self.chip.shared_memory


def _gpu(arch: str, num_sms: int) -> Target:
    return Target(arch, "amd" if arch.startswith("gfx") else "nvidia", num_sms)


def _model_number(product: str) -> str:
    return _BRANDS.sub("", product.lower().replace("_", " "))


def _product(name: str) -> Target:
    products = {product: arch for arch, chip in CHIPS.items() for product in chip.products}
    for product, arch in products.items():
        # "RTX 6000" is a Turing and an Ada card too, so there the words count.
        is_other_6000 = "6000" in product and "pro" not in name.lower()
        if _model_number(product) == _model_number(name) and not is_other_6000:
            return _gpu(arch, CHIPS[arch].products[product])
    raise ArgumentError(
        f"Unknown target {name!r}: name a chip, as in sm_90 or gfx942, or cpu, or a product: "
        f"{suggest(name.upper(), products)}"
    )


def parse_target(name: str) -> Target:
    """From an architecture or a product's name. Only a product has its true count of SMs."""
    arch = str(name).strip().lower().partition(":")[0]
    if arch == "cpu":
        return Target(arch)
    if sm := re.fullmatch(r"sm_?([1-9]\d{1,2})[af]?", arch):
        return _gpu(f"sm_{sm[1]}", _PRETENDED_SMS)
    if re.fullmatch(r"gfx[1-9][0-9a-f]{2,3}", arch):
        return _gpu(arch, _PRETENDED_SMS)
    return _product(str(name))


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
