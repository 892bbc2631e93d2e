"""dequantize_model and summary."""

import copy

import pytest
import torch
from torch import nn

import lowprec
from tests.helpers.support import DEVICE, assert_rows_close
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama
from tests.ptq.support import quantized_names, stack


@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2])
def test_a_dequantized_model_is_the_architecture_again_with_the_quantized_values(build):
    model, fresh, tokens = build().to(DEVICE), build().to(DEVICE), torch.arange(9, device=DEVICE)[None]
    lowprec.quantize_model(model, "nvfp4_w4a16", calibration=[tokens], kv_cache="fp8")
    expected = model(tokens).logits
    assert lowprec.dequantize_model(model) is model
    assert list(map(type, model.modules())) == list(map(type, fresh.modules()))
    assert all(parameter.requires_grad for parameter in model.parameters()) and not model.training
    fresh.load_state_dict(model.state_dict())
    assert_rows_close(fresh(tokens).logits, expected, 1e-3)


def test_dequantizing_keeps_ties_and_the_dtype():
    model = stack()
    model[1].weight = model[0].weight
    model.append(model[2])
    values = lowprec.quantize_model(model, "fp8_w8a8").bfloat16()[0].weight.dequantize(torch.bfloat16)
    lowprec.dequantize_model(model)
    assert model[0].weight is model[1].weight and model[2] is model[3]
    assert model[0].weight.dtype == torch.bfloat16 and model[0].weight.equal(values)


def test_a_hook_that_would_be_lost_is_refused_before_anything_changes():
    model = lowprec.quantize_model(stack(), "fp8_w8a8")
    model[2].register_forward_hook(lambda *_: None)
    with pytest.raises(lowprec.LowprecError, match="2 has hooks"):
        lowprec.dequantize_model(model)
    assert len(quantized_names(model)) == 3


def test_a_summary_has_the_bytes_by_format_and_each_reason():
    names = ("first", "tied", "fp8", "lm_head", "other")
    model = nn.ModuleDict({name: nn.Linear(32, 16, bias=False) for name in names})
    model.update({"[b]narrow:100:\n": nn.Linear(24, 16, bias=False), "tokens": nn.Embedding(4, 32)})
    model.tied.weight = model.first.weight
    recipes = {"fp8": "fp8_w8a8", "re:first|tied|.*narrow": "nvfp4_w4a16"}
    found = lowprec.summary(copy.deepcopy(lowprec.quantize_model(model, recipes)))
    assert found.formats == {
        "float32": 4 * (2 * 512 + 384 + 128),
        "fp8_token": 512 + 4 * 16,
        "nvfp4": 256 + 32 + 4,
    }
    assert found.unquantized == {
        "lm_head": "skip names it",
        "other": "no recipe's pattern matches it",
        "[b]narrow:100:\n": "its input width, 24, is not a multiple of 16",
        "tokens": "it is an embedding",
    }
    lines = [line.split() for line in str(found).splitlines()]
    assert ["nvfp4", "292", "0.0", "4.2%"] in lines and r"[b]narrow:100:\n" in str(found)
