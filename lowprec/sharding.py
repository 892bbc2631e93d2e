"""Joining and cutting quantized tensors, with no change to any value."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import FP8_BLOCK, NVFP4_BLOCK, Format, as_bits, ceil_div
from lowprec.formats.layouts import LINEAR, PUBLIC_LAYOUTS
from lowprec.tensor import QuantizedTensor, blocks_as_groups, rearranged

_BY_ROWS = {Format.FP8_TENSOR: Format.FP8_TOKEN, Format.FP8_BLOCK: Format.FP8_GROUP}


def _with_row_scales(q: QuantizedTensor) -> QuantizedTensor:
    """A linear `q` in which no two rows share a scale."""
    if q.global_scale is not None:
        return replace(q, global_scale=q.global_scale.expand(*q.shape[:-1], 1))
    if q.format is Format.FP8_TENSOR:
        return replace(q, scale=q.scale.expand(*q.shape[:-1], 1), format=Format.FP8_TOKEN)
    return blocks_as_groups(q) if q.format is Format.FP8_BLOCK else q


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([as_bits(part) for part in parts]).view(parts[0].dtype)


def _check_joinable(parts: list[QuantizedTensor]) -> None:
    if not parts or not all(isinstance(part, QuantizedTensor) for part in parts):
        raise ArgumentError(
            f"concat takes a list of QuantizedTensors, not {[type(part).__name__ for part in parts]}."
        )
    kinds = [(_BY_ROWS.get(part.format, part.format), part.group_size, part.shape[1:]) for part in parts]
    for index, part in enumerate(parts):
        validation.check_device(f"Part {index}", part.device, "part 0", parts[0].device)
        if len(part.shape) != 2 or kinds[index] != kinds[0]:
            raise ArgumentError(
                f"concat joins matrices of one width, format and group size, but part {index} is {part!r} "
                f"and part 0 {parts[0]!r}."
            )


def concat(tensors: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """The rows of these matrices, one after another, each with the scales that it had.

    So `fp8_tensor` becomes `fp8_token`, and `fp8_block` becomes `fp8_group` unless the blocks stay whole.
    """
    given = list(tensors) if isinstance(tensors, Iterable) else [tensors]
    _check_joinable(given)
    first = given[0]
    parts = [
        rearranged(part, LINEAR).to(fp8_dtype=None if first.format is Format.NVFP4 else first.data.dtype)
        for part in given
    ]
    are_blocks = all(part.format is Format.FP8_BLOCK for part in parts)
    if not are_blocks or any(part.shape[0] % FP8_BLOCK for part in parts[:-1]):
        parts = [_with_row_scales(part) for part in parts]
    global_scales = [part.global_scale for part in parts if part.global_scale is not None]
    joined = replace(
        parts[0],
        data=_joined([part.data for part in parts]),
        scale=_joined([part.scale for part in parts]),
        global_scale=_joined(global_scales) if global_scales else None,
    )
    return rearranged(joined, first.layout if first.layout in PUBLIC_LAYOUTS else LINEAR)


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


def _uncut(q: QuantizedTensor, dim: int, length: int) -> QuantizedTensor:
    """`q` with scales that no cut at a multiple of `length` runs through."""
    if length == q.shape[dim]:
        return q
    if dim == -2 and q.format is Format.FP8_BLOCK and length % FP8_BLOCK:
        return _with_row_scales(q)
    if dim != -1 or q.group_size is None or length % q.group_size == 0:
        return q
    if q.format is Format.NVFP4:
        raise ArgumentError(
            f"A shard of {length} columns would cut nvfp4's blocks; it must be a multiple of {NVFP4_BLOCK}."
        )
    size = math.gcd(length, q.group_size)
    repeats, q = q.group_size // size, _with_row_scales(q)
    return replace(q, scale=q.scale.repeat_interleave(repeats, -1), group_size=size)


def shard(q: QuantizedTensor, dim: int, rank: int, world_size: int) -> QuantizedTensor:
    start, length = even_share(q.shape, dim, rank, world_size)
    dim, layout = dim % len(q.shape) - len(q.shape), q.layout if q.layout in PUBLIC_LAYOUTS else LINEAR
    q = _uncut(rearranged(q, LINEAR), dim, length)

    def cut(part: torch.Tensor, span: int | None) -> torch.Tensor:
        """`span` values along `dim` share an item of `part`. None: they all do."""
        kept = part if span is None else part.narrow(dim, start // span, ceil_div(length, span))
        return kept.clone(memory_format=torch.contiguous_format)

    spans: tuple[int | None, ...]
    if dim == -1:
        spans = (2 if q.format is Format.NVFP4 else 1, q.group_size, None)
    else:
        rows = (
            None
            if q.format is Format.FP8_TENSOR
            else FP8_BLOCK
            if q.format is Format.FP8_BLOCK and dim == -2
            else 1
        )
        spans = (1, rows, 1 if q.global_scale is not None and q.global_scale.ndim else None)
    global_scale = None if q.global_scale is None else cut(q.global_scale, spans[2])
    return rearranged(
        replace(q, data=cut(q.data, spans[0]), scale=cut(q.scale, spans[1]), global_scale=global_scale),
        layout,
    )
