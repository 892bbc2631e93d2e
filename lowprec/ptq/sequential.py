"""Going through a model one block of layers at a time, with only that block's inputs in memory.

The model's own forward makes each block's arguments. The blocks before it answer from memory, and the pass
ends once it has run. Where that would change what the block gets, they run again.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowprec.ptq import gptq
from lowprec.ptq.calibration import Batch, InputStatistics, Watcher, watching


class EndOfPass(BaseException):
    """A hook raises it when it has seen enough. Not an Exception, so that no model catches it."""


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _copied(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def block_of(model: torch.nn.Module, name: str) -> str:
    """The outermost item of a list of modules that holds the layer, or else the layer."""
    parts = name.split(".")
    for depth in range(len(parts)):
        if isinstance(
            model.get_submodule(".".join(parts[:depth])), torch.nn.ModuleList | torch.nn.Sequential
        ):
            return ".".join(parts[: depth + 1])
    return name


@contextmanager
def _answering(model: torch.nn.Module, answers: Mapping[str, Any]) -> Iterator[None]:
    blocks = {model.get_submodule(name): answer for name, answer in answers.items()}
    own = {block: vars(block).get("forward") for block in blocks}
    for block, answer in blocks.items():
        vars(block)["forward"] = lambda *args, answer=answer, **kwargs: _copied(answer)
    try:
        yield
    finally:
        for block, forward in own.items():
            del vars(block)["forward"]
            vars(block).update({"forward": forward} if forward else {})


class _Call(NamedTuple):
    block: str
    takes_last_output: bool
    output: Any


class SequentialRunner:
    """`order` names the blocks as they run. Call `hessians` and then `advance` for each."""

    def __init__(self, model: torch.nn.Module, blocks: list[str], batches: list[Batch]) -> None:
        self.model = model
        self.batches = batches
        self._outputs: dict[str, list[Any]] = {}
        calls = self._trace(blocks)
        counts = Counter(call.block for call in calls)
        self.order = [*counts, *(name for name in blocks if name not in counts)]
        self._runs_once = {name for name, count in counts.items() if count == 1}
        once = [call for call in calls if call.block in self._runs_once]
        # For each block, the one before it, if that one's output is what it takes.
        self._follows = {
            call.block: before.block for before, call in pairwise(once) if call.takes_last_output
        }
        self._runs_from_memory = self._blocks_that_run_from_memory(calls)

    def _trace(self, blocks: list[str]) -> list[_Call]:
        """Each call of a block on the first batch."""
        calls: list[_Call] = []
        last: list[torch.Tensor] = []

        def note(name: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
            taken = tensors_in((args, kwargs))[:1]
            given = tensors_in(output)[:1]
            is_link = (
                bool(last and taken and given) and taken[0] is last[0] and given[0].shape == last[0].shape
            )
            calls.append(_Call(name, is_link, _copied(output)))
            last[:] = given

        with ExitStack() as hooks:
            for name in blocks:
                block = self.model.get_submodule(name)
                hooks.enter_context(block.register_forward_hook(partial(note, name), with_kwargs=True))
            self._run(0)
        return calls

    def _chain_to(self, block: str | None) -> Iterator[str]:
        while block is not None:
            yield block
            block = self._follows.get(block)

    def _blocks_that_run_from_memory(self, calls: list[_Call]) -> set[str]:
        """Those that give the same output when the blocks before them answer from memory.

        The others need more of an earlier block than the last output: a skip connection, or shared keys.
        """
        outputs = defaultdict(list)
        for call in calls:
            outputs[call.block].append(call.output)
        answers: dict[str, Any] = {}
        answers_before = {}
        for block, (output, *again) in outputs.items():
            answers_before[block] = answers
            if not again:
                answers = answers | dict.fromkeys(self._chain_to(block), output)
        # Backwards and after another batch, so that state which a block has left on a module is stale.
        self._run(-1)
        found = set()
        for block in reversed(outputs):
            with suppress(Exception):
                ours = tensors_in(self._pass(block, 0, answers_before[block]))
                pairs = zip(ours, tensors_in(outputs[block]), strict=True)
                if ours and all(one.equal(other) for one, other in pairs):
                    found.add(block)
        return found

    def _run(self, index: int) -> None:
        args, kwargs, *_ = _copied(self.batches[index])
        self.model(*args, **kwargs)

    def _pass(self, block: str, index: int, answers: Mapping[str, Any]) -> list[Any]:
        """Run a batch for as long as it can reach the block. The result has the block's outputs."""
        outputs = []

        def end(module: Any, args: Any, output: Any) -> None:
            outputs.append(_copied(output))
            if block in self._runs_once:
                raise EndOfPass

        hook = self.model.get_submodule(block).register_forward_hook(end)
        with hook, suppress(EndOfPass), _answering(self.model, answers):
            self._run(index)
        return outputs

    def _answers(self, block: str, index: int) -> dict[str, Any]:
        if block not in self._runs_from_memory:
            return {}
        return {name: known[index][0] for name, known in self._outputs.items() if known[index]}

    def run(self, block: str, index: int) -> list[Any]:
        """The block's outputs for this batch."""
        return self._pass(block, index, self._answers(block, index))

    def fork(self) -> "SequentialRunner":
        """A runner with a memory of its own."""
        twin = copy.copy(self)
        twin._outputs = dict(self._outputs)
        return twin

    def hessians(
        self,
        block: str,
        layers: Mapping[str, torch.nn.Module],
        inputs: Mapping[str, InputStatistics],
        watcher: Watcher,
    ) -> dict[str, torch.Tensor]:
        """The Hessian of each layer, over all the batches. A layer that calibration missed is left out."""
        sums: dict[str, Any] = defaultdict(int)

        def add(name: str, x: torch.Tensor) -> None:
            if name in inputs:
                sums[name] += gptq.hessian_of(batch.real_rows(x), inputs[name].typical_norm)

        with watching(layers, add):
            for index, batch in enumerate(self.batches):
                with watcher(batch):
                    self.run(block, index)
        return dict(sums)

    def _is_worth_remembering(self, block: str) -> bool:
        later = self.order[self.order.index(block) + 1 :]
        return block in self._runs_once and not self._runs_from_memory.isdisjoint(later)

    def remember(self, block: str, outputs: list[list[Any]]) -> None:
        """Keep the block's outputs for each batch, in place of what led up to them."""
        if self._is_worth_remembering(block):
            self._outputs |= dict.fromkeys(self._chain_to(block), outputs)

    def advance(self, block: str) -> None:
        """Remember what the block gives now."""
        if self._is_worth_remembering(block):
            self.remember(block, [self.run(block, index) for index in range(len(self.batches))])
