"""Running a model on calibration batches, and what one whole pass shows."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError, LowprecError


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Any  # the attention_mask among them, or None

    def real_rows(self, x: torch.Tensor) -> torch.Tensor:
        """A layer's input as a matrix, less the padding. Some models flatten their tokens first."""
        rows, mask = x.reshape(-1, x.shape[-1]), self.mask
        if isinstance(mask, torch.Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.to(x.device, torch.bool).flatten()]
        return rows


def _batch(given: Any, parameters: Iterable[str]) -> Batch:
    if isinstance(given, Mapping):
        return Batch((), dict(given), given.get("attention_mask"))
    if not isinstance(given, torch.Tensor | tuple | list):
        raise ArgumentError(
            f"A calibration batch must be a tensor, tuple or dict to call the model with, not {given!r:.60}."
        )
    args = (given,) if isinstance(given, torch.Tensor) else tuple(given)
    return Batch(args, {}, dict(zip(parameters, args, strict=False)).get("attention_mask"))


def batches_of(calibration: Iterable[Any], model: torch.nn.Module) -> list[Batch]:
    if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise ArgumentError(
            f"calibration must be an iterable of batches, not a {type(calibration).__name__}; put it in a "
            "list."
        )
    device, parameters = next(model.parameters()).device, inspect.signature(model.forward).parameters
    batches = [
        pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), _batch(given, parameters))
        for given in calibration
    ]
    if not batches:
        raise ArgumentError("calibration holds no batch; give it a few thousand tokens.")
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


class Ranges:
    """The largest magnitudes that a model meets: of each layer's input, and of its keys and values."""

    def __init__(
        self,
        model: Any,
        layers: Mapping[str, torch.nn.Module],
        attention: Mapping[str, torch.nn.Module],
        batches: list[Batch],
    ) -> None:
        self.inputs: dict[str, torch.Tensor] = {}
        self.kv: dict[str, torch.Tensor] = {}
        with (
            watching(layers, partial(self._note, self.inputs)),
            _watching_cache(attention, partial(self._note, self.kv)),
        ):
            for index, self._batch in enumerate(batches):
                try:
                    model(
                        *self._batch.args, **self._batch.kwargs | ({"use_cache": True} if attention else {})
                    )
                except (LowprecError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    raise ArgumentError(
                        f"The model cannot run calibration batch {index}: {error!r}"
                    ) from error
        for name, amax in (self.inputs | self.kv).items():
            if not amax.isfinite().all():
                raise ArgumentError(
                    f"The calibration data gives {name} NaN or Inf; check it, and the model's dtype."
                )

    def _note(self, seen: dict[str, torch.Tensor], name: str, *parts: torch.Tensor) -> None:
        rows = [self._batch.real_rows(part) for part in parts]
        if rows[0].numel():
            amax = torch.stack([part.abs().amax() for part in rows]).float()
            seen[name] = amax.maximum(seen.get(name, amax))
