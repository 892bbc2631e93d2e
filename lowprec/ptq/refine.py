"""`method="refine"`: GPTQ towards the original model's activations, with tokens weighted by their effect.

The original's blocks run beside the quantized ones. Inside a block, the layers that read one input are a
stage, and each stage is fitted on what the stages before it give once they are quantized. A layer that adds
to the residual stream is fitted to that whole stream, so it also makes up for the earlier blocks' errors.

Each fit is closed-form. Distilling the block scales after GPTQ, on a few thousand tokens, did not lower the
KL on unseen texts, even before the scales were rounded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.log import log
from lowprec.nn.selection import matrix
from lowprec.ptq import gptq
from lowprec.ptq.calibration import Batch, InputStatistics, row_norms
from lowprec.ptq.outputs import with_progress
from lowprec.ptq.regression import Regression, residual_gains
from lowprec.ptq.sensitivity import backpropagate
from lowprec.ptq.sequential import EndOfPass, SequentialRunner, tensors_in

# A token's weight is its squared gradient over the mean, capped, plus a floor. A few tokens must not rule.
_MAX_TOKEN_WEIGHT = 10
_LEAST_TOKEN_WEIGHT = 0.3
# Each stage costs a pass over the block, and a list of experts would have hundreds.
_MAX_STAGES = 16

# By a layer's name and a batch's index.
TokenWeights = dict[str, dict[int, torch.Tensor]]


def token_weights(model: torch.nn.Module, layers: Mapping[str, Any], batches: list[Batch]) -> TokenWeights:
    """How much each token's error in each layer matters to the model's result."""
    if not layers:
        return {}
    squares: TokenWeights = defaultdict(dict)

    def note(name: str, gradient: torch.Tensor) -> None:
        squares[name][index] = row_norms(batches[index].real_rows(gradient)).square()

    try:
        for index in with_progress(range(len(batches)), "Weighing the tokens"):
            backpropagate(model, layers, batches[index], index, lambda name, *_: partial(note, name))
    except ArgumentError as error:
        log.warning("refine weighs all tokens alike. %s", error)
        return {}
    means = {name: float(torch.cat(list(found.values())).mean()) for name, found in squares.items()}
    return {
        name: {
            index: (each / mean).clamp(max=_MAX_TOKEN_WEIGHT).float() + _LEAST_TOKEN_WEIGHT
            for index, each in squares[name].items()
        }
        for name, mean in means.items()
        if 0 < mean < torch.inf
    }


@dataclass
class _Pass:
    """One batch in one block: its input, and each layer's outputs in the order of the calls, as rows."""

    stream: torch.Tensor | None = None
    outputs: dict[str, list[torch.Tensor]] = field(default_factory=dict)

    def only_output(self, name: str) -> torch.Tensor | None:
        calls = self.outputs.get(name, ())
        return calls[0] if len(calls) == 1 else None


def _difference(original: torch.Tensor | None, ours: torch.Tensor | None) -> torch.Tensor | None:
    if original is None or ours is None or original.shape != ours.shape:
        return None
    original = original.float()
    difference = original - ours
    # A router may send other tokens to a layer now. Such a row is as far from its partner as from any.
    is_same_token = row_norms(difference) < row_norms(original - original.mean(0))
    return torch.where(is_same_token[:, None], difference, 0)


class Refinement:
    """Call `stages` for each block, in the runner's order and before any of the block's layers changes."""

    def __init__(
        self, runner: SequentialRunner, inputs: Mapping[str, InputStatistics], weights: TokenWeights
    ) -> None:
        self.model = runner.model
        self.batches = runner.batches
        self._runner = runner
        self._original_runner = runner.fork()
        self._inputs = inputs
        self._weights = weights

    def _recording(
        self, block: str, names: list[str], index: int, record: _Pass, see: Callable[..., object]
    ) -> ExitStack:
        """Hooks that fill `record`, and show `see` each layer's name and input."""
        rows_of = self.batches[index].real_rows

        def begin(module: Any, args: Any, kwargs: Any) -> None:
            for x in tensors_in((args, kwargs))[:1]:
                record.stream = rows_of(x).clone() if x.is_floating_point() and x.ndim and x.numel() else None

        def note(name: str, layer: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
            if output.numel():
                record.outputs.setdefault(name, []).append(rows_of(output).clone())
                see(name, next(iter((*args, *kwargs.values()))))

        hooks = ExitStack()
        hooks.enter_context(
            self.model.get_submodule(block).register_forward_pre_hook(begin, with_kwargs=True)
        )
        for name in names:
            layer = self.model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(note, name), with_kwargs=True))
        return hooks

    def _run_original(
        self, block: str, names: list[str]
    ) -> tuple[list[_Pass], list[list[str]], dict[str, float]]:
        """Its pass for each batch, the layers by their input, and their gains into the residual stream."""
        passes = [_Pass() for _ in self.batches]
        inputs: dict[str, torch.Tensor] = {}
        results = []
        for index, record in enumerate(passes):
            with self._recording(block, names, index, record, (inputs if index == 0 else {}).setdefault):
                results.append(self._original_runner.run(block, index))
        self._original_runner.remember(block, results)
        once = [name for name in inputs if all(len(each.outputs.get(name, ())) < 2 for each in passes)]
        by_input = defaultdict(list)
        for name in once:
            by_input[id(inputs[name])].append(name)
        first = passes[0]
        gains = {}
        for result in tensors_in(results[0])[:1]:
            after = self.batches[0].real_rows(result)
            if first.stream is not None and first.stream.shape == after.shape:
                outputs = {name: first.outputs[name][0] for name in once}
                gains = residual_gains(after.float() - first.stream, outputs)
        return passes, list(by_input.values()), gains

    def _misses(
        self, name: str, original: _Pass, ours: _Pass, gains: dict[str, float]
    ) -> torch.Tensor | None:
        own = _difference(original.only_output(name), ours.only_output(name))
        drift = _difference(original.stream, ours.stream) if name in gains else None
        if own is None or drift is None or own.shape != drift.shape:
            return own
        for earlier in list(gains)[: list(gains).index(name)]:
            added = _difference(original.only_output(earlier), ours.only_output(earlier))
            if added is not None and added.shape == drift.shape:
                drift += gains[earlier] * added
        return own + drift / gains[name]

    def _regressions(
        self, block: str, weights: dict[str, list[str]], originals: list[_Pass], gains: dict[str, float]
    ) -> dict[str, Regression]:
        """`weights` has the layers of each weight. With no `originals`, only the Hessians are summed."""
        first_names = {
            name: first for first, names in weights.items() for name in names if name in self._inputs
        }
        sums = {first: Regression(matrix(self.model.get_submodule(first))) for first in weights}

        def add(name: str, x: torch.Tensor) -> None:
            if name not in first_names or not len(rows := batch.real_rows(x)):
                return
            factors = gptq.row_factors(rows, self._inputs[name].typical_norm)
            importance = self._weights.get(name, {}).get(index)
            if originals and importance is not None and importance.shape == factors.shape:
                factors *= importance.sqrt()
            misses = self._misses(name, originals[index], ours, gains) if originals else None
            first_half = round(len(rows) * max(len(self.batches) / 2 - index, 0))
            sums[first_names[name]].add(rows, factors, misses, first_half)
            if originals and first_names.keys() <= ours.outputs.keys():
                raise EndOfPass

        for index, batch in enumerate(self.batches):  # noqa: B007
            ours = _Pass()
            with self._recording(block, list(first_names | gains), index, ours, add):
                self._runner.run(block, index)
        return sums

    def stages(self, block: str, tied: Mapping[str, list[str]]) -> Iterator[dict[str, Regression]]:
        """The sums of each stage's weights. The caller quantizes those before it asks for the next.

        `tied` has the layers of each of the block's weights. One that is used twice has no single target.
        """
        alone = [first for first, names in tied.items() if len(names) == 1]
        originals, stages, gains = self._run_original(block, alone)
        rest = dict(tied)
        for stage in stages[:_MAX_STAGES]:
            yield self._regressions(block, {name: rest.pop(name) for name in stage}, originals, gains)
        if rest:
            yield self._regressions(block, rest, [], {})
