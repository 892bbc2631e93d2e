"""Any of transformers' architectures at a toy size, with random weights."""

import torch
import transformers

_FIELDS = {
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace depth",
    2: "eos_token_id num_hidden_layers encoder_layers decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads encoder_attention_heads decoder_attention_heads",
    8: "rotary_dim",
    # More than ten, so that their order as numbers is not that of their names.
    12: "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size",
    64: "hidden_size out_hidden_size word_embed_proj_dim max_position_embeddings",
    96: "vocab_size decoder_vocab_size",
    128: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
}


def _config(kind, **changes):
    default = kind()
    fields = {
        name: size
        for size, names in _FIELDS.items()
        for name in names.split()
        if hasattr(default, name) and not isinstance(getattr(kind, name, None), property)
    }
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    for name in kind.sub_configs:
        if (inner := getattr(default, name, None)) is not None:
            fields[name] = _config(type(inner)).to_dict()
    return kind(**fields | changes)


def tiny(architecture, **changes):
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    return kind(_config(kind.config_class, **changes)).eval()


_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
_LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
MIXTURES = {
    "Mixtral": {},
    "Qwen3Moe": {},
    "Qwen3Next": _LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
    "DeepseekV3": {},
    "Glm4Moe": {},
    "GptOss": {"intermediate_size": 64},  # square, as in the real model, so no shape shows a wrong transpose
    "Llama4": {},
    "GraniteMoe": {},
    "NemotronH": _MAMBA | {"moe_shared_expert_intermediate_size": 32},
}


@torch.no_grad()
def tiny_mixture(name="Qwen3Moe", **changes):
    """Its experts matter to the result and differ in size, and its routers have no ties."""
    model = tiny(f"{name}ForCausalLM", **MIXTURES.get(name, {}) | changes)
    for own, parameter in model.named_parameters():
        if ".experts." in own:
            sizes = torch.linspace(0.05, 0.3, len(parameter)).view(-1, *[1] * (parameter.ndim - 1))
            parameter.normal_().mul_(sizes)
        elif own.endswith((".gate.weight", ".router.weight")):
            parameter.normal_(0, 0.3)
    return model
