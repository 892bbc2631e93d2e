"""What the tests of checkpoints share."""

import json

import pytest
import torch
import transformers

import lowprec
from lowprec.nn import Linear
from tests.helpers.tiny_models import tiny_llama

Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
TOKENS = torch.arange(40)[None]
RECIPES = {
    "ct-fp8-block": ("fp8_block", "fp8_group"),
    "ct-fp8-channel-dynamic": ("fp8_token", "fp8_token"),
    "ct-nvfp4": ("nvfp4", "nvfp4"),
    "hf-fp8-block": ("fp8_block", "fp8_group"),
    "modelopt-fp8-kv": ("fp8_tensor", "fp8_tensor"),
    "modelopt-nvfp4": ("nvfp4", "nvfp4"),
}
every_sample = pytest.mark.parametrize("name", list(RECIPES))


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear)}


def assert_same_model(actual, expected):
    ours, theirs = actual.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype and ours[name].float().equal(tensor.float()), name
    assert [layer.activations for layer in layers(actual).values()] == [
        layer.activations for layer in layers(expected).values()
    ]


def quantized(recipe="nvfp4_w4a16", build=tiny_llama, **options):
    return lowprec.quantize_model(build(), recipe, **options)


def tied_qwen():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 256}
    config = transformers.Qwen2Config(
        **sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
    )
    return transformers.Qwen2ForCausalLM(config).eval()


def mixed():
    model = quantized("fp8_w8a8", tied_qwen, skip=("mlp", "o_proj"))
    return lowprec.quantize_model(model, "nvfp4_w4a16", skip="o_proj")


def write_files(folder, names, text=None):
    """Each holds its own name, unless there is a `text`."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text or name)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def saved_quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]
