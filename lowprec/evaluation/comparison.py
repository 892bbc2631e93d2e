"""What quantizing costs any model, on any batches: `compare`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError
from lowprec.evaluation.layer_errors import LayerErrors
from lowprec.evaluation.report import Report
from lowprec.ptq.calibration import Batch, batches_of, evaluating
from lowprec.ptq.outputs import Outputs, run_batch, with_progress

# Every pair of examples is compared.
_MAX_NEIGHBOURS = 8192
# Logits are taken this many at a time, in float64.
_SLICE_VALUES = 2**22


def _embeddings(result: Any, batch: Batch) -> torch.Tensor | None:
    """One for each example: its own, or the mean of an encoder's last hidden state."""
    if not isinstance(result, Mapping):
        return None
    if (own := result.get("sentence_embedding")) is not None:
        return own.float().cpu()
    states = result.get("last_hidden_state")
    if states is None or states.ndim != 3:
        return None
    if isinstance(batch.mask, torch.Tensor) and batch.mask.shape == states.shape[:2]:
        states = states.where(batch.mask.to(states.device, torch.bool)[..., None], 0)
    return states.float().sum(1).cpu()  # the length does not change a cosine


def _same_neighbours(original: torch.Tensor, quantized: torch.Tensor) -> float:
    """The share of examples whose nearest neighbour is, for the original, as near as any."""
    theirs, ours = (
        (F.normalize(each) @ F.normalize(each).t()).fill_diagonal_(-2) for each in (original, quantized)
    )
    chosen = theirs.gather(1, ours.argmax(1, keepdim=True))[:, 0]
    # Two copies of one example may differ in their last bits.
    return float((chosen >= theirs.amax(1) - 1e-6).float().mean())


class _Totals:
    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.embeddings: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _add_rows(self, theirs: torch.Tensor, ours: torch.Tensor, are_logits: bool) -> None:
        theirs, ours = theirs.double(), ours.to(theirs.device).double()
        is_finite = theirs.isfinite()
        self.sums["error"] += float((ours - theirs).where(is_finite, 0).square().sum())
        self.sums["original"] += float(theirs.where(is_finite, 0).square().sum())
        if are_logits:
            self.sums["predictions"] += len(theirs)
            self.sums["agreed"] += float((theirs.argmax(1) == ours.argmax(1)).sum())
            theirs, ours = theirs.log_softmax(1), ours.log_softmax(1)
            self.sums["kl"] += float((theirs.exp() * (theirs - ours)).where(is_finite, 0).sum())

    def add(self, original: Outputs, quantized: Outputs, batch: Batch, index: int) -> None:
        shapes = [[tuple(rows.shape) for rows in each.rows] for each in (original, quantized)]
        if shapes[0] != shapes[1]:
            raise ArgumentError(
                f"For batch {index}, the original gives rows of shapes {shapes[0]}, and the quantized "
                f"model {shapes[1]}."
            )
        for theirs, ours in zip(original.rows, quantized.rows, strict=True):
            step = max(_SLICE_VALUES // theirs.shape[1], 1)
            for pair in zip(theirs.split(step), ours.split(step), strict=True):
                self._add_rows(*pair, original.are_logits)
        if not original.are_logits and sum(len(each) for each, _ in self.embeddings) < _MAX_NEIGHBOURS:
            first, second = (_embeddings(each.result, batch) for each in (original, quantized))
            if first is not None and second is not None:
                self.embeddings.append((first, second))

    def report(self, layers: dict[str, float]) -> Report:
        sums = self.sums
        error = (sums["error"] / max(sums["original"], 1e-300)) ** 0.5
        if count := sums["predictions"]:
            return Report(error, max(sums["kl"] / count, 0), sums["agreed"] / count, layers)
        embeddings = [torch.cat(each)[:_MAX_NEIGHBOURS] for each in zip(*self.embeddings, strict=True)]
        has_choice = embeddings and len(embeddings[0]) > 2
        return Report(error, None, _same_neighbours(*embeddings) if has_choice else None, layers)


def _on_device_of(model: torch.nn.Module, batch: Batch) -> Batch:
    device = next((each.device for each in model.parameters()), None)
    return pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), batch)


def compare(
    original: torch.nn.Module,
    quantized: torch.nn.Module,
    batches: Iterable[Any],
    *,
    logits: bool | None = None,
    layers: bool = True,
) -> Report:
    """Run both modules on each batch, in eval mode, and report how far the second is from the first.

    A batch is a tensor, tuple or dict to call them with. Results are logits if they have that name, or if
    `logits` says so. `layers=False` saves the work of measuring each layer.
    """
    for name, model in (("original", original), ("quantized", quantized)):
        if not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"{name} must be a torch.nn.Module, not {type(model).__name__}.")
    own_errors = LayerErrors(original, quantized)
    if original is quantized and own_errors.shared:
        raise ArgumentError(
            "original and quantized are one module, since quantize_model works in place; quantize a "
            "copy.deepcopy of the original."
        )
    given = batches_of(batches, original, "batches")
    totals = _Totals()
    with evaluating(original), evaluating(quantized):
        for index in with_progress(range(len(given)), "Comparing"):
            batch = given[index]
            with ExitStack() as hooks:
                if layers:
                    hooks.enter_context(own_errors.watching(batch))
                theirs = run_batch(original, batch, index, "The original", logits)
            ours = run_batch(
                quantized, _on_device_of(quantized, batch), index, "The quantized model", theirs.are_logits
            )
            totals.add(theirs, ours, batch, index)
    if not totals.sums:
        raise ArgumentError("The batches hold nothing but padding.")
    return totals.report(own_errors.means())
