"""The GEMM tiles of AMD's chips and of Blackwell. They are reasoned and compiled, and none has been timed.

They start from what AITER's and vLLM's tuned tables choose most often on each chip, and shrink where our
kernels, which also decode, would spill registers. docs/tuning.md has the reasoning.
"""

from enum import Enum, auto
from typing import NamedTuple

from lowprec.platform import Target


class Kind(Enum):
    """What a step holds in registers."""

    FP8 = auto()  # codes, as they were loaded
    FP8_GROUPS = auto()  # and a second sum, for the step's scales
    DECODED = auto()  # weights widened to 16 bits
    DECODED_IN_PARTS = auto()  # and a second sum, or an input that is widened or cut into parts
    BLOCK_SCALED = auto()  # codes and their block scales


class Shape(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


class ChipTiles(NamedTuple):
    """Each kind has shapes from large to small. A GEMM takes the first that its rows and the chip can fill.

    The last takes all the rest, with fewer rows if need be, and with K split until the chip is full.
    """

    shapes: dict[Kind, tuple[Shape, ...]]
    resident: int  # the programs of that last shape that one SM should get


# A CU has four SIMDs, so four waves of 64 lanes, each lane with up to 512 registers. 64 KiB of LDS hold one
# step of a large tile; the next waits in registers.
_CDNA3 = ChipTiles(
    {
        Kind.FP8: (Shape(128, 128, 128, 4, 2), Shape(64, 64, 128, 4, 2), Shape(32, 64, 256, 4, 2)),
        Kind.FP8_GROUPS: (Shape(64, 128, 128, 4, 2), Shape(64, 64, 128, 4, 2), Shape(32, 64, 128, 4, 2)),
        Kind.DECODED: (Shape(128, 128, 64, 8, 2), Shape(64, 64, 128, 4, 2)),
        Kind.DECODED_IN_PARTS: (Shape(64, 64, 64, 4, 2),),
    },
    resident=2,
)
# 160 KiB of LDS allow a third stage and deeper steps, and one FP8 or MX instruction spans 128 columns.
_CDNA4 = ChipTiles(
    {
        Kind.FP8: (Shape(128, 128, 128, 8, 2), Shape(64, 64, 256, 4, 3), Shape(32, 64, 256, 4, 3)),
        Kind.FP8_GROUPS: (Shape(128, 128, 128, 8, 2), Shape(64, 64, 128, 4, 3)),
        Kind.DECODED: (Shape(128, 128, 128, 8, 2), Shape(64, 64, 128, 4, 3)),
        Kind.DECODED_IN_PARTS: (Shape(64, 64, 64, 4, 2),),
        Kind.BLOCK_SCALED: (Shape(128, 128, 256, 4, 2), Shape(64, 64, 256, 4, 3), Shape(32, 64, 256, 4, 3)),
    },
    resident=2,
)
# A wave has 32 lanes of 256 registers, a quarter of CDNA's, so a tile is small or has eight waves.
_RDNA = ChipTiles(
    {
        Kind.FP8: (Shape(128, 128, 64, 8, 2), Shape(64, 64, 128, 4, 2)),
        Kind.FP8_GROUPS: (Shape(128, 64, 128, 8, 2), Shape(32, 64, 128, 4, 2)),
        Kind.DECODED: (Shape(128, 128, 64, 8, 2), Shape(64, 64, 64, 4, 2)),
        Kind.DECODED_IN_PARTS: (Shape(32, 64, 64, 8, 2),),
        Kind.BLOCK_SCALED: (Shape(64, 128, 128, 8, 2), Shape(32, 64, 128, 4, 2)),
    },
    resident=4,
)
# tcgen05 sums in tensor memory, runs at its full rate with 128 channels, and takes up to 256 tokens.
# With fewer than 128 rows on either side of a block-scaled tile, Triton fails or emulates in 16 bits.
_SM100 = ChipTiles(
    {
        Kind.FP8: (Shape(256, 128, 128, 8, 4), Shape(128, 128, 128, 8, 4), Shape(64, 64, 128, 4, 5)),
        Kind.FP8_GROUPS: (Shape(64, 128, 128, 8, 3), Shape(64, 64, 128, 8, 5)),
        Kind.DECODED: (Shape(256, 128, 64, 8, 3), Shape(128, 128, 128, 8, 3), Shape(64, 64, 128, 4, 4)),
        Kind.DECODED_IN_PARTS: (Shape(64, 128, 64, 8, 3), Shape(64, 64, 64, 4, 3)),
        Kind.BLOCK_SCALED: (Shape(128, 128, 256, 8, 3),),
    },
    resident=2,
)
# mma.sync holds operands and sums in 255 registers, beside 99 KiB of shared memory.
_SM120 = ChipTiles(
    {
        Kind.FP8: (Shape(128, 128, 128, 8, 3), Shape(64, 64, 128, 4, 4)),
        Kind.FP8_GROUPS: (Shape(64, 128, 128, 8, 3), Shape(64, 64, 128, 4, 3)),
        Kind.DECODED: (Shape(128, 128, 64, 8, 3), Shape(64, 64, 64, 4, 4)),
        Kind.DECODED_IN_PARTS: (Shape(32, 64, 64, 4, 3),),
        Kind.BLOCK_SCALED: (Shape(128, 128, 128, 8, 3),),
    },
    resident=2,
)
EVERY_CHIPS_TILES = (_CDNA3, _CDNA4, _RDNA, _SM100, _SM120)


def tiles_of(target: Target) -> ChipTiles | None:
    """None for a chip that takes Hopper's rules."""
    chip = target.chip
    if chip.mma == "mfma":
        return _CDNA4 if chip.block_scales else _CDNA3
    if target.vendor == "amd":
        return _RDNA
    if target.has_fp4_mma:
        return _SM100 if chip.mma == "tcgen05" else _SM120
    return None
