"""What a format is: its element, its block and its scales. Code asks these properties, never a name."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lowprec.formats.numerics import ceil_div

Shape = tuple[int, ...]


def matrix_scale_shape(shape: Sequence[int]) -> Shape | None:
    """In a stack [E, N, K], a tensor's one scale may be one for each matrix. None for any other rank."""
    return (shape[0], 1, 1) if len(shape) == 3 else None


class Element(NamedTuple):
    """The number type of one quantized value."""

    name: str
    bits: int
    # How it may be stored. Where there are several, the chip decides.
    dtypes: tuple[torch.dtype, ...]


# A tuple, because torch 2.11's compiler cannot read a dataclass from an enum's member.
class FormatSpec(NamedTuple):
    """A block of `block_rows` by `block_columns` values shares a scale. None spans all of that axis."""

    family: str  # formats of one family share their codecs and kernels
    element: Element
    block_rows: int | None
    block_columns: int | None
    scale_dtype: torch.dtype
    layouts: tuple[str, ...] = ("linear",)  # the public ones
    has_global_scale: bool = False  # a float32 divisor above the block scales
    needs_whole_blocks: bool = False  # block_columns must divide K
    takes_group_size: bool = False  # the caller may choose block_columns
    can_search: bool = False  # method="search" chooses better scales than the nearest
    by_rows: str | None = None  # the format that has the same values with no scale shared between rows
    scale_rule: str | None = None  # the default, where the caller may choose how a scale is rounded

    @property
    def values_per_byte(self) -> int:
        return 8 // self.element.bits

    @property
    def follows_chip(self) -> bool:
        """Whether the element is fn on some chips and fnuz on others."""
        return len(self.element.dtypes) > 1

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one scale spans a whole tensor, so that a static scale is one number."""
        return self.has_global_scale or self.block_rows is None

    @property
    def takes_static_scale(self) -> bool:
        """Whether a caller can give a scale, in place of the one that is computed."""
        return self.has_global_scale or self.scale_dtype == torch.float32

    @property
    def packed_bytes_per_value(self) -> float:
        """What a kernel loads for each value: its code, and its share of a scale that is decoded with it."""
        scale_share = self.scale_dtype.itemsize / (self.block_columns or 1) if self.needs_whole_blocks else 0
        return 1 / self.values_per_byte + scale_share

    def data_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of the codes of a tensor of `shape`, in the linear layout."""
        return (*shape[:-1], shape[-1] // self.values_per_byte)

    def scale_shape(self, shape: Sequence[int], group_size: int | None = None) -> Shape:
        """The shape of the scales of a tensor of `shape`, in the linear layout."""
        if self.block_rows is None:
            return (1,)
        columns = group_size or self.block_columns
        groups = 1 if columns is None else ceil_div(shape[-1], columns)
        if self.block_rows == 1:
            return (*shape[:-1], groups)
        rows = shape[-2] if len(shape) > 1 else 1
        return (*shape[:-2], ceil_div(rows, self.block_rows), groups)
