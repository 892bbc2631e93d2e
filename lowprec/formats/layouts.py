"""Where the bytes of a tensor lie. Each layout is a lossless rearrangement of `linear`."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lowprec.formats.numerics import ceil_div
from lowprec.formats.spec import Shape

LINEAR = "linear"
SWIZZLED = "128x4"  # what Blackwell's tensor cores read
PREPARED = "prepared"
AITER_TILES = "prepared_for_aiter"  # the one other layout of FP8
UP_FIRST = "prepared_for_flashinfer"  # of a stack of experts
PRIVATE_LAYOUTS = (PREPARED, AITER_TILES, UP_FIRST)
SCALE_TILE_COLUMNS = 4
FRAGMENT_ROWS = 16
FRAGMENT_COLUMNS = 64
_PERMUTED_BYTES = 2**23

Parts = tuple[torch.Tensor, torch.Tensor]  # codes and scales, with one-byte types as uint8


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack((data & 0xF, data >> 4), dim=-1).flatten(-2)


def _reorder(values: torch.Tensor, axes: Shape, order: Shape, back: bool) -> torch.Tensor:
    """Split `values` into `axes` and store those in `order`, or undo that."""
    if back:
        axes = tuple(axes[axis] for axis in order)
        order = tuple(order.index(axis) for axis in range(len(order)))
    return values.reshape(axes).permute(order).reshape(values.shape).contiguous()


class Layout:
    """`linear` itself: codes and scales both row by row. A shape is always a part's in that layout."""

    tile_rows = 1
    pads_data = False

    def padded(self, data_shape: Shape, scale_shape: Shape) -> tuple[Shape, Shape]:
        """The shapes in which this layout stores the parts."""
        return data_shape, scale_shape

    def from_linear(self, data: torch.Tensor, scale: torch.Tensor) -> Parts:
        return self._permute(data, scale, back=False)

    def to_linear(
        self, data: torch.Tensor, scale: torch.Tensor, data_shape: Shape, scale_shape: Shape
    ) -> Parts:
        return self._permute(data, scale, back=True)

    def _permute(self, data: torch.Tensor, scale: torch.Tensor, back: bool) -> Parts:
        return data, scale


@dataclass
class TiledScales(Layout):
    """Scales in tiles of some rows by four columns, padded with zeros. Leading dimensions count as rows."""

    row_axes: Shape  # a row's place in its tile, as digits, the most significant first
    row_order: Shape  # the order in which those digits are stored

    def __post_init__(self) -> None:
        self.tile_rows = math.prod(self.row_axes)

    def padded(self, data_shape: Shape, scale_shape: Shape) -> tuple[Shape, Shape]:
        rows = ceil_div(math.prod(scale_shape[:-1]), self.tile_rows) * self.tile_rows
        columns = ceil_div(scale_shape[-1], SCALE_TILE_COLUMNS) * SCALE_TILE_COLUMNS
        return (rows, data_shape[-1]) if self.pads_data else data_shape, (rows, columns)

    def reorder(self, padded: torch.Tensor, back: bool) -> torch.Tensor:
        row_tiles = padded.shape[0] // self.tile_rows
        column_tiles = padded.shape[1] // SCALE_TILE_COLUMNS
        digits = len(self.row_axes)
        order = (0, digits + 1, *(1 + digit for digit in self.row_order), digits + 2)
        return _reorder(padded, (row_tiles, *self.row_axes, column_tiles, SCALE_TILE_COLUMNS), order, back)

    def _permute_rows(self, matrix: torch.Tensor, back: bool) -> torch.Tensor:
        return matrix

    def from_linear(self, data: torch.Tensor, scale: torch.Tensor) -> Parts:
        rows = math.prod(scale.shape[:-1])
        columns = scale.shape[-1]
        all_rows, all_columns = self.padded(tuple(data.shape), tuple(scale.shape))[1]
        scale = F.pad(scale.reshape(rows, columns), (0, all_columns - columns, 0, all_rows - rows))
        scale = self.reorder(self._permute_rows(scale, back=False), back=False)
        if self.pads_data:
            data = F.pad(data.reshape(rows, data.shape[-1]), (0, 0, 0, all_rows - rows))
        return self._permute_rows(data, back=False), scale

    def to_linear(
        self, data: torch.Tensor, scale: torch.Tensor, data_shape: Shape, scale_shape: Shape
    ) -> Parts:
        rows = math.prod(scale_shape[:-1])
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
    """4-bit codes in tiles of 16 rows by 64 columns, in the order in which a warp feeds a tensor core.

    A lane reads its share of a tile with one 16-byte load:

        row = 8*half + g       column = 32*word + 8*j + 2*t + h       lane = 4*g + t
        codes:   [g][t][half][word][h][j]     a 32-bit word has nibbles j and j+4 side by side in K
        scales:  [g][half][block]
    """

    def _permute(self, data: torch.Tensor, scale: torch.Tensor, back: bool) -> Parts:
        if data.ndim == 2:
            return self._permute_matrix(data, scale, back)
        # A few matrices at a time, because unpacked codes take several times their memory.
        parts = (data.new_empty(data.shape), scale.new_empty(scale.shape))
        count = max(_PERMUTED_BYTES // max(math.prod(data.shape[1:]), 1), 1)
        for start in range(0, len(data), count):
            some = slice(start, start + count)
            permuted = self._permute_matrix(data[some].flatten(0, 1), scale[some].flatten(0, 1), back)
            for part, rows in zip(parts, permuted, strict=True):
                part[some] = rows.view_as(part[some])
        return parts

    def _permute_matrix(self, data: torch.Tensor, scale: torch.Tensor, back: bool) -> Parts:
        codes = unpack_nibbles(data)
        tiles = (codes.shape[0] // FRAGMENT_ROWS, 2, 8, codes.shape[1] // FRAGMENT_COLUMNS)
        blocks = scale.shape[1] // max(tiles[-1], 1)
        codes = _reorder(codes, (*tiles, 2, 4, 4, 2), (0, 3, 2, 6, 1, 4, 7, 5), back)
        return pack_nibbles(codes), _reorder(scale, (*tiles, blocks), (0, 3, 2, 1, 4), back)


class CodeTiles(Layout):
    """FP8 codes in tiles of 16 by 16, each row by row, as AITER's `shuffle_weight` leaves them."""

    def _permute(self, data: torch.Tensor, scale: torch.Tensor, back: bool) -> Parts:
        tiles = (math.prod(data.shape[:-1]) // 16, 16, data.shape[-1] // 16, 16)
        return _reorder(data, tiles, (0, 2, 1, 3), back), scale


class SwappedHalves(Layout):
    """Each matrix of a stack with its second half of rows first, and its scales in whole tiles of 128x4.

    FlashInfer wants an expert's up rows before its gate rows. `prepare` cannot tell gate_up from down, so it
    swaps both, and the adapter swaps the halves of the result back.
    """

    def _permute(self, data: torch.Tensor, scale: torch.Tensor, back: bool) -> Parts:
        def swapped(part: torch.Tensor) -> torch.Tensor:
            return part.roll(part.shape[-2] // 2, -2)

        def tiled(part: torch.Tensor) -> torch.Tensor:
            return _SWIZZLE.reorder(part.flatten(0, -2), back).view(part.shape)

        return swapped(data), swapped(tiled(scale)) if back else tiled(swapped(scale))


_SWIZZLE = TiledScales((4, 32), (1, 0))
LAYOUTS: dict[str, Layout] = {
    LINEAR: Layout(),
    SWIZZLED: _SWIZZLE,
    "8x4": TiledScales((8,), (0,)),
    "128x4_shuffled": ShuffledRows((4, 32), (1, 0)),
    # From a vLLM branch, and for interchange only: sm_103 itself reads 128x4.
    "sm103": TiledScales((8, 4, 4), (1, 0, 2)),
    PREPARED: Fragments(),
    AITER_TILES: CodeTiles(),
    UP_FIRST: SwappedHalves(),
}
PUBLIC_LAYOUTS = tuple(name for name in LAYOUTS if name not in PRIVATE_LAYOUTS)
