"""Each quantized layer's own error: its output for the original's input, against the original's output."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError
from lowprec.nn import Embedding, Experts, Linear
from lowprec.nn.embedding import is_plain_table
from lowprec.nn.recognition import holds_experts
from lowprec.nn.selection import is_linear, matrix
from lowprec.ptq.calibration import Batch, row_norms

_QUANTIZED = (Linear, Embedding, Experts)
_RECORDED_TOKENS = 64


class Call(NamedTuple):
    """Of a layer of the original."""

    inputs: tuple[Any, ...]
    output: torch.Tensor
    shape: tuple[int, ...] | None  # of its weight


def _shape(layer: Any) -> tuple[int, ...] | None:
    return tuple(matrix(layer).shape) if is_linear(layer) or is_plain_table(layer) else None


def _can_be_quantized(layer: torch.nn.Module) -> bool:
    return _shape(layer) is not None or holds_experts(layer) or isinstance(layer, Experts)


@contextmanager
def _watching(layers: dict[str, torch.nn.Module], see: Callable[[str, Call], None]) -> Iterator[None]:
    def hook(name: str, layer: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        if output.numel():
            see(name, Call((*args, *kwargs.values()), output, _shape(layer)))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def _row_errors(layer: Any, call: Call, batch: Batch) -> torch.Tensor:
    """The relative error of each token. One whose output is zero has none."""
    weight = (layer.gate_up if isinstance(layer, Experts) else layer).qweight
    x, *rest = (each.to(weight.device) if isinstance(each, torch.Tensor) else each for each in call.inputs)
    ours = batch.real_rows(layer(x.to(weight.dtype) if x.is_floating_point() else x, *rest)).float()
    theirs = batch.real_rows(call.output).to(ours.device)
    norms = row_norms(theirs)
    return (row_norms(ours - theirs) / norms)[norms > 0]


def _largest_first(errors: dict[str, float]) -> dict[str, float]:
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


class LayerErrors:
    """For each quantized layer that has a counterpart in the original, of the same name and shape."""

    def __init__(self, original: torch.nn.Module, quantized: torch.nn.Module) -> None:
        theirs = {name: each for name, each in original.named_modules() if _can_be_quantized(each)}
        ours = {name: each for name, each in quantized.named_modules() if isinstance(each, _QUANTIZED)}
        self.shared = [name for name, layer in ours.items() if theirs.get(name) is layer]
        self._ours = ours
        self._theirs = {
            name: layer
            for name, layer in theirs.items()
            if name in ours and layer is not ours[name] and _shape(layer) == _shape(ours[name])
        }
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()

    def _add(self, batch: Batch, name: str, call: Call) -> None:
        errors = _row_errors(self._ours[name], call, batch)
        self._sums[name] += float(errors.sum())  # type: ignore[assignment]
        self._counts[name] += len(errors)

    def watching(self, batch: Batch) -> Any:
        """While the original runs this batch."""
        return _watching(self._theirs, partial(self._add, batch))

    def means(self) -> dict[str, float]:
        return _largest_first(
            {name: self._sums[name] / count for name, count in self._counts.items() if count}
        )


def record(model: Any, window: torch.Tensor) -> dict[str, Call]:
    """A language model's calls on a few tokens, for `errors` to use once the model is gone."""
    seen: dict[str, Call] = {}

    def keep(name: str, call: Call) -> None:
        inputs = (
            each.to("cpu", copy=True) if isinstance(each, torch.Tensor) else each for each in call.inputs
        )
        seen[name] = Call(tuple(inputs), call.output.to("cpu", copy=True), call.shape)

    with _watching({name: each for name, each in model.named_modules() if _can_be_quantized(each)}, keep):
        model(window[None, :_RECORDED_TOKENS], use_cache=False)
    return seen


def errors(model: torch.nn.Module, recording: dict[str, Call], for_plot: bool) -> dict[str, float]:
    """A table leaves out the layers of another shape. A plot would hide that it does."""
    found = {}
    for name, layer in model.named_modules():
        if not (isinstance(layer, _QUANTIZED) and (call := recording.get(name))):
            continue
        if _shape(layer) == call.shape:
            if len(tokens := _row_errors(layer, call, Batch((), {}, None))):
                found[name] = float(tokens.mean())
        elif for_plot:
            raise ArgumentError(
                f"{name} has shape {_shape(layer)}, and the original's {call.shape}; --plot needs "
                "checkpoints of one model."
            )
    return _largest_first(found)
