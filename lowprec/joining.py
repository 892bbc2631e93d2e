"""Joining quantized tensors, with no change to any value."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import as_bits
from lowprec.formats.layouts import LINEAR
from lowprec.tensor import QuantizedTensor, public_layout, rearranged, with_row_scales


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([as_bits(part) for part in parts]).view(parts[0].dtype)


def _check_joinable(parts: list[QuantizedTensor]) -> None:
    if not parts or not all(isinstance(part, QuantizedTensor) for part in parts):
        raise ArgumentError(
            f"concat takes a list of QuantizedTensors, not {[type(part).__name__ for part in parts]}."
        )
    kinds = [(part.format.spec.by_rows or part.format, part.group_size, part.shape[1:]) for part in parts]
    for index, part in enumerate(parts):
        validation.check_device(f"Part {index}", part.device, "part 0", parts[0].device)
        if len(part.shape) != 2 or kinds[index] != kinds[0]:
            raise ArgumentError(
                f"concat joins matrices of one width, format and group size, but part {index} is {part!r} "
                f"and part 0 {parts[0]!r}."
            )


def _keep_their_blocks(parts: list[QuantizedTensor]) -> bool:
    """Whether the scales can be joined as they are."""
    format = parts[0].format
    if format.spec.has_tensor_scale or any(part.format is not format for part in parts):
        return False
    return all(part.shape[0] % (format.spec.block_rows or 1) == 0 for part in parts[:-1])


def concat(tensors: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """The rows of these matrices, one after another, each with the scales that it had.

    So `fp8_tensor` becomes `fp8_token`, and `fp8_block` becomes `fp8_group` unless the blocks stay whole.
    """
    given = list(tensors) if isinstance(tensors, Iterable) else [tensors]
    _check_joinable(given)
    first = given[0]
    fp8_dtype = first.data.dtype if first.format.spec.follows_chip else None
    parts = [rearranged(part, LINEAR).to(fp8_dtype=fp8_dtype) for part in given]
    if not _keep_their_blocks(parts):
        parts = [with_row_scales(part) for part in parts]
    global_scales = [part.global_scale for part in parts if part.global_scale is not None]
    joined = replace(
        parts[0],
        data=_joined([part.data for part in parts]),
        scale=_joined([part.scale for part in parts]),
        global_scale=_joined(global_scales) if global_scales else None,
    )
    return rearranged(joined, public_layout(first))
