"""Real architectures at toy sizes, with random weights."""

import pytest


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).eval()


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def key_sharing_gemma4():
    """Its last two blocks take the keys and values of the first two, from a dictionary that they pass on."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 32}
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    inputs = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16}
    return transformers.Gemma4ForCausalLM(
        transformers.Gemma4TextConfig(**sizes, **heads, **layers, **inputs)
    ).eval()


def save_with_tokenizer(model, folder):
    """With a tokenizer that has one token for each byte."""
    import tokenizers
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: index for index, token in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        byte_level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
