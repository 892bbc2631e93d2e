"""Quantizing a layer's input inside the norm or the activation that makes it, which saves a kernel.

The producer then returns codes and scales, so its result must go to that layer alone. That is known of
the classes below. Anything else that took it would raise.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import RMSNorm

from lowprec import ops
from lowprec.integrations.vllm.linear import LowprecLinearMethod
from lowprec.tensor import QuantizedTensor

FUSE_OPTION = "lowprec_fuse"
_MODELS = "vllm.model_executor.models."
_ATTENTION = {"input_layernorm": "self_attn.qkv_proj"}
_BLOCK = _ATTENTION | {"post_attention_layernorm": "mlp.gate_up_proj"}
_MLP = {"act_fn": "down_proj"}
# For each class, the children that feed one layer alone.
_FEEDS = {
    "llama.LlamaDecoderLayer": _BLOCK,
    "llama.LlamaMLP": _MLP,
    "mixtral.MixtralDecoderLayer": _ATTENTION,
    "qwen3.Qwen3DecoderLayer": _BLOCK,
    "qwen3.Qwen3MLP": _MLP,
    "qwen3_moe.Qwen3MoeDecoderLayer": _ATTENTION,
    "qwen3_moe.Qwen3MoeMLP": _MLP,
}
# vLLM's transformers backend puts this around an activation that it has found to feed one layer alone.
_TRACED_ACTIVATION = "transformers.fusers.glu.ActAndMulQuant"


def _class_of(module: torch.nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}".removeprefix(_MODELS)


def _carried(q: QuantizedTensor) -> QuantizedActivation:
    """vLLM's layers pass this on to their method. Its key is for vLLM's own kernels."""
    return QuantizedActivation(q.data, q.scale, q.dtype, q.shape, None)


def _norm(norm: Any, layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    options = layer.quant_method.input_options(layer) | {"eps": norm.variance_epsilon}
    if residual is None:
        return _carried(ops.rms_norm_quantize(x, norm.weight, **options))
    q, summed = ops.rms_norm_quantize(x, norm.weight, residual=residual, **options)
    return _carried(q), summed


def _gated(activation: Any, layer: Any, x: torch.Tensor, *unused: Any) -> QuantizedActivation:
    options = layer.quant_method.input_options(layer)
    if isinstance(activation, SiluAndMul):
        return _carried(ops.silu_mul_quantize(x, **options))
    return _carried(ops.gelu_mul_quantize(x, approximate=activation.approximate, **options))


def _norm_examples(norm: Any, layer: Any, x: torch.Tensor) -> list[QuantizedActivation]:
    return [_norm(norm, layer, x), _norm(norm, layer, x, torch.zeros_like(x))[0]]


def _gated_examples(activation: Any, layer: Any, x: torch.Tensor) -> list[QuantizedActivation]:
    return [_gated(activation, layer, x.repeat(1, 2))]


def _feeds(model: torch.nn.Module) -> Iterator[tuple[Any, Any, Any]]:
    """The module to call, the one that says what it computes, and the layer that takes the result."""
    for module in model.modules():
        for producer, consumer in _FEEDS.get(_class_of(module), {}).items():
            owner = module.get_submodule(consumer.rpartition(".")[0])
            if type(owner).__module__ == type(module).__module__:  # and not another model's attention
                child = module.get_submodule(producer)
                yield child, child, module.get_submodule(consumer)
        for child in module.children():
            if _class_of(child) == _TRACED_ACTIVATION and hasattr(module, "down_proj"):
                yield child, child.act, module.down_proj


def fuse(model: torch.nn.Module, engine: Any) -> None:
    # An adapter needs the input as it was.
    if engine.lora_config is not None or not engine.additional_config.get(FUSE_OPTION, True):
        return
    # Across ranks, vLLM fuses a norm with the all-reduce before it, which saves more.
    fuses_norms = engine.parallel_config.tensor_parallel_size == 1
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for called, producer, layer in _feeds(model):
        method = layer.quant_method
        if (
            not isinstance(method, LowprecLinearMethod)
            or not method.takes_quantized_input
            or uses[called] > 1
        ):
            continue
        if type(producer) in (SiluAndMul, GeluAndMul):
            called.forward = partial(_gated, producer, layer)
            method.example_inputs = partial(_gated_examples, producer, layer)
        elif type(producer) is RMSNorm and fuses_norms and producer.variance_size_override is None:
            called.forward = partial(_norm, producer, layer)
            method.example_inputs = partial(_norm_examples, producer, layer)
