"""Inputs, in float32 on the CPU. Each function takes a shape, and its name goes into a case's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from lowprec.formats import E2M1_MAX, FN, ceil_div

Values = Callable[[tuple[int, ...]], torch.Tensor]
View = Callable[[torch.Tensor], torch.Tensor]

_E2M1_TIES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# As many columns share a magnitude as share the smallest block of any format.
_SHORTEST_BLOCK = 16
_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


@contextmanager
def seeded() -> Iterator[None]:
    """Draw the same values each time, and leave the program's own random numbers as they were."""
    token = _generator.set(torch.Generator().manual_seed(0))
    try:
        yield
    finally:
        _generator.reset(token)


def gaussian(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, generator=_generator.get(), device="cpu", dtype=torch.float32)


def uniform(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.rand(shape, generator=_generator.get(), device="cpu", dtype=torch.float32)


def permutation(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=_generator.get(), device="cpu")


def bias(n: int, k: int) -> torch.Tensor:
    """As large as a sum of `k` terms, so that neither hides the other."""
    return gaussian((n,)) * k**0.5


def gated(x: torch.Tensor, activation: str = "silu") -> torch.Tensor:
    """What `silu_mul_quantize` or `gelu_mul_quantize` quantizes."""
    gate, up = x.float().chunk(2, -1)
    if activation == "silu":
        return (gate * gate.sigmoid() * up).to(x.dtype)
    form = "tanh" if activation == "gelu_tanh" else "none"
    return (torch.nn.functional.gelu(gate, approximate=form) * up).to(x.dtype)


def rms_normalized(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """What `rms_norm_quantize` quantizes."""
    factor = (
        x.double().square().mean(-1, keepdim=True) + torch.tensor(eps, dtype=torch.float32, device="cpu")
    ).rsqrt()
    return ((x.float() * factor.float()).to(x.dtype).float() * weight).to(x.dtype)


def repeated(pattern: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    count = math.prod(shape)
    return pattern.flatten().repeat(ceil_div(count, pattern.numel()))[:count].view(shape)


def every_byte(shape: tuple[int, ...]) -> torch.Tensor:
    return repeated(torch.arange(256).to(torch.uint8), shape)


def uneven(shape: tuple[int, ...]) -> torch.Tensor:
    """Gaussian, with a magnitude of its own for each row and each block, so that a misread scale shows."""
    rows = uniform((*shape[:-1], 1)) * 4 - 2
    blocks = uniform((ceil_div(shape[-1], _SHORTEST_BLOCK),)) * 4 - 2
    return gaussian(shape) * 2 ** (rows + blocks.repeat_interleave(_SHORTEST_BLOCK)[: shape[-1]])


def one_sign(shape: tuple[int, ...]) -> torch.Tensor:
    """The errors of a tensor core that truncates add up, and so does the sum."""
    return gaussian(shape).abs()


def tiny(shape: tuple[int, ...]) -> torch.Tensor:
    return uneven(shape) * 1e-17


def subnormal(shape: tuple[int, ...]) -> torch.Tensor:
    return uneven(shape) * 1e-42


def huge(shape: tuple[int, ...]) -> torch.Tensor:
    return uneven(shape) * 1e36


def zeros(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.zeros(shape)


def zero_rows(shape: tuple[int, ...]) -> torch.Tensor:
    x = uneven(shape)
    x[..., 0, :] = 0.0
    x[..., 2, :] = -0.0
    x[..., 3, : shape[-1] // 2] = 0.0
    return x


def wide_rows(shape: tuple[int, ...]) -> torch.Tensor:
    """A few rows start with values that dwarf their others. The remaining rows have zeros there."""
    x = uneven(shape)
    start = x[..., ::128, :32] * 2.0**24
    x[..., :32] = 0
    x[..., ::128, :32] = start
    return x


def bad_rows(shape: tuple[int, ...]) -> torch.Tensor:
    x = uneven(shape)
    x[..., 1, 5] = torch.nan
    x[..., 2, -1] = torch.inf
    x[..., 3, 0] = -torch.inf
    x[..., 4, :] = torch.nan
    return x


def far_gates(shape: tuple[int, ...]) -> torch.Tensor:
    """For SiLU, which is small and not 0 at -10, and whose exp overflows further down."""
    x = bad_rows(shape)
    x[5:, : shape[-1] // 2] = -10.0
    x[0, :3] = torch.tensor([-6e4, -100.0, 30.0])
    return x


def whole_range(shape: tuple[int, ...]) -> torch.Tensor:
    """Rows from float32's subnormals to near its largest."""
    return (uneven(shape) * torch.logspace(-42, 36, shape[0], dtype=torch.float64)[:, None]).float()


def every_bf16(shape: tuple[int, ...]) -> torch.Tensor:
    return repeated(torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float(), shape)


def every_fp16(shape: tuple[int, ...]) -> torch.Tensor:
    return repeated(torch.arange(2**16).to(torch.int16).view(torch.float16).float(), shape)


def shuffled_bf16(shape: tuple[int, ...]) -> torch.Tensor:
    """Every bfloat16 again, with all magnitudes in one block."""
    return every_bf16(shape).flatten()[permutation(math.prod(shape))].view(shape)


def every_amax(shape: tuple[int, ...]) -> torch.Tensor:
    """Blocks of 32 whose largest magnitudes go through the bfloat16 values from 1 to 4."""
    amax = torch.arange(0x3F80, 0x4080).to(torch.int16).view(torch.bfloat16).float()
    return repeated(amax[:, None] * torch.linspace(-1, 0.9, 32), shape)


def past_every_bf16(shape: tuple[int, ...]) -> torch.Tensor:
    """One float32 step past each tie, which is less than float16 can hold."""
    x = every_bf16(shape)
    return x.nextafter(2 * x)


def _with_neighbours(ties: torch.Tensor) -> torch.Tensor:
    return torch.stack([ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties)])


def _e4m3_magnitudes() -> torch.Tensor:
    return every_byte((127,)).view(FN).float()


def e2m1_ties(shape: tuple[int, ...]) -> torch.Tensor:
    """For a global scale of 1: each tie and its neighbours under each scale, and scales out of range."""
    ties = _with_neighbours(torch.tensor(_E2M1_TIES))
    blocks = torch.cat([torch.full((len(ties), 1), E2M1_MAX), ties], 1)
    scales = torch.cat([_e4m3_magnitudes(), torch.tensor([2**-11, 2**-10, 1.05, 1.0625, 1000])])
    return repeated(scales[:, None, None] * torch.cat([blocks, -blocks], 1), shape)


def e4m3_ties(shape: tuple[int, ...]) -> torch.Tensor:
    """For a scale of 1: each tie of fn and of fnuz, its neighbours, and values out of range."""
    steps = _e4m3_magnitudes()
    ties = _with_neighbours((steps[1:] + steps[:-1]) / 2).flatten()
    values = torch.cat([ties, ties / 2, torch.tensor([1e-6, 240, 248, 464, 3e38])])
    return repeated(torch.cat([values, -values]), shape)


def _inside_wider_rows(x: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """The gaps hold NaN, or 0xFF in bytes."""
    wide = x.new_empty(*x.shape[:-1], before + x.shape[-1] + after)
    wide.view(torch.uint8).fill_(0xFF)
    return wide[..., before : before + x.shape[-1]].copy_(x)


def padded(x: torch.Tensor) -> torch.Tensor:
    return _inside_wider_rows(x, 0, 256)


def unaligned(x: torch.Tensor) -> torch.Tensor:
    return _inside_wider_rows(x, 1, 2)


def spaced(x: torch.Tensor) -> torch.Tensor:
    """A gap follows each value."""
    return _inside_wider_rows(x[..., None], 0, 1)[..., 0]


def transposed(x: torch.Tensor) -> torch.Tensor:
    """The first two dimensions lie the other way round in memory."""
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def expanded(x: torch.Tensor) -> torch.Tensor:
    return x[:1].expand(x.shape)


def dense(x: torch.Tensor) -> torch.Tensor:
    return x
