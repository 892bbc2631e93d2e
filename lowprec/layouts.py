"""Where the bytes of an NVFP4 tensor lie. Each layout is a lossless rearrangement of `linear`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import NVFP4_BLOCK, Format

LINEAR = "linear"
PREPARED = "prepared"
FRAGMENT_ROWS = 16
FRAGMENT_COLUMNS = 64

Parts = tuple[torch.Tensor, torch.Tensor]  # codes and block scales, both as uint8


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack((data & 0xF, data >> 4), dim=-1).flatten(-2)


# The prepared layout holds tiles of 16 rows by 64 columns, each in the order in which the 32 lanes of
# a warp feed a matrix unit, so that a lane reads its share with one 16-byte load:
#
#   row = 8*half + g       column = 32*word + 8*j + 2*t + h       lane = 4*g + t
#   codes:   [g][t][half][word][h][j]     a 32-bit word has nibbles j and j+4 side by side in K
#   scales:  [g][half][block]
_CODE_ORDER = (0, 3, 2, 6, 1, 4, 7, 5)
_SCALE_ORDER = (0, 3, 2, 1, 4)


def _reorder(values: torch.Tensor, axes: tuple[int, ...], order: tuple[int, ...], back: bool) -> torch.Tensor:
    if back:
        axes, order = tuple(axes[i] for i in order), tuple(order.index(i) for i in range(len(order)))
    return values.reshape(axes).permute(order).reshape(values.shape)


def _fragments(data: torch.Tensor, scale: torch.Tensor, back: bool) -> Parts:
    rows = (data.shape[0] // FRAGMENT_ROWS, 2, 8)
    across = 2 * data.shape[1] // FRAGMENT_COLUMNS
    codes = _reorder(unpack_nibbles(data), (*rows, across, 2, 4, 4, 2), _CODE_ORDER, back)
    scale = _reorder(scale, (*rows, across, FRAGMENT_COLUMNS // NVFP4_BLOCK), _SCALE_ORDER, back)
    return pack_nibbles(codes).contiguous(), scale.contiguous()


class Layout(NamedTuple):
    from_linear: Callable[[torch.Tensor, torch.Tensor], Parts]
    to_linear: Callable[[torch.Tensor, torch.Tensor], Parts]


LAYOUTS = {
    LINEAR: Layout(lambda data, scale: (data, scale), lambda data, scale: (data, scale)),
    PREPARED: Layout(
        lambda data, scale: _fragments(data, scale, back=False),
        lambda data, scale: _fragments(data, scale, back=True),
    ),
}
PUBLIC_LAYOUTS = tuple(name for name in LAYOUTS if name != PREPARED)


def check_layout(layout: str, format: Format) -> None:
    if layout not in PUBLIC_LAYOUTS:
        raise ArgumentError(f"Unknown layout {layout!r}: {suggest(layout, PUBLIC_LAYOUTS)}")
    if layout != LINEAR and format is not Format.NVFP4:
        raise ArgumentError(f"Layout {layout!r} is for nvfp4; {format.value} has only {LINEAR!r}.")
