"""The cache and the attention function that transformers calls. Importing this imports transformers.

Only the attention function is told which tokens are padding, so the cache hands the new ones on to it.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, DynamicLayer

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.kv_cache.masks import Step, step_of
from lowprec.kv_cache.store import KVStore

_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias", "head_mask")


class _Layer(DynamicLayer):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.store: KVStore | None = None
        self.positions = 0

    def get_seq_length(self) -> int:
        return self.positions

    def crop(self, count: int) -> None:
        """transformers passes a negative count to drop, or in older versions a positive one to keep."""
        self.positions = min(count, self.positions) if count > 0 else max(self.positions + count, 0)


class PagedCache(Cache):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=_Layer)
        self.reset()

    def reset(self) -> None:
        self.layers.clear()
        self._is_real: torch.Tensor | None = None
        # The layers of one pass share a few masks, and reading one waits for the device.
        self._steps: list[tuple[torch.Tensor | None, Step]] = []
        self._pass: tuple[int, int, torch.device] | None = None

    @property
    def nbytes(self) -> int:
        return sum(layer.store.codes.nbytes for layer in self.layers if layer.store)

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self.layers.extend(_Layer() for _ in range(layer_idx + 1 - len(self.layers)))
        layer = self.layers[layer_idx]
        return (NewTokens(self, layer, layer.positions, key, value),) * 2

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._is_real is not None:
            self._is_real = self._is_real[indices.to(self._is_real.device)]
            self._steps = []
        for layer in self.layers:
            if layer.store:
                layer.store.select(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._is_real is not None:
            self.batch_select_indices(torch.arange(len(self._is_real)).repeat_interleave(repeats))

    def step(self, mask: torch.Tensor | None, past: int, key: torch.Tensor) -> Step:
        batch, _, new, _ = key.shape
        if self._is_real is None:
            self._is_real = key.new_ones(batch, 0, dtype=torch.bool)
        if len(self._is_real) != batch:
            raise ArgumentError(
                f"The cache holds {len(self._is_real)} sequences, not {batch}; make a new one."
            )
        if self._pass != (past, new, key.device):
            self._pass = (past, new, key.device)
            self._steps = []
        step = next((step for known, step in self._steps if known is mask), None)
        if step is None:
            step = step_of(mask, self._is_real[:, :past].to(key.device), new)
            self._steps.append((mask, step))
        self._is_real = step.is_real
        return step


def _unreadable(use: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model uses its cached keys ({use}), which only lowprec's attention can read. Use the model "
        "that fp8_cache was given; if you did, this model cannot."
    )


@dataclass
class NewTokens:
    cache: PagedCache
    layer: _Layer
    past: int  # layers that share keys pass the same tokens again
    key: torch.Tensor
    value: torch.Tensor

    def to(self, device: torch.device) -> "NewTokens":
        if device != self.key.device:
            raise _unreadable("a move")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _unreadable(name)

    def __getitem__(self, index: Any) -> NoReturn:
        raise _unreadable("indexing")

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise _unreadable(function.__name__)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    tokens: NewTokens,
    attention_mask: Any,
    options: dict[str, Any],
) -> torch.Tensor:
    """Store the new tokens, and attend to the layer's cache. `options` are those of transformers' call."""
    layer = tokens.layer
    key = tokens.key
    value = tokens.value
    is_causal = (
        getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    )
    lacking = {name: options.get(name) is not None for name in _UNSUPPORTED_OPTIONS} | {
        "dropout": options.get("dropout"),
        "attention in both directions": not is_causal,
        "queries that are not the new tokens": query.shape[2] != key.shape[2],
        "keys and values of different sizes": key.shape != value.shape,
    }
    if names := [name for name, asked in lacking.items() if asked]:
        raise UnsupportedError(f"The FP8 cache does not implement {', '.join(names)}; use another cache.")
    step = tokens.cache.step(attention_mask, tokens.past, key)
    batch, kv_heads, new, head_size = key.shape
    layer.store = layer.store or KVStore(
        batch, kv_heads, head_size, key.device, getattr(module, "kv_scales", None)
    )
    pair = torch.stack((key, value)).detach().transpose(2, 3)
    query = query.transpose(1, 2)
    if len(step.rows) == batch * new:
        out = layer.store.attend(query.flatten(0, 1), pair.flatten(1, 2), step, options.get("scaling"))
    else:
        real = (step.rows, step.columns)
        out = query.new_zeros(query.shape)
        out[real] = layer.store.attend(
            query[real], pair[:, step.rows, step.columns], step, options.get("scaling")
        )
    layer.positions = tokens.past + new
    return out.view(query.shape)
