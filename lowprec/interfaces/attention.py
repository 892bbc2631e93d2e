"""The interfaces of the paged KV cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lowprec.interfaces.base import Implementation
from lowprec.platform import Target


class WriteKVProblem(NamedTuple):
    device: torch.device
    target: Target
    cache_dtype: torch.dtype
    kv_heads: int
    head_size: int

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
AttentionPlan = Callable[[torch.Tensor, Cache, Sequences, float], torch.Tensor]


class KVWriter(Implementation[WriteKVProblem, WriteKVPlan]):
    """Plans `run(key, value, cache, slots)`."""

    operation = "write_kv"


class PagedAttention(Implementation[AttentionProblem, AttentionPlan]):
    """Plans `run(query, cache, sequences, softmax_scale) -> Tensor`."""

    operation = "paged_attention"
