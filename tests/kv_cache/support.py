"""Tiny models with each kind of attention that the FP8 cache takes."""

import pytest
import torch

import lowprec
from tests.helpers.support import DEVICE
from tests.helpers.tiny_models import tiny_llama

transformers = pytest.importorskip("transformers")
# FP8 keeps four bits of each key and value.
CACHE_ERROR = 0.08
SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def sliding_qwen():
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES, **HEADS, **window)).eval()


def key_sharing_gemma():
    sizes = SIZES | {
        "num_hidden_layers": 4,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 16,
    }
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    config = transformers.Gemma3nTextConfig(
        **sizes, **HEADS, **layers, head_dim=32, activation_sparsity_pattern=[0.0] * 4
    )
    return transformers.Gemma3nForCausalLM(config).eval()


def gpt_oss():
    """It has sinks, and a window in every other layer."""
    experts = {"num_local_experts": 1, "num_experts_per_tok": 1, "experts_implementation": "batched_mm"}
    config = transformers.GptOssConfig(**SIZES, **HEADS, **experts, head_dim=32, sliding_window=5)
    model = transformers.GptOssForCausalLM(config).eval()
    for layer in model.model.layers:
        layer.self_attn.sinks.copy_(torch.tensor([0.25, 0.75]))
    return model


def capped_gemma():
    caps = {"attn_logit_softcapping": 0.1, "query_pre_attn_scalar": 16, "attn_implementation": "eager"}
    config = transformers.Gemma2Config(**SIZES, **HEADS, **caps, head_dim=32, sliding_window=5)
    return transformers.Gemma2ForCausalLM(config).eval()


def deepseek(kv_lora_rank=512):
    """Its keys have 192 values and its values 128."""
    heads = {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": kv_lora_rank,
    }
    model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**SIZES, **heads)).eval()
    for layer in model.model.layers:
        # `attentive` would make these too large beside the other models'.
        layer.self_attn.kv_a_layernorm.weight /= 16
        layer.self_attn.q_a_layernorm.weight /= 4
    return model


def attentive(build=tiny_llama):
    """Fresh weights are so small that attention hardly moves the logits."""
    model = build().to(DEVICE)
    for name, weight in model.named_parameters():
        weight *= 4 if "attn" in name else 1
    return model


def tokens(*shape):
    return torch.randint(3, 256, shape, device=DEVICE)


def left_padded(prompt, lengths):
    return (torch.arange(prompt.shape[1], 0, -1) <= torch.tensor(lengths)[:, None]).to(DEVICE, torch.int64)


def generate(model, prompt, mask=None, cache=None, **options):
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt) if mask is None else mask,
        past_key_values=lowprec.fp8_cache(model) if cache is None else cache,
        **{"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0} | options,
        return_dict_in_generate=True,
        output_logits=True,
    )
