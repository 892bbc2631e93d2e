"""Layers that an engine joins share their global scale, on every route."""

import copy

import pytest
import torch

import lowprec
from lowprec.nn import Linear
from lowprec.nn.joined import joined_groups
from lowprec.nn.selection import LayerSelection
from lowprec.ptq.weights import quantize_group, weight_groups
from tests.helpers.support import (
    DEVICE,
    assert_rows_close,
    assert_same_bytes,
)
from tests.helpers.tiny_models import tiny_llama


@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
def test_layers_that_vllm_joins_share_a_global_scale(method):
    model = lowprec.quantize_model(
        tiny_llama(), "nvfp4_w4a16", method=method, calibration=[torch.arange(9)[None]]
    )
    scales = [float(module.weight.global_scale) for module in model.modules() if isinstance(module, Linear)]
    assert [scales.index(scale) for scale in scales] == [0, 0, 0, 3, 4, 4, 6]


@pytest.mark.parametrize(
    ("joined", "apart"),
    [
        ("in_proj_qkv in_proj_z", "in_proj_a out_proj"),
        ("q_proj k_proj v_proj g_proj index_k_proj", "o_proj"),
        ("q_a_proj kv_a_proj_with_mqa", "q_b_proj kv_b_proj"),
        ("wk weights_proj", "wq_b"),
        ("q_proj.base_layer k_proj v_proj.linear forget_gate.f_a_proj", "q_proj.lora_A.default o_proj"),
        ("w1 w3", "w2"),
    ],
)
def test_joined_layers_are_known_by_each_models_names(joined, apart):
    names = [f"{block}.{name}" for block in "ab" for name in (*joined.split(), *apart.split())]
    assert joined_groups(names) == [[f"{block}.{name}" for name in joined.split()] for block in "ab"]


@torch.no_grad()
def test_joined_layers_are_trained_under_the_global_scale_that_they_get():
    model, tokens = (
        lowprec.nn.prepare_qat(tiny_llama().to(DEVICE, torch.bfloat16)),
        torch.arange(9, device=DEVICE)[None],
    )
    model = copy.deepcopy(model)
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight *= 3
    trained = model(tokens).logits
    lowprec.quantize_model(model, "nvfp4_w4a4")
    assert attention.q_proj.weight.global_scale == attention.k_proj.weight.global_scale
    assert_rows_close(model(tokens).logits, trained, 1e-2)


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_a_loader_that_holds_one_group_at_a_time_gets_the_same_bytes(method):
    model, recipes = tiny_llama(), {"down_proj": "fp8_w8a8", "*": "nvfp4_w4a16"}
    selection = LayerSelection(copy.deepcopy(model).to("meta"), recipes)
    expected = lowprec.quantize_model(copy.deepcopy(model), recipes, method=method)
    groups = weight_groups(selection)
    assert [len(group) for group in groups] == [3, 1, 2, 1]
    for group in groups:
        weights = {name: model.get_submodule(name).weight for name in group}
        for name, weight in quantize_group(weights, selection.recipes[group[0]].weights, method):
            assert_same_bytes(weight, expected.get_submodule(name).weight.with_layout("linear"))
