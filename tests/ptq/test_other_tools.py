"""quantize_model on a model that PEFT, accelerate or another quantizer has had first."""

import copy
import json

import pytest
import torch
from torch import nn

import lowprec
from tests.helpers.stock_readers import read_as_stock_transformers
from tests.helpers.support import assert_rows_close
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama
from tests.ptq.support import quantized_names, stack

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(3, 27).view(2, 12)


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("build", "options", "layers"),
    [
        (tiny_llama, {"target_modules": ["q_proj", "v_proj"]}, 7),
        (tiny_llama, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}, 6),
        (tiny_llama, {"target_modules": ["q_proj"], "use_dora": True}, 6),
        (tiny_gpt2, {"target_modules": ["c_attn"], "fan_in_fan_out": True}, 4),
    ],
)
def test_adapters_stay_trainable_through_quantizing_and_back(build, options, layers):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build(), peft.LoraConfig(r=16, init_lora_weights=False, **options)).eval()
    before, expected = trainable(model), model(TOKENS).logits
    lowprec.quantize_model(model, "fp8_w8a16")
    assert trainable(model) == before and len(quantized_names(model)) == layers
    out = model(TOKENS, labels=TOKENS)
    assert_rows_close(out.logits, expected, 0.1)
    out.loss.backward()
    assert all(model.get_parameter(name).grad.any() for name in before)
    assert trainable(lowprec.dequantize_model(model)) == before
    assert_rows_close(model(TOKENS).logits, out.logits, 1e-3)


def test_layers_under_adapters_are_skipped_and_joined_by_their_own_names():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    lowprec.quantize_model(model, "nvfp4_w4a16", skip=["lm_head", "re:.*o_proj$"])
    attention = model.base_model.model.model.layers[0].self_attn
    assert type(attention.o_proj.base_layer) is nn.Linear
    joined = (attention.q_proj.base_layer, attention.k_proj, attention.v_proj)
    assert len({float(layer.weight.global_scale) for layer in joined}) == 1


def test_a_dispatched_model_is_quantized_and_keeps_its_device_hooks():
    accelerate = pytest.importorskip("accelerate")
    model = tiny_llama()
    expected = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")(TOKENS).logits
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    hook = model.model.layers[0].mlp.up_proj._hf_hook
    assert lowprec.quantize_model(model, "nvfp4_w4a16")(TOKENS).logits.equal(expected)
    assert model.model.layers[0].mlp.up_proj._hf_hook is hook
    assert not quantized_names(lowprec.dequantize_model(model))


def test_an_offloaded_model_is_refused_and_the_device_map_is_blamed(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_llama()
    accelerate.dispatch_model(model, {"model": "disk", "lm_head": "cpu"}, offload_dir=tmp_path)
    with pytest.raises(lowprec.LowprecError, match="device_map"):
        lowprec.quantize_model(model, "fp8_w8a8")


@pytest.mark.parametrize(
    ("declared", "sign"),
    [
        ("compressed-tensors", "names compressed-tensors"),
        ("modelopt", "names modelopt"),
        (None, "FP8 codes without their scales"),
    ],
)
def test_a_checkpoint_that_transformers_has_opened_is_not_quantized_again(
    monkeypatch, tmp_path, declared, sign
):
    pytest.importorskip("transformers")
    read_as_stock_transformers(monkeypatch)
    pytest.importorskip("compressed_tensors")
    lowprec.save(lowprec.quantize_model(tiny_llama(), "fp8_w8a16", skip=["lm_head", "mlp"]), tmp_path)
    assert len(quantized_names(lowprec.quantize_model(lowprec.load(tmp_path), "nvfp4_w4a16"))) == 7
    config = json.loads((tmp_path / "config.json").read_text())
    section = config.pop("quantization_config") | {"quant_method": declared}
    (tmp_path / "config.json").write_text(
        json.dumps(config | ({"quantization_config": section} if declared else {}))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"already quantized by another tool.*{sign}"):
        lowprec.quantize_model(model, "nvfp4_w4a16")
    assert not quantized_names(model)


def test_a_plain_module_with_another_tools_fp8_layer_is_refused():
    model = stack()
    model[2].to(torch.float8_e4m3fn)
    for convert in (lowprec.nn.prepare_qat, lambda model: lowprec.quantize_model(model, "fp8_w8a8")):
        with pytest.raises(ValueError, match=r"weight of 2 is torch\.float8_e4m3fn"):
            convert(model)
