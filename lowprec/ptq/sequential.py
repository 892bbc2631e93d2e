"""Going through a model one block of layers at a time, with only that block's inputs in memory.

The model's own forward makes each block's arguments. The blocks before it answer from memory, and the pass
ends once it has run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.ptq.calibration import Batch, watching


class _EndOfPass(BaseException):
    """Not an Exception, so that no model catches it."""


def _tensors(value: Any) -> list[torch.Tensor]:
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


class Walk:
    """`order` names the blocks as they run. Call `hessians` and then `advance` for each."""

    def __init__(self, model: torch.nn.Module, blocks: list[str], batches: list[Batch]) -> None:
        self.model, self.batches = model, batches
        self._outputs: dict[str, list[Any]] = {}
        calls, result = self._trace(blocks)
        counts = Counter(name for name, _, _ in calls)
        self.order = [*counts, *(name for name in blocks if name not in counts)]
        self._runs_once = {name for name, count in counts.items() if count == 1}
        once = [call for call in calls if call[0] in self._runs_once]
        # For each block, the one before it, if that one's output is what it takes.
        self._follows = {name: before[0] for before, (name, is_link, _) in pairwise(once) if is_link}
        self._remembers = self._gives_same_result({name: output for name, _, output in once}, result)

    def _trace(self, blocks: list[str]) -> tuple[list[tuple[str, bool, Any]], Any]:
        """Each call of a block on the first batch: whether it got the last one's output, and its own."""
        calls: list[tuple[str, bool, Any]] = []
        last: list[torch.Tensor] = []

        def note(name: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
            taken, given = _tensors((args, kwargs))[:1], _tensors(output)[:1]
            is_link = (
                bool(last and taken and given) and taken[0] is last[0] and given[0].shape == last[0].shape
            )
            calls.append((name, is_link, _copied(output)))
            last[:] = given

        with ExitStack() as hooks:
            for name in blocks:
                block = self.model.get_submodule(name)
                hooks.enter_context(block.register_forward_hook(partial(note, name), with_kwargs=True))
            return calls, self._run(0)

    def _chain_to(self, block: str | None) -> Iterator[str]:
        while block is not None:
            yield block
            block = self._follows.get(block)

    def _gives_same_result(self, outputs: dict[str, Any], result: Any) -> bool:
        """Whether a chain's blocks can answer for one another, which a skip connection forbids."""
        answers: dict[str, Any] = {}
        for last in self._follows.keys() - self._follows.values():
            answers |= dict.fromkeys(self._chain_to(self._follows[last]), outputs[self._follows[last]])
        with suppress(Exception), _answering(self.model, answers):
            pairs = zip(_tensors(self._run(0)), _tensors(result), strict=True)
            return all(ours.equal(theirs) for ours, theirs in pairs)
        return False

    def _run(self, index: int) -> Any:
        args, kwargs, _ = _copied(self.batches[index])
        return self.model(*args, **kwargs)

    def _passes(self, block: str, begin: Callable[[Batch], None] = lambda batch: None) -> list[Any]:
        """The block's output for each batch, or None where it did not run."""
        outputs: list[Any] = [None] * len(self.batches)

        def end(module: Any, args: Any, output: Any) -> None:
            if block in self._runs_once:
                outputs[index] = output
                raise _EndOfPass

        with self.model.get_submodule(block).register_forward_hook(end):
            for index, batch in enumerate(self.batches):
                begin(batch)
                answers = {
                    name: known[index] for name, known in self._outputs.items() if known[index] is not None
                }
                with suppress(_EndOfPass), _answering(self.model, answers):
                    self._run(index)
        return outputs

    def hessians(self, block: str, layers: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
        """x.T @ x over each layer's inputs. A layer that got none is left out."""
        sums: dict[str, Any] = defaultdict(int)
        current: list[Batch] = []

        def add(name: str, x: torch.Tensor) -> None:
            x = current[-1].real_rows(x).float()
            with torch.autocast(x.device.type, enabled=False):
                sums[name] += x.t() @ x

        with watching(layers, add):
            self._passes(block, current.append)
        return dict(sums)

    def advance(self, block: str) -> None:
        """Remember what the block gives now, in place of what led up to it."""
        if self._remembers and block in self._runs_once and block != self.order[-1]:
            self._outputs |= dict.fromkeys(self._chain_to(block), self._passes(block))
