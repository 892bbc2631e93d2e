"""What the first release saved. Run under that release, this writes the files beside it.

The tests import it for the names, and for models to load the state dicts into.
"""

import copy
import pickle
from pathlib import Path

import torch
from safetensors.torch import save_file

import lowprec
from lowprec.nn import Linear, QATLinear
from lowprec.testing import pretend

HERE = Path(__file__).parent
WIDTH = 64
IDS = torch.arange(3, 15).view(2, 6)
RECIPES = ("nvfp4_w4a16", "nvfp4_w4a4", "fp8_w8a16", "fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block")
# name: the model type, the recipe, and the other arguments of quantize_model
FOLDERS = {
    "nvfp4-nearest": ("llama", "nvfp4_w4a16", {"method": "nearest"}),
    "nvfp4-search": ("llama", "nvfp4_w4a16", {"method": "search"}),
    "nvfp4-gptq-kv": ("llama", "nvfp4_w4a4", {"method": "gptq", "calibration": [IDS]}),
    "nvfp4-uncalibrated": ("llama", "nvfp4_w4a4", {}),
    "fp8-static-kv": ("llama", "fp8_w8a8_tensor", {"calibration": [IDS]}),
    "fp8-block": ("llama", "fp8_w8a8_block", {}),
    "gpt2-kv": ("gpt2", "fp8_w8a8", {"calibration": [IDS]}),
    "experts": ("qwen3_moe", "fp8_w8a16", {}),
}


def language_model(model_type):
    import transformers

    fields = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 16, "initializer_range": 0.2}
    if model_type != "gpt2":
        fields |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
    if model_type == "qwen3_moe":
        fields |= {"moe_intermediate_size": 16, "num_experts": 2, "num_experts_per_tok": 1}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def network(is_tied=False):
    """Its first layer has a shape that every prepared layout takes."""
    first = torch.nn.Linear(WIDTH, WIDTH if is_tied else 32)
    second = torch.nn.Linear(first.out_features, WIDTH if is_tied else 16)
    if is_tied:
        second.weight = first.weight
    return torch.nn.Sequential(first, torch.nn.LayerNorm(first.out_features), second)


def _quantized(recipe, is_calibrated=False, is_tied=False):
    calibration = [torch.randn(8, WIDTH)] if is_calibrated else None
    return lambda: lowprec.quantize_model(network(is_tied), recipe, calibration=calibration)


def _by_hand(format, activations, input_scale=None, **options):
    def make():
        weight = lowprec.quantize(torch.randn(16, WIDTH), format, **options)
        return torch.nn.Sequential(Linear(weight, torch.randn(16), activations, input_scale))

    return make


def _joined():
    parts = [lowprec.quantize(size * torch.randn(8, WIDTH), "nvfp4") for size in (1, 30)]
    return torch.nn.Sequential(Linear(lowprec.concat(parts)))


def models():
    """name: the chip that it was made for, and a function that makes one like it."""
    return {recipe: ("sm_90", _quantized(recipe)) for recipe in RECIPES} | {
        "static-nvfp4": ("sm_100", _quantized("nvfp4_w4a4", is_calibrated=True)),
        "static-fp8": ("sm_90", _quantized("fp8_w8a8_tensor", is_calibrated=True)),
        "static-fnuz": ("gfx942", _quantized("fp8_w8a8_tensor", is_calibrated=True)),
        "fnuz": ("gfx942", _quantized("fp8_w8a8")),
        "tied": ("sm_90", _quantized("nvfp4_w4a4", is_calibrated=True, is_tied=True)),
        "nvfp4-fn-input": ("sm_90", _by_hand("nvfp4", "fp8_tensor", 0.01)),
        "nvfp4-fnuz-input": ("gfx942", _by_hand("nvfp4", "fp8_tensor", 0.02)),
        "groups": ("sm_90", _by_hand("fp8_group", "fp8_group", group_size=32)),
        "joined": ("sm_90", _joined),
    }


def _tensors():
    x = torch.randn(16, WIDTH, dtype=torch.bfloat16)
    layouts = ("linear", "128x4", "8x4", "128x4_shuffled", "sm103")
    tensors = {f"nvfp4 {layout}": lowprec.quantize(x, "nvfp4", layout=layout) for layout in layouts}
    for format in ("fp8_tensor", "fp8_token", "fp8_group", "fp8_block"):
        for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
            tensors[f"{format} {dtype}"] = lowprec.quantize(x, format, fp8_dtype=dtype)
    tensors["batched"] = lowprec.quantize(x.view(2, 8, WIDTH), "nvfp4")
    for chip, format in (("sm_90", "nvfp4"), ("sm_100", "nvfp4"), ("gfx942", "fp8_token")):
        with pretend(chip):
            tensors[f"prepared for {chip}"] = lowprec.prepare(lowprec.quantize(x, format))
    return tensors


def kv_scales(model):
    scales = [module.kv_scales for module in model.modules() if hasattr(module, "kv_scales")]
    return torch.cat([torch.empty(0), *(part for each in scales for part in (each.k_scale, each.v_scale))])


@torch.no_grad()
def write():
    torch.manual_seed(0)
    x = torch.randn(4, WIDTH)
    expected = {"x": x}
    for name, (model_type, recipe, options) in FOLDERS.items():
        model = lowprec.quantize_model(language_model(model_type), recipe, **options)
        lowprec.save(model, HERE / "folders" / name)
        expected[f"logits {name}"] = model(input_ids=IDS).logits
        expected[f"kv {name}"] = kv_scales(model)
        if name == "fp8-static-kv":
            torch.save(model.state_dict(), HERE / "llama_state_dict.pt")
            torch.save(model, HERE / "llama.pt")
    made = {}
    states = {}
    for name, (chip, make) in models().items():
        with pretend(chip):
            made[name] = make()
            states[name] = copy.deepcopy(made[name].state_dict())
            expected[f"output {name}"] = made[name](x)
    torch.save(states, HERE / "state_dicts.pt")
    torch.save(made, HERE / "models.pt")
    layers = {"linear": made["static-nvfp4"][0], "qat": QATLinear(WIDTH, 16)}
    expected |= {f"layer {name}": layer(x) for name, layer in layers.items()}
    (HERE / "layers.pickle").write_bytes(pickle.dumps(layers))
    tensors = _tensors()
    expected |= {f"values {name}": q.dequantize() for name, q in tensors.items()}
    (HERE / "tensors.pickle").write_bytes(pickle.dumps(tensors))
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    write()
