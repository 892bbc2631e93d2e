"""Other tools' quantized experts. The spellings that no sample has are made from the samples."""

import re

import pytest
import torch

import lowprec
from lowprec.checkpoints import inspection
from lowprec.checkpoints.dialects.modelopt import ModelOpt
from lowprec.checkpoints.experts import find_experts
from lowprec.checkpoints.files import LoadedTensors, Tensors
from lowprec.nn import Experts
from lowprec.nn.experts_form import ExpertsForm
from tests.checkpoints.support import assert_same_model
from tests.helpers.support import FN, FP32, assert_rows_close

GPT_OSS, QWEN, DEEPSEEK, MIXTRAL = SAMPLES = [
    f"experts/{name}"
    for name in ("gpt-oss-mxfp4", "ct-nvfp4-qwen3-moe", "fp8-block-deepseek-v3", "modelopt-nvfp4-mixtral")
]
EXPERTS = "model.layers.1.mlp.experts"
ROWS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


def assert_expected_logits(sample):
    model = lowprec.load(sample.path, dtype=FP32, weight_only=True)
    assert isinstance(model.get_submodule(EXPERTS), Experts)
    assert_rows_close(model(sample.expected["input_ids"]).logits, sample.expected["logits"], 1e-4)
    assert inspection.inspect(sample.path).faults == []
    return model.get_submodule(EXPERTS)


@pytest.mark.fault(kind="unread-experts")
@pytest.mark.parametrize("name", SAMPLES)
def test_experts_load_packed_with_the_tools_own_values(sample, name):
    experts = assert_expected_logits(sample := sample(name))
    halves = experts.gate_up.weight.dequantize()[3].chunk(2)
    weights = {key.split(".")[-2]: values for key, values in sample.expected.items() if "experts" in key}
    assert weights
    for projection, values in weights.items():
        ours = halves[ROWS[projection]] if projection in ROWS else experts.down.weight.dequantize()[3]
        torch.testing.assert_close(ours, values, rtol=3e-7, atol=0)
    stored = sum(
        entry.nbytes
        for key, entry in Tensors(sample.path).entries.items()
        if re.search(r"\.1\..*\.experts", key)
    )
    assert experts.gate_up.weight.nbytes + experts.down.weight.nbytes <= stored
    assert not any(
        "experts" in layer.split(".")
        for part in inspection.inspect(sample.path).parts
        if part.format == "not quantized"
        for layer in part.layers
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_a_loaded_checkpoint_is_saved_with_the_same_bytes(sample, name, tmp_path):
    model = lowprec.load(sample(name).path)
    lowprec.save(model, tmp_path / "out")
    assert_same_model(lowprec.load(tmp_path / "out"), model)
    assert not any(entry.is_carried for entry in Tensors(tmp_path / "out").entries.values())


def test_gpt_oss_is_saved_as_it_was_published(sample, tmp_path):
    lowprec.save(lowprec.load((sample := sample(GPT_OSS)).path), tmp_path / "out")
    ours, theirs = Tensors(tmp_path / "out"), Tensors(sample.path)
    assert ours.entries.keys() == theirs.entries.keys()
    assert all(ours.read(name).equal(theirs.read(name)) for name in theirs.entries)


def test_each_down_keeps_its_input_scale_and_gate_up_gets_the_widest(sample):
    with (sample := sample(QWEN)).tensors() as tensors:
        tensors[f"{EXPERTS}.2.up_proj.input_global_scale"] = torch.tensor([0.25])
    experts = lowprec.load(sample.path).get_submodule(EXPERTS)
    stored = [tensors[f"{EXPERTS}.{at}.down_proj.input_global_scale"] for at in range(4)]
    assert experts.down.static_scale.equal(torch.cat(stored)) and experts.gate_up.static_scale == 0.25


@pytest.mark.fault(kind="unreached-expert")
def test_without_one_experts_input_scale_the_module_is_scaled_dynamically(sample):
    with (sample := sample(QWEN)).tensors() as tensors:
        del tensors[f"{EXPERTS}.3.down_proj.input_global_scale"]
    with pytest.warns(lowprec.LowprecWarning, match=f"{EXPERTS}.*dynamically"):
        experts = lowprec.load(sample.path).get_submodule(EXPERTS)
    assert (
        experts.activations == "nvfp4" and experts.down.static_scale is experts.gate_up.static_scale is None
    )


def test_mixtral_may_have_llm_compressors_names(sample):
    with (sample := sample(MIXTRAL)).tensors() as tensors:
        for name in list(tensors):
            new = (
                name.replace(".w1.", ".gate_proj.")
                .replace(".w3.", ".up_proj.")
                .replace(".w2.", ".down_proj.")
            )
            tensors[new] = tensors.pop(name)
    assert_expected_logits(sample)


def test_mixed_precision_has_one_key_for_a_module_of_experts(sample):
    with (sample := sample(MIXTRAL)).config() as config:
        layers = {
            re.sub(r"(experts)\..*|\.weight_scale$", r"\1", name)
            for name in Tensors(sample.path).entries
            if name.endswith("weight_scale")
        }
        listed = {name: {"quant_algo": "NVFP4"} for name in layers}
        config["quantization_config"] |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    assert_expected_logits(sample)


def gpt_oss_apart(tensors, is_joined):
    """Each expert as layers of its own: with gate and up interleaved as Quark has them, or apart."""
    for name in [name for name in tensors if ".experts." in name]:
        module, projection, part = re.fullmatch(r"(.*)\.(\w+)_(blocks|scales|bias)", name).groups()
        own = {
            "blocks": "weight" if is_joined else "weight_packed",
            "scales": "weight_scale",
            "bias": "bias",
        }[part]
        for expert, values in enumerate(tensors.pop(name)):
            values = values.flatten(1) if part == "blocks" else values
            is_cut = projection == "gate_up_proj" and not is_joined
            parts = {"gate_proj": values[::2], "up_proj": values[1::2]} if is_cut else {projection: values}
            tensors |= {f"{module}.{expert}.{each}.{own}": rows.clone() for each, rows in parts.items()}


def gpt_oss_transposed(tensors):
    for name in [name for name in tensors if name.endswith(("_blocks", "_scales"))]:
        new = name.replace("_blocks", "").replace("_scales", "_weight_scale")
        tensors[new] = tensors.pop(name).flatten(2).mT.contiguous()


QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
CT_MXFP4 = {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": "torch.uint8"}
SPELLINGS = {
    "quark": (lambda tensors: gpt_oss_apart(tensors, True), {"global_quant_config": {"weight": QUARK_MXFP4}}),
    "compressed-tensors": (
        lambda tensors: gpt_oss_apart(tensors, False),
        {"config_groups": {"group_0": {"targets": ["Linear"], "weights": CT_MXFP4}}},
    ),
    "modelopt": (gpt_oss_transposed, {"quant_algo": "W4A16_MXFP4"}),
}


@pytest.mark.fault(kind="gate-and-up")
@pytest.mark.parametrize("method", SPELLINGS)
def test_experts_stored_interleaved_apart_or_transposed_are_one_model(sample, method):
    expected = lowprec.load((sample := sample(GPT_OSS)).path)
    respell, section = SPELLINGS[method]
    with sample.tensors() as tensors, sample.config() as config:
        respell(tensors)
        config["quantization_config"] = {"quant_method": method} | section
    assert_same_model(lowprec.load(sample.path), expected)
    assert_expected_logits(sample)


def modelopt_layer(name, values):
    q = lowprec.quantize(values, "nvfp4")
    return {
        f"{name}.weight": q.data,
        f"{name}.weight_scale": q.scale,
        f"{name}.weight_scale_2": 1 / q.global_scale,
    }


def built(tensors, form, algorithm="W4A16_NVFP4"):
    stored = find_experts(source := LoadedTensors(tensors), ModelOpt(quant_algo=algorithm), "e", form)
    experts = stored.build(stored.scheme(), FP32, torch.device("cpu"))
    assert not source.unread
    return experts


@pytest.mark.fault(kind="expert-scales")
def test_a_gate_and_an_up_keep_their_own_global_scales():
    tensors = {}
    for expert, size in enumerate((1, 1000)):
        for projection, value in (("gate_proj", 1), ("up_proj", 3), ("down_proj", 1)):
            tensors |= modelopt_layer(f"e.{expert}.{projection}", torch.full((64, 64), size * value / 64))
    out = built(tensors, ExpertsForm(2, 64, 64))(torch.ones(1, 64), torch.tensor([[0]]), torch.ones(1, 1))
    torch.testing.assert_close(out, torch.full((1, 64), 2.1931758))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_modelopts_fused_experts_have_one_scale_for_all(format):
    form = ExpertsForm(3, 64, 32, is_transposed=True)
    tensors, expected = {}, []
    for name, shape in zip(form.weight_names, form.matrix_shapes, strict=True):
        q = lowprec.quantize(torch.randn(3, *shape), format)
        expected.append(q.dequantize())
        tensors |= {f"e.{name}": q.data.mT, f"e.{name}_input_scale": torch.tensor(0.5)}
        if format == "nvfp4":
            tensors |= {f"e.{name}_weight_scale": q.scale.mT, f"e.{name}_weight_scale_2": 1 / q.global_scale}
        else:
            tensors[f"e.{name}_weight_scale"] = q.scale[0]
    experts = built(tensors, form, "NVFP4" if format == "nvfp4" else "FP8")
    for projection, values in zip((experts.gate_up, experts.down), expected, strict=True):
        assert projection.weight.format == format
        assert (projection.static_scale == (2 if format == "nvfp4" else 0.5)).all()
        torch.testing.assert_close(projection.weight.dequantize(), values, rtol=3e-7, atol=0)


def without(pattern):
    return lambda tensors: [
        tensors.pop(name) for name in list(tensors) if re.search(rf"{EXPERTS}\.{pattern}", name)
    ]


def changed(own, change):
    return lambda tensors: tensors.update(
        {f"{EXPERTS}.{own}": change(tensors[f"{EXPERTS}.{own}"]).contiguous()}
    )


def added(own):
    return lambda tensors: tensors.update({f"{EXPERTS}.{own}": torch.ones(8)})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (QWEN, without(r"0\."), r"experts\.0\.gate_proj\.weight_packed is missing"),
        (QWEN, without(r"2\.up_proj\.weight_global"), r"experts\.2\.up_proj\.weight_global_scale is missing"),
        (QWEN, added("4.gate_proj.weight_packed"), r"experts\.4\.gate_proj\.weight_packed has no place"),
        (QWEN, added("1.down_proj.pre_quant_scale"), r"pre_quant_scale has no place"),
        (QWEN, added("1.down_proj.bias"), r"down_proj\.bias has no place"),
        (QWEN, changed("3.down_proj.weight_packed", lambda x: x.T), r"3\.down_proj\.weight_packed has shape"),
        (
            QWEN,
            changed("1.up_proj.weight_global_scale", lambda x: 0 * x),
            r"1\.up_proj\.weight_global_scale holds 0",
        ),
        (
            DEEPSEEK,
            changed("1.up_proj.weight", lambda x: x.float()),
            f"1.up_proj.weight is torch.float32.*{FN}",
        ),
        (GPT_OSS, without("down_proj_scales"), "down_proj_scales is missing"),
        (GPT_OSS, without("gate_up_proj_blocks"), "gate_up_proj_blocks is missing"),
        (GPT_OSS, without("down_proj_bias"), "down_proj_bias is missing"),
        (GPT_OSS, changed("down_proj_blocks", lambda x: x[:3]), "down_proj_blocks has 3 experts.*4"),
        (
            GPT_OSS,
            changed("down_proj_scales", lambda x: x.index_fill(0, torch.tensor(2), 255)),
            "NaN for expert 2",
        ),
    ],
)
def test_a_fault_in_stored_experts_is_named(sample, name, damage, message):
    with (sample := sample(name)).tensors() as tensors:
        damage(tensors)
    with pytest.raises(ValueError, match=message):
        lowprec.load(sample.path)


def test_stored_experts_with_an_activation_that_we_lack_are_refused(sample):
    with (sample := sample(QWEN)).config() as config:
        config["hidden_act"] = "tanh"
    with pytest.raises(ValueError, match=r"mlp\.experts is quantized, and lowprec cannot run it"):
        lowprec.load(sample.path)


def test_projections_that_the_config_treats_differently_are_refused(sample):
    with (sample := sample(QWEN)).config() as config:
        config["quantization_config"]["ignore"].append("re:.*experts.*down_proj")
    with pytest.raises(ValueError, match="different schemes"):
        lowprec.load(sample.path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLES)
@torch.no_grad()
def test_on_a_gpu_the_experts_give_the_logits_and_one_graph_takes_any_routing(sample, name):
    model = lowprec.load((sample := sample(name)).path, "cuda", weight_only=True)
    logits = model(sample.expected["input_ids"].cuda()).logits
    assert_rows_close(logits.cpu(), sample.expected["logits"], 0.05)
    experts = model.get_submodule(EXPERTS)
    x = torch.randn(8, experts.hidden_size, device="cuda", dtype=model.dtype)
    weights, ids = torch.rand(8, 4, device="cuda").topk(2)
    experts(x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = experts(x, ids, weights)
    ids.copy_((ids + 1) % 4)
    graph.replay()
    assert out.equal(experts(x, ids, weights))
