"""The interfaces of the paged KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from lowprec.interfaces.base import Implementation
from lowprec.platform import Target

# What a PagedAttention must declare before it is asked for it.
FEATURES = ("sinks", "softcap", "return_lse", "value_head_size")
# In bytes. A backend that copies keys and values is passed over where the copy could be larger.
LARGEST_COPY = 2**30
# This leaves room, so that a scale seldom grows again.
GROWN_AMAX = 64


class WriteKVProblem(NamedTuple):
    device: torch.device
    target: Target
    cache_dtype: torch.dtype
    kv_heads: int
    head_size: int
    value_head_size: int
    grows_scales: bool = False  # see `KVWriter`

    @property
    def operation(self) -> str:
        return KVWriter.operation

    @property
    def format(self) -> None:
        return None


class AttentionProblem(NamedTuple):
    device: torch.device
    target: Target
    dtype: torch.dtype
    cache_dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    causal: bool
    window: int | None
    is_decode: bool  # one token for each sequence, and no cu_query_lens
    fp8_products: bool = False  # VLLM_ROCM_FP8_MFMA_PAGE_ATTN applies: round queries and weights to FP8
    other_value_size: int | None = None  # the values' head size, if it is not the keys'
    has_sinks: bool = False
    has_softcap: bool = False
    returns_lse: bool = False
    is_large: bool = False  # what the block tables have room for would pass LARGEST_COPY in 16 bits

    @property
    def value_head_size(self) -> int:
        return self.other_value_size or self.head_size

    @property
    def features(self) -> tuple[str, ...]:
        asked = (self.has_sinks, self.has_softcap, self.returns_lse, self.other_value_size)
        return tuple(name for name, is_asked in zip(FEATURES, asked, strict=True) if is_asked)

    @property
    def operation(self) -> str:
        return PagedAttention.operation

    @property
    def format(self) -> None:
        return None


class Cache(NamedTuple):
    """Pages of [pages, page size, KV heads, head size] with any strides, and scales of [KV heads]."""

    keys: torch.Tensor
    values: torch.Tensor
    k_scale: torch.Tensor
    v_scale: torch.Tensor


class Sequences(NamedTuple):
    """Where each sequence's keys and queries are. The values are unchecked."""

    block_tables: torch.Tensor
    kv_lens: torch.Tensor
    cu_query_lens: torch.Tensor | None


WriteKVPlan = Callable[[torch.Tensor, torch.Tensor, Cache, torch.Tensor], None]
AttentionPlan = Callable[..., Any]


def tensors_of(*arguments: Any, **options: Any) -> list[torch.Tensor]:
    """Those among a plan's arguments, in their order, with the cache and the sequences spread out."""
    spread = (
        part
        for each in (*arguments, *options.values())
        for part in (each if isinstance(each, tuple) else (each,))
    )
    return [part for part in spread if isinstance(part, torch.Tensor)]


class BindablePlan(ABC):
    """A WriteKVPlan or an AttentionPlan that can also be bound, as `lowprec.binding` describes."""

    @abstractmethod
    def bind(self, *arguments: Any, **options: Any) -> Callable[..., Any] | None:
        """A function of `tensors_of` a call like this one, or None. Binding may make the call."""


class KVWriter(Implementation[WriteKVProblem, WriteKVPlan]):
    """Plans `run(key, value, cache, slots)`.

    With `grows_scales`, a head's scale is first replaced if a new value would saturate under it: by the power
    of two that takes the largest to GROWN_AMAX or up to twice that, and to half as much in fnuz. The head's
    stored codes are rescaled to match.
    """

    operation = "write_kv"


class PagedAttention(Implementation[AttentionProblem, AttentionPlan]):
    """Plans `run(query, cache, sequences, softmax_scale) -> Tensor`.

    `run` also gets `sinks` and `softcap` by keyword where the problem has them. Where it `returns_lse`, the
    result is a pair.
    """

    operation = "paged_attention"
    features: Collection[str] = ()

    def undeclared(self, problem: AttentionProblem) -> list[str]:
        return [f"it does not implement {name}" for name in problem.features if name not in self.features]
