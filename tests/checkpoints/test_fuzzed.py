"""A checkpoint with any one change loads with the weights that it holds, or is refused with a file's name."""

import json
import tempfile
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

import lowprec
from lowprec.checkpoints.inspection import inspect
from tests.checkpoints.conftest import SAMPLES, Sample
from tests.checkpoints.support import RECIPES, Q, layers
from tests.helpers.strategies import for_all, st, unless_named
from tests.helpers.support import BF16, FN, FP32

GONE = object()
WORDS = [
    "",
    "float",
    "tensor",
    "channel",
    "group",
    "block",
    "token",
    "tensor_group",
    "local",
    "static",
    "FP8",
]
WORDS += ["NVFP4", "fp8", "quark", "modelopt", "Linear", "*", "re:.*", "re:(", "re:a{9999999999}", "128x128"]
WORDS += ["false", "\0", "\ud800", "x" * 300 + ".safetensors"]
FIELDS = ["name", "type", "num_bits", "strategy", "group_size", "targets", "weights", "quant_algo", "dtype"]
values = st.just(GONE) | st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 4, 8, 16, 64, 128, 1.5, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=2),
    max_leaves=3,
)
samples = st.sampled_from(list(RECIPES))
E4M3 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "ch_axis": None}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": E4M3, "input_tensors": E4M3, "output_tensors": None, "bias": None},
    "layer_quant_config": {"*k_proj": {"weight": E4M3, "input_tensors": E4M3, "output_tensors": E4M3}},
    "layer_type_quant_config": {},
    "exclude": ["lm_head"],
    "algo_config": [{"name": "awq"}],
    "export": {"weight_format": "real_quantized", "kv_cache_group": ["*k_proj", "*v_proj"]},
}


def places(node):
    """Each container inside `node`, with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def change_one(data, options):
    (node, key), value = options[data.draw(st.sampled_from(range(len(options))))], data.draw(values)
    if value is GONE:
        del node[key]
    else:
        node[key] = value


def weights(model):
    return {name: layer.weight.dequantize() for name, layer in layers(model).items()}


@cache
def stored_weights(name):
    return weights(lowprec.load(SAMPLES / name))


@contextmanager
def changed(name):
    with tempfile.TemporaryDirectory() as parent, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*scaled dynamically")
        checkpoint = Sample(name, Path(parent))
        yield checkpoint
        _, model = (unless_named(parent, read, checkpoint.path) for read in (inspect, lowprec.load))
        if model is not None:
            torch.testing.assert_close(weights(model), stored_weights(name), rtol=0, atol=0)


@for_all(100, data=st.data(), name=samples)
def test_any_change_to_the_quantization_config_is_harmless_or_named(data, name):
    with changed(name) as checkpoint, checkpoint.config() as config:
        if name == "modelopt-fp8-kv" and data.draw(st.booleans()):
            config["quantization_config"] = json.loads(json.dumps(QUARK))
        change_one(data, [(config, "quantization_config"), *places(config["quantization_config"])])


@for_all(30, data=st.data(), name=samples)
def test_any_change_to_the_rest_of_the_config_is_harmless_or_named(data, name):
    with changed(name) as checkpoint, checkpoint.config() as config:
        change_one(data, [(config, key) for key in config])


@for_all(20, data=st.data(), name=st.sampled_from(["modelopt-fp8-kv", "modelopt-nvfp4"]))
def test_any_change_to_modelopts_own_file_is_harmless_or_named(data, name):
    with changed(name) as checkpoint, checkpoint.config() as config:
        del config["quantization_config"]
        file = checkpoint.path / "hf_quant_config.json"
        change_one(data, list(places(content := json.loads(file.read_text()))))
        file.write_text(json.dumps(content))


@for_all(20, data=st.data())
def test_any_change_to_the_index_of_shards_is_harmless_or_named(data):
    with changed("ct-nvfp4") as checkpoint:
        content = {"weight_map": checkpoint.split()}
        change_one(data, list(places(content))[:3])
        (checkpoint.path / "model.safetensors.index.json").write_text(json.dumps(content))


@for_all(
    40,
    name=samples,
    part=st.sampled_from(
        ["weight_shape", "weight_zero_point", "input_zero_point", "input_scale", "input_global_scale", "bias"]
    ).map(f"{Q}.{{}}".format)
    | st.sampled_from(["k_scale", "kv_scale", "k_proj.k_scale"]).map("model.layers.0.self_attn.{}".format),
    shape=st.lists(st.sampled_from([0, 1, 2, 128]), max_size=2),
    dtype=st.sampled_from([FP32, BF16, FN, torch.uint8, torch.int64, torch.bool]),
    value=st.sampled_from([0, 1, 128]),
)
def test_any_tensor_beside_a_layers_weight_is_harmless_or_named(name, part, shape, dtype, value):
    with changed(name) as checkpoint, checkpoint.tensors() as tensors:
        tensors[part] = torch.full(shape, value).to(dtype)
