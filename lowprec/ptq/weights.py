"""Quantizing a model's weights, apart from the model.

A loader that sees one weight at a time gets the bytes of `quantize_model` in three steps: a `LayerSelection`
of the empty model, its `weight_groups`, and `quantize_group` as soon as it holds the weights of one.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch

from lowprec import ops
from lowprec.dispatch import is_built_in
from lowprec.envconfig.settings import AUTO, forced_backend
from lowprec.envconfig.state import override, settings
from lowprec.errors import ArgumentError
from lowprec.formats import Format, ceil_div, fp8
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.nn.joined import joined_groups, merge_overlapping
from lowprec.nn.selection import LayerSelection
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor

# The CPU's quantizers take some ten times their input in temporaries, so they get this many values at a time.
_CPU_SLICE_VALUES = 2**19


def weight_groups(selection: LayerSelection, apart: frozenset[str] = frozenset()) -> list[list[str]]:
    """The weights to quantize together, because they share a global scale. Most groups hold one.

    A tied weight goes by the first of its names. The layers in `apart` keep a scale of their own.
    """
    first_name = {name: names[0] for names in selection.tied for name in names}
    order = {name: index for index, name in enumerate(first_name)}
    scaled = [name for name, recipe in selection.recipes.items() if recipe.weights.spec.has_global_scale]
    joined = joined_groups(name for name in scaled if name not in apart)
    groups = [*([names[0]] for names in selection.tied), *([first_name[n] for n in each] for each in joined)]
    return [sorted(group, key=order.__getitem__) for group in merge_overlapping(groups)]


def _amax(weight: torch.Tensor) -> torch.Tensor:
    """With no copy of the weight. It is NaN if any value is."""
    if weight.numel() == 0:
        return torch.zeros((), device="cpu")
    return torch.stack([weight.detach().amin(), weight.detach().amax()]).abs().amax().float().cpu()


def check_weight(name: str, weight: torch.Tensor) -> None:
    if weight.is_meta:
        raise ArgumentError(f"The weight of {name} is on the meta device; load the model's weights first.")
    if not _amax(weight).isfinite():
        raise ArgumentError(f"The weight of {name} holds NaN or Inf; fix it, or name the layer in skip.")


def _without_vendors(format: Format, searches: bool) -> AbstractContextManager[Any]:
    """A weight outlives the flags: AITER's 240 is lost on other chips, and only our quantizers search."""
    forced = forced_backend(settings(), "quantize", format)
    exempt = forced == "aiter" or (searches and forced not in (None, "triton", "reference"))
    if not (exempt or settings().vllm_rocm_use_aiter):
        return nullcontext()
    return override(vllm_rocm_use_aiter=False, **({"lowprec_backend": AUTO} if exempt else {}))


def backend_instead_of_search(weight: torch.Tensor, format: Format) -> str | None:
    """The backend that the program has registered for this weight, if any. Those are not asked to search."""
    if not format.spec.can_search:
        return None
    chosen = ops.explain(ops.quantize, weight, format).backend
    return None if is_built_in(chosen) else chosen


def shared_global_scale(weights: Collection[torch.Tensor], limit: torch.Tensor | None) -> torch.Tensor | None:
    """A group's scale, or None for a weight that is alone. `limit` is that of its layers quantized before."""
    if len(weights) == 1 and limit is None:
        return None
    scale = global_scale_for(torch.stack([_amax(weight) for weight in weights]))
    return scale if limit is None else scale.minimum(limit)


def _quantize_in_slices(
    weight: torch.Tensor, format: Format, method: str, global_scale: torch.Tensor | None
) -> QuantizedTensor:
    """The bytes of one call: a slice has whole blocks, and a scale that spans the weight is fixed first."""
    spec = format.spec
    block_rows = spec.block_rows or 1
    rows = ceil_div(_CPU_SLICE_VALUES, weight.shape[1] * block_rows) * block_rows
    if spec.has_global_scale and global_scale is None:
        global_scale = global_scale_for(_amax(weight))
    scale = None if spec.block_rows else fp8.scale_for(_amax(weight), target_of(weight.device).fp8_dtype)
    parts = (
        ops.quantize(each, format, scale=scale, global_scale=global_scale, method=method)
        for each in weight.split(rows)
    )
    first = next(parts)
    # Filled in place: slices that were kept to the end would pin the freed temporaries between them.
    data = first.data.new_empty(len(weight), *first.data.shape[1:])
    scales = first.scale
    if scale is None:
        scales = scales.new_empty(ceil_div(len(weight), block_rows), *scales.shape[1:])
    for start, part in zip(range(0, len(weight), rows), chain([first], parts), strict=True):
        data[start : start + rows] = part.data
        if scale is None:
            scales[start // block_rows : (start + rows) // block_rows] = part.scale
    return QuantizedTensor.from_parts(
        data, scales, format, global_scale=first.global_scale, dtype=weight.dtype
    )


def quantize_weight(
    weight: torch.Tensor, format: Format, method: str, global_scale: torch.Tensor | None
) -> QuantizedTensor:
    searches = method != "nearest" and format.spec.can_search
    searches = searches and backend_instead_of_search(weight, format) is None
    with _without_vendors(format, searches):
        method = "search" if searches else "nearest"
        if weight.device.type == "cpu" and weight.numel() > _CPU_SLICE_VALUES:
            return _quantize_in_slices(weight, format, method, global_scale)
        return ops.quantize(weight, format, global_scale=global_scale, method=method)


def quantize_group(
    weights: Mapping[str, torch.Tensor],
    format: Format,
    method: str = "search",
    limit: torch.Tensor | None = None,
) -> Iterator[tuple[str, QuantizedTensor]]:
    """Quantize one of `weight_groups`, each weight as [out, in]. `limit` is as for `shared_global_scale`."""
    for name, weight in weights.items():
        check_weight(name, weight)
    global_scale = shared_global_scale(weights.values(), limit)
    for name, weight in weights.items():
        yield name, quantize_weight(weight, format, method, global_scale)
