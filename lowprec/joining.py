"""Joining and stacking quantized tensors, with no change to any value."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import as_bits
from lowprec.formats.layouts import LINEAR
from lowprec.tensor import QuantizedTensor, public_layout, rearranged, with_row_scales

Join = Callable[[list[torch.Tensor]], torch.Tensor]


def _checked(
    name: str, tensors: Iterable[QuantizedTensor], shared: str, first_shared_axis: int
) -> list[QuantizedTensor]:
    parts = list(tensors) if isinstance(tensors, Iterable) else [tensors]
    if not parts or not all(isinstance(part, QuantizedTensor) for part in parts):
        raise ArgumentError(
            f"{name} takes a list of QuantizedTensors, not {[type(part).__name__ for part in parts]}."
        )
    kinds = [
        (part.format.spec.by_rows or part.format, part.group_size, part.shape[first_shared_axis:])
        for part in parts
    ]
    for index, part in enumerate(parts):
        validation.check_device(f"Part {index}", part.device, "part 0", parts[0].device)
        if len(part.shape) != 2 or kinds[index] != kinds[0]:
            raise ArgumentError(
                f"{name} joins matrices of one {shared}, format and group size, but part {index} is {part!r} "
                f"and part 0 {parts[0]!r}."
            )
    return parts


def _alike(parts: list[QuantizedTensor]) -> list[QuantizedTensor]:
    """In the linear layout, and in the first one's FP8 type."""
    first = parts[0]
    fp8_dtype = first.data.dtype if first.format.spec.follows_chip else None
    return [rearranged(part, LINEAR).to(fp8_dtype=fp8_dtype) for part in parts]


def _joined(join: Join, parts: list[QuantizedTensor], layout: str) -> QuantizedTensor:
    def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
        return join([as_bits(torch.atleast_2d(each)) for each in tensors]).view(tensors[0].dtype)

    global_scales = [part.global_scale for part in parts if part.global_scale is not None]
    whole = replace(
        parts[0],
        data=joined([part.data for part in parts]),
        scale=joined([part.scale for part in parts]),
        global_scale=joined(global_scales) if global_scales else None,
    )
    return rearranged(whole, layout)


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
    given = _checked("concat", tensors, "width", 1)
    parts = _alike(given)
    if not _keep_their_blocks(parts):
        parts = [with_row_scales(part) for part in parts]
    return _joined(torch.cat, parts, public_layout(given[0]))


def stack(tensors: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """These matrices [N, K] as one tensor [E, N, K], each with the scales that it had.

    A tensor scale or a global scale becomes [E, 1, 1], or [E, N, 1] if a matrix has one for each row.
    """
    given = _checked("stack", tensors, "shape", 0)
    parts = _alike(given)
    kinds = {(part.format, part.global_scale is not None and part.global_scale.ndim) for part in parts}
    if len(kinds) > 1:
        parts = [with_row_scales(part) for part in parts]
    return _joined(torch.stack, parts, public_layout(given[0]))
