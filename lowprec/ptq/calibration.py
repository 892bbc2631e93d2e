"""Running a model on calibration batches, and what one whole pass shows."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError, LowprecError


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Any  # the attention_mask among them, or None
    is_own_text: bool = False  # whether the model wrote it

    def real_rows(self, x: torch.Tensor) -> torch.Tensor:
        """A layer's input as a matrix, less the padding. Some models flatten their tokens first."""
        rows = x.reshape(-1, x.shape[-1])
        mask = self.mask
        if isinstance(mask, torch.Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.to(x.device, torch.bool).flatten()]
        return rows


# Hooks of a caller's own, which stay on while the model runs this batch.
Watcher = Callable[[Batch], AbstractContextManager[Any]]


def _batch(given: Any, parameters: Iterable[str]) -> Batch:
    if isinstance(given, Batch):
        return given
    if isinstance(given, Mapping):
        return Batch((), dict(given), given.get("attention_mask"))
    if not isinstance(given, torch.Tensor | tuple | list):
        raise ArgumentError(
            f"A batch must be a tensor, tuple or dict to call the model with, not {given!r:.60}."
        )
    args = (given,) if isinstance(given, torch.Tensor) else tuple(given)
    return Batch(args, {}, dict(zip(parameters, args, strict=False)).get("attention_mask"))


def batches_of(
    calibration: Iterable[Any], model: torch.nn.Module, argument: str = "calibration"
) -> list[Batch]:
    if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise ArgumentError(
            f"{argument} must be an iterable of batches, not a {type(calibration).__name__}; put it in a "
            "list."
        )
    device = next((each.device for each in model.parameters()), None)
    parameters = inspect.signature(model.forward).parameters
    batches = [
        pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), _batch(given, parameters))
        for given in calibration
    ]
    if not batches:
        raise ArgumentError(f"{argument} holds no batch; give it a few thousand tokens.")
    return batches


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """By name, because layers are replaced meanwhile."""
    modes = {name: module.training for name, module in model.named_modules(remove_duplicate=False)}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # Some modules do more in `train` than set the flag, as when LoRA merges its weights.
        model.train(modes[""])
        for name, module in model.named_modules(remove_duplicate=False):
            module.training = modes.setdefault(name, modes.get(name.rpartition(".")[0], False))


@contextmanager
def watching(
    layers: Mapping[str, torch.nn.Module], see: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """Show `see` the name and the input of each of these layers that is called."""
    with ExitStack() as hooks:
        for name, layer in layers.items():

            def hook(layer: Any, args: Any, kwargs: Any, name: str = name) -> None:
                see(name, next(iter((*args, *kwargs.values()))))

            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@contextmanager
def _watching_cache(attention: Mapping[str, torch.nn.Module], see: Callable[..., None]) -> Iterator[None]:
    """Show `see` the keys and values as they are written: a sliding window keeps only the last ones."""

    def caches(args: Any, kwargs: Any) -> list[Any]:
        return [part for part in (*args, *kwargs.values()) if hasattr(part, "get_seq_length")]

    def update(name: str, own: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        see(name, *(x.transpose(1, 2).flatten(2) for x in (keys, values)))
        return own(keys, values, *args, **kwargs)

    def begin(name: str, module: Any, args: Any, kwargs: Any) -> None:
        for cache in caches(args, kwargs):
            cache.update = partial(update, name, cache.update)

    def end(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        for cache in caches(args, kwargs):
            vars(cache).pop("update", None)

    with ExitStack() as hooks:
        for name, module in attention.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(begin, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(end, with_kwargs=True))
        yield


class InputStatistics:
    """What calibration has seen of one tensor. Rows of zeros, such as padding's, do not count."""

    def __init__(self) -> None:
        self.amax = torch.zeros(())
        self.rows = 0
        self._sum_of_log_norms = 0.0

    def add(self, rows: torch.Tensor) -> None:
        norms = row_norms(rows)
        norms = norms[norms != 0]
        if len(norms):
            self.amax = rows.abs().amax().float().maximum(self.amax.to(rows.device))
            self.rows += len(norms)
            self._sum_of_log_norms += float(norms.log().sum())

    def check_finite(self, name: str) -> None:
        if not self.amax.isfinite():
            raise ArgumentError(
                f"The calibration data gives {name} NaN or Inf; check it, and the model's dtype."
            )

    @property
    def gives_scale(self) -> bool:
        """A static scale from zeros or from one token would clip nearly every later input."""
        return self.rows > 1

    @property
    def typical_norm(self) -> float:
        """The geometric mean of the rows' norms, which a few huge rows hardly move."""
        return math.exp(self._sum_of_log_norms / max(self.rows, 1))


def row_norms(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)


def observe(
    model: torch.nn.Module,
    layers: Mapping[str, torch.nn.Module],
    attention: Mapping[str, torch.nn.Module],
    batches: list[Batch],
    watcher: Watcher,
) -> tuple[dict[str, InputStatistics], dict[str, tuple[InputStatistics, InputStatistics]]]:
    """The inputs of each layer that the batches reach, and the keys and values of each attention module."""
    inputs: dict[str, InputStatistics] = defaultdict(InputStatistics)
    cached: dict[str, tuple[InputStatistics, InputStatistics]] = {}

    def note(name: str, seen: InputStatistics, x: torch.Tensor) -> None:
        seen.add(batch.real_rows(x))
        seen.check_finite(name)

    def note_input(name: str, x: torch.Tensor) -> None:
        if x.numel():
            note(name, inputs[name], x)

    def note_cached(name: str, *pair: torch.Tensor) -> None:
        for seen, x in zip(
            cached.setdefault(name, (InputStatistics(), InputStatistics())), pair, strict=True
        ):
            note(name, seen, x)

    with watching(layers, note_input), _watching_cache(attention, note_cached):
        for index, batch in enumerate(batches):
            try:
                with watcher(batch):
                    model(*batch.args, **batch.kwargs | ({"use_cache": True} if attention else {}))
            except (LowprecError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise ArgumentError(f"The model cannot run calibration batch {index}: {error!r}") from error
    return dict(inputs), cached
