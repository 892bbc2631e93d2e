"""Where the bytes of a tensor lie. Each layout is a lossless rearrangement of `linear`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import NVFP4_BLOCK, Format, ceil_div

LINEAR = "linear"
SWIZZLED = "128x4"  # what Blackwell's matrix unit reads
PREPARED = "prepared"
AITER_TILES = "prepared_for_aiter"  # the one other layout of FP8
PRIVATE_LAYOUTS = (PREPARED, AITER_TILES)
SCALE_TILE_COLUMNS = 4
FRAGMENT_ROWS = 16
FRAGMENT_COLUMNS = 64

Parts = tuple[torch.Tensor, torch.Tensor]  # codes and scales; bytes, but for FP8's scales
Shape = tuple[int, ...]


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack((data & 0xF, data >> 4), dim=-1).flatten(-2)


def _reorder(values: torch.Tensor, axes: Shape, order: Shape, back: bool) -> torch.Tensor:
    """Split `values` into `axes` and store those in `order`, or undo that."""
    if back:
        axes, order = tuple(axes[i] for i in order), tuple(order.index(i) for i in range(len(order)))
    return values.reshape(axes).permute(order).reshape(values.shape).contiguous()


class Layout:
    """`linear` itself: codes and scales both row by row. `shape` is always that of the values."""

    tile_rows = 1
    pads_data = False

    def part_shapes(self, shape: Sequence[int]) -> tuple[Shape, Shape]:
        return (*shape[:-1], shape[-1] // 2), (*shape[:-1], shape[-1] // NVFP4_BLOCK)

    def from_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        return data, scale

    def to_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        return data, scale


@dataclass
class TiledScales(Layout):
    """Scales in tiles of some rows by four columns, padded with zeros. Leading dimensions count as rows."""

    row_axes: Shape  # a row's place in its tile, as digits, the most significant first
    row_order: Shape  # the order in which those digits are stored

    def __post_init__(self) -> None:
        self.tile_rows = math.prod(self.row_axes)

    def part_shapes(self, shape: Sequence[int]) -> tuple[Shape, Shape]:
        rows = ceil_div(math.prod(shape[:-1]), self.tile_rows) * self.tile_rows
        columns = ceil_div(shape[-1] // NVFP4_BLOCK, SCALE_TILE_COLUMNS) * SCALE_TILE_COLUMNS
        return (rows, shape[-1] // 2) if self.pads_data else (*shape[:-1], shape[-1] // 2), (rows, columns)

    def reorder(self, padded: torch.Tensor, back: bool) -> torch.Tensor:
        down, across = padded.shape[0] // self.tile_rows, padded.shape[1] // SCALE_TILE_COLUMNS
        digits = len(self.row_axes)
        order = (0, digits + 1, *(1 + digit for digit in self.row_order), digits + 2)
        return _reorder(padded, (down, *self.row_axes, across, SCALE_TILE_COLUMNS), order, back)

    def _permute_rows(self, matrix: torch.Tensor, back: bool) -> torch.Tensor:
        return matrix

    def from_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        rows, (all_rows, all_columns) = math.prod(shape[:-1]), self.part_shapes(shape)[1]
        scale = F.pad(
            scale.reshape(rows, scale.shape[-1]), (0, all_columns - scale.shape[-1], 0, all_rows - rows)
        )
        if self.pads_data:
            data = F.pad(data.reshape(rows, data.shape[-1]), (0, 0, 0, all_rows - rows))
        return self._permute_rows(data, back=False), self.reorder(
            self._permute_rows(scale, back=False), back=False
        )

    def to_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        rows, (data_shape, scale_shape) = math.prod(shape[:-1]), super().part_shapes(shape)
        scale = self._permute_rows(self.reorder(scale, back=True), back=True)[:rows, : scale_shape[-1]]
        if self.pads_data:
            data = self._permute_rows(data, back=True)[:rows].reshape(data_shape)
        return data, scale.reshape(scale_shape).contiguous()


class ShuffledRows(TiledScales):
    """TensorRT-LLM's weights: in each 32 rows, of codes and scales alike, row 4a + b moves to 8b + a."""

    pads_data = True

    def _permute_rows(self, matrix: torch.Tensor, back: bool) -> torch.Tensor:
        return _reorder(matrix, (len(matrix) // 32, 8, 4, matrix.shape[1]), (0, 2, 1, 3), back)


class Fragments(Layout):
    """Tiles of 16 rows by 64 columns, in the order in which the lanes of a warp feed a matrix unit.

    A lane reads its share of a tile with one 16-byte load:

        row = 8*half + g       column = 32*word + 8*j + 2*t + h       lane = 4*g + t
        codes:   [g][t][half][word][h][j]     a 32-bit word has nibbles j and j+4 side by side in K
        scales:  [g][half][block]
    """

    def _reorder(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int], back: bool) -> Parts:
        tiles = (shape[0] // FRAGMENT_ROWS, 2, 8, shape[1] // FRAGMENT_COLUMNS)
        codes = _reorder(unpack_nibbles(data), (*tiles, 2, 4, 4, 2), (0, 3, 2, 6, 1, 4, 7, 5), back)
        return pack_nibbles(codes), _reorder(scale, (*tiles, 4), (0, 3, 2, 1, 4), back)

    def from_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        return self._reorder(data, scale, shape, back=False)

    def to_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        return self._reorder(data, scale, shape, back=True)


class CodeTiles(Layout):
    """FP8 codes in tiles of 16 by 16, each row by row, as AITER's `shuffle_weight` leaves them."""

    def _reorder(self, data: torch.Tensor, back: bool) -> torch.Tensor:
        return _reorder(data, (data.shape[0] // 16, 16, data.shape[1] // 16, 16), (0, 2, 1, 3), back)

    def from_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        return self._reorder(data, back=False), scale

    def to_linear(self, data: torch.Tensor, scale: torch.Tensor, shape: Sequence[int]) -> Parts:
        return self._reorder(data, back=True), scale


LAYOUTS: dict[str, Layout] = {
    LINEAR: Layout(),
    SWIZZLED: TiledScales((4, 32), (1, 0)),
    "8x4": TiledScales((8,), (0,)),
    "128x4_shuffled": ShuffledRows((4, 32), (1, 0)),
    # From a vLLM branch, and for interchange only: sm_103 itself reads 128x4.
    "sm103": TiledScales((8, 4, 4), (1, 0, 2)),
    PREPARED: Fragments(),
    AITER_TILES: CodeTiles(),
}
PUBLIC_LAYOUTS = tuple(name for name in LAYOUTS if name not in PRIVATE_LAYOUTS)


def check_layout(layout: str, format: Format) -> None:
    if layout not in PUBLIC_LAYOUTS:
        raise ArgumentError(f"Unknown layout {layout!r}: {suggest(layout, PUBLIC_LAYOUTS)}")
    if layout != LINEAR and format is not Format.NVFP4:
        raise ArgumentError(f"Layout {layout!r} is for nvfp4; {format.value} has only {LINEAR!r}.")
