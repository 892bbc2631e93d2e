"""Dense MX checkpoints. The dialects store the same bytes, and differ in their names and configs."""

import json

import pytest

import lowprec
from tests.checkpoints.conftest import edited_tensors
from tests.checkpoints.support import Q, assert_same_model, quantized

QUARK_MXFP4 = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "ch_axis": -1,
    "group_size": 32,
    "scale_format": "e8m0",
    "scale_calculation_mode": "even",
}


def modelopt(algorithm, group_size=32):
    return {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "group_size": group_size,
        "ignore": ["lm_head"],
    }


def quark(**changes):
    layer = {"weight": QUARK_MXFP4, "input_tensors": QUARK_MXFP4 | {"is_dynamic": True} | changes}
    return {"quant_method": "quark", "global_quant_config": layer, "exclude": ["lm_head"]}


def save_as(model, folder, quantization):
    lowprec.save(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    with edited_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.removesuffix("_packed")] = tensors.pop(name)


@pytest.mark.parametrize(
    ("recipe", "quantization"),
    [
        ("mxfp4_w4a4", modelopt("MXFP4")),
        ("mxfp4_w4a16", modelopt("W4A16_MXFP4")),
        ("mxfp8_w8a8", modelopt("MXFP8")),
        ("mxfp4_w4a4", quark()),
    ],
)
def test_modelopts_and_quarks_spellings_give_the_same_model(tmp_path, recipe, quantization):
    model = quantized(recipe)
    save_as(model, tmp_path, quantization)
    assert_same_model(lowprec.load(tmp_path), model)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (modelopt("MXFP4", 16), "group_size is 16"),
        (quark(group_size=64), "group_size 64"),
        (quark(scale_format="float32"), "scale_format 'float32'"),
        (quark(scale_calculation_mode="floor"), "scale_calculation_mode 'floor'"),
        (quark(is_dynamic=False), "static scale"),
    ],
)
def test_a_config_that_is_not_quite_mx_is_refused(tmp_path, quantization, message):
    save_as(quantized("mxfp4_w4a4"), tmp_path, quantization)
    with pytest.raises(ValueError, match=message):
        lowprec.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scale: scale.fill_(255), "holds NaN"),
        (lambda scale: scale.float(), "is torch.float32"),
        (lambda scale: scale.T.contiguous(), "has shape"),
    ],
)
def test_a_bad_scale_names_its_tensor(tmp_path, change, message):
    lowprec.save(quantized("mxfp8_w8a8"), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{Q}.weight_scale"] = change(tensors[f"{Q}.weight_scale"])
    with pytest.raises(ValueError, match=f"{Q}.weight_scale.*{message}"):
        lowprec.load(tmp_path)


@pytest.mark.parametrize("recipes", [("mxfp8_w8a16", "fp8_w8a16"), ("mxfp4_w4a16", "nvfp4_w4a16")], ids=str)
def test_joined_layers_whose_codes_have_one_name_need_one_recipe(tmp_path, recipes):
    with pytest.raises(ValueError, match="different recipes"):
        lowprec.save(quantized({"q_proj": recipes[0], "*": recipes[1]}), tmp_path)
