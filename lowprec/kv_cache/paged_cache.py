"""The cache that transformers calls. Importing this imports transformers.

Only the attention function is told which tokens are padding, so the cache hands the new ones on to it.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, DynamicLayer

from lowprec.errors import UnsupportedError
from lowprec.kv_cache.history import History
from lowprec.kv_cache.store import KVStore


class Layer(DynamicLayer):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self, history: History, window: int | None) -> None:
        super().__init__()
        self.history = history
        self.window = window
        self.store: KVStore | None = None
        self.is_compileable = history.max_length is not None

    def get_seq_length(self) -> Any:
        return self.history.length

    def get_max_length(self) -> int:
        return self.history.max_length or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.history.max_length or self.history.length + query_length, 0


class PagedCache(Cache):  # type: ignore[misc]
    def __init__(self, windows: Sequence[int | None], max_length: int | None) -> None:
        self.history = History(max_length)
        # A traced call's module and its own attention, for the hook that switches back.
        self.switched: tuple[Any, str] | None = None
        super().__init__(layers=[Layer(self.history, window) for window in windows])

    @property
    def _stores(self) -> list[KVStore]:
        return [layer.store for layer in self.layers if layer.store]

    @property
    def nbytes(self) -> int:
        return sum(store.cache.keys.nbytes + store.cache.values.nbytes for store in self._stores)

    def reset(self) -> None:
        """A cache of a fixed length keeps its memory and its batch size, so a CUDA graph stays valid."""
        if self.history.max_length is None:
            self.history = History(None)
            self.layers[:] = [Layer(self.history, layer.window) for layer in self.layers]
        else:
            self.history.crop(-self.history.max_length)
            for store in self._stores:
                store.forget_scales()

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        while len(self.layers) <= layer_idx:
            self.layers.append(Layer(self.history, None))
        return (NewTokens(self.layers[layer_idx], key, value),) * 2

    def crop(self, count: int) -> None:
        self.history.crop(count)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.history.select(indices)
        for store in self._stores:
            store.select(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.history.is_real is not None:
            self.batch_select_indices(torch.arange(len(self.history.is_real)).repeat_interleave(repeats))


def _unreadable(use: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model uses its cached keys ({use}), which only lowprec's attention can read. Use the model "
        "that fp8_cache was given; if you did, this model cannot."
    )


class NewTokens:
    """Stands for a layer's keys or values. Layers that share keys pass the same tokens again."""

    def __init__(
        self, layer: Layer, key: torch.Tensor, value: torch.Tensor, is_expanded: bool = False
    ) -> None:
        self.layer = layer
        self.key = key
        self.value = value
        self.is_expanded = is_expanded
        self.is_stored = False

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


def expand_kv(module: Any, latent: Any, rotary: Any) -> Any:
    """Replaces the method by which DeepSeek's attention makes keys and values of the latents in its cache."""
    if not isinstance(latent, NewTokens):
        return type(module).expand_kv(module, latent, rotary)
    key, value = type(module).expand_kv(module, latent.key, latent.value)
    return (NewTokens(latent.layer, key, value, is_expanded=True),) * 2
