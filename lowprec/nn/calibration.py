"""Running a model on calibration batches, and what one whole pass shows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError, LowprecError
from lowprec.nn.kv_scales import attention_layers


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def real_rows(self, x: torch.Tensor) -> torch.Tensor:
        """A layer's input as a matrix, less the padding."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == x.shape[:-1]:
            return x[mask.to(x.device, torch.bool)]
        return x.reshape(-1, x.shape[-1])


def batches_of(calibration: Iterable[Any], device: torch.device) -> list[Batch]:
    if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise ArgumentError(
            f"calibration must be an iterable of batches, not a {type(calibration).__name__}; put it in a "
            "list."
        )
    batches = []
    for given in calibration:
        if not isinstance(given, torch.Tensor | tuple | list | Mapping):
            raise ArgumentError(
                "A calibration batch must be a tensor, tuple or dict to call the model with, not "
                f"{given!r:.60}."
            )
        args = (
            ()
            if isinstance(given, Mapping)
            else (given,)
            if isinstance(given, torch.Tensor)
            else tuple(given)
        )
        batch = Batch(args, dict(given) if isinstance(given, Mapping) else {})
        batches.append(pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), batch))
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


class Ranges:
    """The largest magnitudes that a model meets: of each layer's input, and of its keys and values."""

    def __init__(self, model: Any, layers: Mapping[str, torch.nn.Module], batches: list[Batch]) -> None:
        self.inputs: dict[str, torch.Tensor] = {}
        self.kv: dict[str, torch.Tensor] = {}
        attention = attention_layers(model)
        with watching(layers, lambda name, x: self._note(self.inputs, name, self._batch.real_rows(x))):
            for index, self._batch in enumerate(batches):
                args, kwargs = self._batch
                try:
                    out = model(*args, **kwargs | ({"use_cache": True} if attention else {}))
                except (LowprecError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    raise ArgumentError(
                        f"The model cannot run calibration batch {index}: {error!r}"
                    ) from error
                self._note_cache(out, attention)
        for name, amax in (self.inputs | self.kv).items():
            if not amax.isfinite().all():
                raise ArgumentError(
                    f"The calibration data gives {name} NaN or Inf; check it, and the model's dtype."
                )

    @staticmethod
    def _note(seen: dict[str, torch.Tensor], name: str, *parts: torch.Tensor) -> None:
        if parts[0].numel():
            amax = torch.stack([part.abs().amax() for part in parts]).float()
            seen[name] = amax.maximum(seen.get(name, amax))

    def _note_cache(self, out: Any, attention: dict[str, Any]) -> None:
        parts = out.values() if isinstance(out, Mapping) else out if isinstance(out, tuple) else ()
        cached = next((part.layers for part in parts if hasattr(part, "get_seq_length")), ())
        for name, module in attention.items():
            layer: Any = cached[module.layer_idx] if module.layer_idx < len(cached) else None
            if isinstance(getattr(layer, "keys", None), torch.Tensor):
                rows = (
                    self._batch.real_rows(x.transpose(1, 2).flatten(2)) for x in (layer.keys, layer.values)
                )
                self._note(self.kv, name, *rows)
