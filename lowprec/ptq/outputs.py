"""Calling any model on a batch, and finding what to measure in its result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError
from lowprec.ptq.calibration import Batch

ItemT = TypeVar("ItemT")


class Outputs(NamedTuple):
    """`rows` has the logits, or else each float tensor of the result, as a matrix without the padding."""

    result: Any
    rows: list[torch.Tensor]
    are_logits: bool


def with_progress(items: Sequence[ItemT], description: str) -> Iterable[ItemT]:
    """A bar on a terminal, which goes when the work is done."""
    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)


def _float_tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, Mapping):
        result = [value for name, value in result.items() if name not in ("loss", "past_key_values")]
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
            yield torch.atleast_1d(leaf)


def _outputs(result: Any, batch: Batch, logits: bool | None) -> Outputs:
    named = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    tensors = list(_float_tensors(result if named is None else named))
    if logits is None:
        # One logit is a score, and a segmenter's four dimensions do not end in the classes.
        logits = named is not None and all(each.shape[-1] > 1 and each.ndim < 4 for each in tensors)
    if isinstance(result, Mapping) and "encoder_last_hidden_state" in result:
        batch = batch._replace(mask=batch.kwargs.get("decoder_attention_mask"))
    return Outputs(result, [batch.real_rows(each) for each in (tensors[:1] if logits else tensors)], logits)


def run_batch(
    model: torch.nn.Module, batch: Batch, index: int, who: str = "The model", logits: bool | None = None
) -> Outputs:
    """The model gets a copy, which it may change. `logits` overrides what the result's names say."""
    args, kwargs, *_ = pytree.tree_map_only(torch.Tensor, torch.clone, batch)
    try:
        result = model(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentError(f"{who} cannot run batch {index}: {error!r}") from error
    outputs = _outputs(result, batch, logits)
    if not outputs.rows:
        raise ArgumentError(f"{who} gives no float tensor for batch {index}, but {result!r:.60}.")
    # A logit of -Inf is a class that the model rules out.
    extents = (rows.amax(-1) if outputs.are_logits else rows for rows in outputs.rows)
    if not all(extent.isfinite().all() for extent in extents):
        raise ArgumentError(f"{who} gives NaN or Inf for batch {index}; check that, and the model's dtype.")
    return outputs
