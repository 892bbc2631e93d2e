"""Handing a checkpoint's KV scales to vLLM's attention."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsKVCacheMethod,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from lowprec.integrations.vllm.checkpoint import Checkpoint


def cache_scheme(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """In compressed-tensors' words, which are vLLM's."""
    if not (checkpoint.attention and (checkpoint.dialect.cache_bits() == 8 or checkpoint.has_head_scales)):
        return None
    strategy = "attn_head" if checkpoint.has_head_scales else "tensor"
    return {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True}


class _InFloat32:
    def create_weights(self, layer: Any) -> None:
        """vLLM makes the scales in the model's dtype, which would round them."""
        with set_default_torch_dtype(torch.float32):
            super().create_weights(layer)  # type: ignore[misc]


class _ByTensor(_InFloat32, BaseKVCacheMethod):
    pass


class _ByHead(_InFloat32, CompressedTensorsKVCacheMethod):
    pass


class KVScales:
    """`method` is one of vLLM's own, which also converts the scales for the chip."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.heads = {
            "q_scale": checkpoint.heads,
            "k_scale": checkpoint.kv_heads,
            "v_scale": checkpoint.kv_heads,
        }
        self.are_per_head = checkpoint.has_head_scales
        config = SimpleNamespace(
            kv_cache_scheme=cache_scheme(checkpoint),
            total_num_heads=checkpoint.heads,
            total_num_kv_heads=checkpoint.kv_heads,
        )
        self.method = (_ByHead if self.are_per_head else _ByTensor)(config)

    def deliver(self, layer: Any, prefix: str, scales: Mapping[str, torch.Tensor]) -> Iterator[Any]:
        """Straight to the layer: a model's loader drops a scale whose name it does not know."""
        for own, scale in scales.items():
            if (parameter := getattr(layer, own, None)) is not None:
                values = scale.expand(self.heads[own]) if self.are_per_head else scale
                getattr(parameter, "weight_loader", default_weight_loader)(parameter, values)
        return iter(())
