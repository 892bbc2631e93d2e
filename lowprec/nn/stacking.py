"""Putting experts' matrices into a stack and taking them out, with no change to any value."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lowprec.formats import as_bits
from lowprec.formats.layouts import LINEAR
from lowprec.joining import concat, stack
from lowprec.tensor import QuantizedTensor, rearranged, with_row_scales


def _single_if_equal(global_scale: torch.Tensor | None) -> torch.Tensor | None:
    if global_scale is None or not (global_scale == global_scale.flatten()[0]).all():
        return global_scale
    return global_scale.flatten()[0]


def rows_of(q: QuantizedTensor, rows: slice) -> QuantizedTensor:
    """A view of some rows of a matrix in the linear layout."""
    start, stop, step = rows.indices(q.shape[0])
    block = q.format.spec.block_rows
    if block and block > 1 and (step > 1 or start % block or stop % block):
        q, block = with_row_scales(q), 1
    scale = q.scale if block is None else q.scale[start // block : stop // block : step]
    global_scale = q.global_scale
    if global_scale is not None and global_scale.ndim:
        global_scale = _single_if_equal(global_scale[rows])
    return replace(q, data=q.data[rows], scale=scale, global_scale=global_scale)


def gate_and_up(q: QuantizedTensor, is_interleaved: bool = False) -> list[QuantizedTensor]:
    half = q.shape[0] // 2
    cuts = (slice(0, None, 2), slice(1, None, 2)) if is_interleaved else (slice(0, half), slice(half, None))
    return [rows_of(q, rows) for rows in cuts]


def _share_a_tensor_scale(parts: Sequence[QuantizedTensor]) -> bool:
    scales = [part.scale if part.global_scale is None else part.global_scale for part in parts]
    return all(scale.numel() == 1 and scale.equal(scales[0]) for scale in scales)


def _under_one_scale(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    def joined(name: str) -> torch.Tensor:
        return torch.cat([as_bits(getattr(part, name)) for part in parts]).view(getattr(parts[0], name).dtype)

    scale = parts[0].scale if parts[0].global_scale is None else joined("scale")
    return replace(parts[0], data=joined("data"), scale=scale)


def stack_rows(experts: Sequence[Sequence[QuantizedTensor]]) -> QuantizedTensor:
    """A stack in which each expert has the rows of its matrices, such as its gate's and then its up's.

    If no expert's matrices differ in their tensor scale, each keeps that one scale, and not one for each row.
    """
    if len(experts[0]) == 1:
        return stack([parts[0] for parts in experts])
    has_one = experts[0][0].format.spec.has_tensor_scale and all(map(_share_a_tensor_scale, experts))
    return stack([_under_one_scale(parts) if has_one else concat(parts) for parts in experts])


def unstacked(weights: QuantizedTensor) -> Iterator[QuantizedTensor]:
    """Views of the experts' matrices, in the linear layout."""
    weights = rearranged(weights, LINEAR)

    def own(part: torch.Tensor, expert: int) -> torch.Tensor:
        return part[expert] if part.ndim == 3 else part

    for expert in range(weights.shape[0]):
        scale = own(weights.scale, expert)
        global_scale = None if weights.global_scale is None else own(weights.global_scale, expert)
        yield replace(
            weights,
            data=weights.data[expert],
            scale=scale if weights.format.spec.block_rows else scale.view(1),
            global_scale=_single_if_equal(global_scale),
        )
