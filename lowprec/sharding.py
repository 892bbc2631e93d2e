"""Cutting a quantized tensor's parts, with no change to any value."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import Format, ceil_div, fp8, parse_format


class Parts(NamedTuple):
    """The fields of a QuantizedTensor that a cut can change, in the linear layout."""

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None
    format: Format
    group_size: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * self.format.spec.values_per_byte)


def even_share(shape: Sequence[int], dim: int, rank: int, world_size: int) -> tuple[int, int]:
    """Where a rank's part starts, and its length."""
    if not all(isinstance(number, int) for number in (dim, rank, world_size)) or not 0 <= rank < world_size:
        raise ArgumentError(
            f"dim, rank and world_size must be integers with 0 <= rank < world_size, not {dim!r}, {rank!r} "
            f"and {world_size!r}."
        )
    if not -len(shape) <= dim < len(shape):
        raise ArgumentError(f"dim is {dim}, but the tensor has shape {tuple(shape)}.")
    if shape[dim] % world_size:
        raise ArgumentError(f"Dimension {dim} of {tuple(shape)} is not divisible by world_size={world_size}.")
    return rank * (shape[dim] // world_size), shape[dim] // world_size


def with_row_scales(q: Parts) -> Parts:
    """The same values, with no scale that two rows share."""
    spec = q.format.spec
    if q.global_scale is not None:
        q = q._replace(global_scale=q.global_scale.expand(*q.shape[:-1], 1))
    if spec.by_rows is None:
        return q
    return q._replace(scale=fp8.row_scales(q.scale, spec, q.shape), format=parse_format(spec.by_rows))


def _uncut(q: Parts, dim: int, length: int) -> Parts:
    """`q` with scales that no cut at a multiple of `length` runs through."""
    spec = q.format.spec
    if length == q.shape[dim]:
        return q
    if dim == -2 and length % (spec.block_rows or 1):
        return with_row_scales(q)
    if dim != -1 or q.group_size is None or length % q.group_size == 0:
        return q
    if spec.needs_whole_blocks:
        raise ArgumentError(
            f"A shard of {length} columns would cut {q.format.value}'s blocks; it must be a multiple of "
            f"{q.group_size}."
        )
    size = math.gcd(length, q.group_size)
    by_rows = with_row_scales(q)
    return by_rows._replace(scale=by_rows.scale.repeat_interleave(q.group_size // size, -1), group_size=size)


def narrowed(q: Parts, dim: int, start: int, length: int) -> Parts:
    """A copy of part of `q`. `dim` is negative."""
    q = _uncut(q, dim, length)
    spec = q.format.spec

    def cut(part: torch.Tensor, span: int | None) -> torch.Tensor:
        """`span` values along `dim` share an item of `part`. None: they all do."""
        kept = part if span is None else part.narrow(dim, start // span, ceil_div(length, span))
        return kept.clone(memory_format=torch.contiguous_format)

    def outer_span(part: torch.Tensor) -> int | None:
        """Of a scale for the tensor, for each matrix or for each row."""
        return 1 if part.ndim >= -dim and part.shape[dim] != 1 else None

    data_span = spec.values_per_byte if dim == -1 else 1
    scale_span = (
        {-1: q.group_size, -2: spec.block_rows}.get(dim, 1) if spec.block_rows else outer_span(q.scale)
    )
    global_scale = q.global_scale
    if global_scale is not None:
        global_scale = cut(global_scale, outer_span(global_scale))
    return q._replace(data=cut(q.data, data_span), scale=cut(q.scale, scale_span), global_scale=global_scale)
