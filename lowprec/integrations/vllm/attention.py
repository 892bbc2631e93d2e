"""Qwen3's attention as one operator: our kernel for the QK norm, RoPE and KV write, then vLLM's attention.

That saves two of three kernels, and outside a CUDA graph the host's time for them.
"""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.attention import attention as vllm_attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from lowprec.formats import next_power_of_2
from lowprec.integrations.vllm.start_up import StartUp
from lowprec.ops import calls
from lowprec.ops.operation import Operator

# Its cache holds a head's key and value side by side, and it attends without being handed either.
_BACKEND = "FLASH_ATTN"


def _bind(*arguments: Any) -> calls.Bound:
    from lowprec.integrations.vllm import qk_rope  # it imports Triton

    return qk_rope.bind(*arguments)


def _body(out: torch.Tensor, layer_name: str, eps: float, *tensors: torch.Tensor) -> None:
    _, _, cache, slots = vllm_attention.get_attention_context(layer_name)
    written = (cache, slots) if slots is not None and cache.numel() else (None, None)
    query = calls.run(_bind, (out.shape[1], eps), (*tensors, *written))
    vllm_attention.unified_attention_with_output(query, None, None, out, layer_name)


_OPERATOR = Operator(
    "vllm_attention",
    "(Tensor(a!) out, str layer_name, float eps, Tensor qkv, Tensor q_weight, Tensor k_weight, Tensor table, "
    "Tensor positions) -> ()",
    _body,
    lambda *arguments: None,
)


def _forward(module: Any, positions: torch.Tensor, hidden_states: Any) -> torch.Tensor:
    qkv, _ = module.qkv_proj(hidden_states)
    # A piecewise CUDA graph reads it, so the piece before must allocate it.
    out = qkv.new_empty(qkv.shape[0], module.num_heads, module.head_dim)
    _OPERATOR.run(
        out,
        module.attn.layer_name,
        module.q_norm.variance_epsilon,
        qkv,
        module.q_norm.weight,
        module.k_norm.weight,
        module.rotary_emb.cos_sin_cache,
        positions,
    )
    return module.o_proj(out.flatten(1))[0]


def _is_supported(module: Any, engine: Any) -> bool:
    layer, rope, ranks = module.attn, module.rotary_emb, engine.parallel_config
    return (
        type(getattr(module, "q_norm", None)) is RMSNorm
        and module.head_dim == next_power_of_2(module.head_dim)
        # Its subclasses for long contexts change only the table.
        and getattr(type(rope), "forward_native", None) is RotaryEmbedding.forward_native
        and rope.is_neox_style
        and rope.rotary_dim == module.head_dim
        and type(layer) is vllm_attention.Attention
        and layer.attn_type == "decoder"
        and layer.attn_backend.get_name() == _BACKEND
        and layer.kv_cache_torch_dtype == engine.model_config.dtype
        and layer.kv_sharing_target_layer_name is None
        and ranks.decode_context_parallel_size == ranks.prefill_context_parallel_size == 1
    )


def fuse_attention(module: Any, start_up: StartUp) -> None:
    engine = start_up.engine
    if not _is_supported(module, engine):
        return
    module.forward = partial(_forward, module)
    start_up.change_cache_key(f"fused {module.attn.layer_name}")
    # Attention must stay out of piecewise CUDA graphs, which serve any mix of requests.
    splits = engine.compilation_config.splitting_ops
    if splits and _OPERATOR.overload.name() not in splits:
        splits.append(_OPERATOR.overload.name())
