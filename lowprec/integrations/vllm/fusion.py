"""Fusions that save a kernel: a quantize into the norm or activation before it, or a gate into its GEMM.

The first kernel then returns something else, so its result must go to the second alone. That is known of the
classes below. A weight-only GEMM gets our norm too, which lets it start early. attention.py has one more.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import RMSNorm

from lowprec import ops
from lowprec.activations import GELUS
from lowprec.integrations.vllm.attention import fuse_attention
from lowprec.integrations.vllm.linear import LowprecLinearMethod
from lowprec.integrations.vllm.start_up import StartUp
from lowprec.ops.float_norm import rms_norm
from lowprec.platform import target_of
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
_WITH_QK_NORM = ("qwen3.Qwen3Attention", "qwen3_moe.Qwen3MoeAttention")
# vLLM's transformers backend puts this around an activation that it has found to feed one layer alone.
_TRACED_ACTIVATION = "transformers.fusers.glu.ActAndMulQuant"


class _Feed(NamedTuple):
    parent: Any
    called: Any
    producer: Any  # says what `called` computes
    layer: Any  # takes the result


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


def _float_norm(norm: Any, layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    return rms_norm(x, norm.weight, residual, norm.variance_epsilon)


def _gated(activation: Any, layer: Any, x: torch.Tensor, *unused: Any) -> QuantizedActivation:
    options = layer.quant_method.input_options(layer)
    if isinstance(activation, SiluAndMul):
        return _carried(ops.silu_mul_quantize(x, **options))
    return _carried(ops.gelu_mul_quantize(x, approximate=activation.approximate, **options))


def _norm_examples(norm: Any, x: torch.Tensor) -> list[Any]:
    return [norm.forward(x), norm.forward(x, torch.zeros_like(x))[0]]


def _gated_examples(activation: Any, layer: Any, x: torch.Tensor) -> list[QuantizedActivation]:
    return [_gated(activation, layer, x.repeat(1, 2))]


def _feeds(model: torch.nn.Module) -> Iterator[_Feed]:
    for module in model.modules():
        for producer, consumer in _FEEDS.get(_class_of(module), {}).items():
            owner = module.get_submodule(consumer.rpartition(".")[0])
            if type(owner).__module__ == type(module).__module__:  # and not another model's attention
                child = module.get_submodule(producer)
                yield _Feed(module, child, child, module.get_submodule(consumer))
        for child in module.children():
            if _class_of(child) == _TRACED_ACTIVATION and hasattr(module, "down_proj"):
                yield _Feed(module, child, child.act, module.down_proj)


def _already_gated(x: torch.Tensor, *unused: Any) -> torch.Tensor:
    return x


def _fuse_activation(feed: _Feed) -> None:
    parent, called, activation, layer = feed
    before = getattr(getattr(parent, "gate_up_proj", None), "quant_method", None)
    if _takes_quantized_input(layer):
        called.forward = partial(_gated, activation, layer)
        layer.quant_method.example_inputs = partial(_gated_examples, activation, layer)
    elif isinstance(before, LowprecLinearMethod) and before.is_weight_only:
        called.forward = _already_gated
        before.gate = "silu" if isinstance(activation, SiluAndMul) else GELUS[activation.approximate]


def _fuse_norm(feed: _Feed) -> None:
    _, called, norm, layer = feed
    quantizes = _takes_quantized_input(layer)
    if (quantizes or _starts_early(layer, norm)) and norm.variance_size_override is None:
        called.forward = partial(_norm if quantizes else _float_norm, norm, layer)
        layer.quant_method.example_inputs = partial(_norm_examples, called)


def _takes_quantized_input(layer: Any) -> bool:
    return isinstance(layer.quant_method, LowprecLinearMethod) and layer.quant_method.takes_quantized_input


def _starts_early(layer: Any, norm: Any) -> bool:
    """Whether a weight-only GEMM gains by following our norm. An eager engine would lose on the host."""
    method = layer.quant_method
    if not isinstance(method, LowprecLinearMethod) or not method.is_weight_only:
        return False
    start_up = method.start_up
    return not start_up.engine.model_config.enforce_eager and _has_our_norm(start_up, norm.hidden_size)


def _has_our_norm(start_up: StartUp, width: int) -> bool:
    """On Hopper alone, where the gain is measured, and if the flags choose our kernel for a norm."""
    if target_of(start_up.device).sm != 90:
        return False
    row = torch.empty(width, dtype=start_up.dtype, device=start_up.device)
    return ops.explain(ops.rms_norm_quantize, row, row, "fp8_token", eps=0).backend == "triton"


def fuse(model: torch.nn.Module, start_up: StartUp) -> None:
    engine = start_up.engine
    # An adapter needs the input and the result as they were.
    if engine.lora_config is not None or not engine.additional_config.get(FUSE_OPTION, True):
        return
    # Across ranks, vLLM fuses a norm with the all-reduce before it, which saves more.
    fuses_norms = engine.parallel_config.tensor_parallel_size == 1
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for feed in _feeds(model):
        if uses[feed.called] > 1:
            continue
        if type(feed.producer) in (SiluAndMul, GeluAndMul):
            _fuse_activation(feed)
        elif type(feed.producer) is RMSNorm and fuses_norms:
            _fuse_norm(feed)
    for module in uses:
        if _class_of(module) in _WITH_QK_NORM and _has_our_norm(start_up, module.head_dim):
            fuse_attention(module, start_up)
