"""A quantized weight on its way through diffusers' renaming of a single file's keys.

That also cuts up fused weights and swaps their halves, which only chooses among rows and so keeps the codes.
Anything else that is asked of the weight is done with its values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.checkpoints.comfyui import ComfyLayer
from lowprec.formats import ceil_div


@dataclass(frozen=True, eq=False)
class PackedWeight:
    source: ComfyLayer
    rows: torch.Tensor  # indices into the source's

    ndim = 2

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.rows), self.source.shape[1]))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def values(self) -> torch.Tensor:
        return self.source.read(self.rows).weight.dequantize()

    def is_padded_from(self, rows: int, columns: int) -> bool:
        """Whether a weight of that shape is the file's whole, padded to NVFP4's blocks."""
        spec = self.source.scheme.weights.spec
        block = spec.block_columns if spec.needs_whole_blocks and spec.block_columns else 1
        fits = ceil_div(columns, block) * block == self.shape[1]
        is_whole = self.rows.equal(torch.arange(ceil_div(rows, block) * block))
        return fits and (is_whole or len(self.rows) == rows)

    def _cut(self, cut: Callable[..., Sequence[torch.Tensor]], sizes: Any, dim: int) -> Sequence[Any]:
        if dim != 0:
            return cut(self.values(), sizes, dim)
        return tuple(PackedWeight(self.source, rows) for rows in cut(self.rows, sizes))

    def chunk(self, chunks: int, dim: int = 0) -> Sequence[Any]:
        return self._cut(torch.chunk, chunks, dim)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> Sequence[Any]:
        return self._cut(torch.split, sizes, dim)

    def __getitem__(self, index: Any) -> Any:
        return (
            PackedWeight(self.source, self.rows[index]) if isinstance(index, slice) else self.values()[index]
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.values(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.chunk, torch.split):
            return getattr(cls, function.__name__)(*args, **kwargs)
        if function is torch.cat and (joined := _joined(*args, **kwargs)) is not None:
            return joined
        args, kwargs = pytree.tree_map_only(cls, cls.values, (args, kwargs))
        return function(*args, **kwargs)


def _joined(tensors: Sequence[Any], dim: int = 0) -> PackedWeight | None:
    if dim == 0 and all(
        isinstance(each, PackedWeight) and each.source is tensors[0].source for each in tensors
    ):
        return PackedWeight(tensors[0].source, torch.cat([each.rows for each in tensors]))
    return None
