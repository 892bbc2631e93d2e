"""Saving quantized experts, and quantizing them as they load."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec
from lowprec.checkpoints import experts_packing, inspection, layers
from lowprec.checkpoints.experts import StoredExperts
from lowprec.checkpoints.files import Tensors
from lowprec.nn import Experts
from lowprec.testing import pretend
from tests.checkpoints.conftest import SAMPLES, edited_tensors
from tests.checkpoints.support import assert_same_model, saved_quantization
from tests.checkpoints.tiny import MIXTURES, tiny_mixture
from tests.helpers.support import BF16, assert_rows_close, every_recipe, thread_counts_at

TOKENS = torch.arange(3, 43)[None]
EXPERTS = "model.layers.0.mlp.experts"
PUBLISHED = {
    "Mixtral": "model.layers.1.block_sparse_moe.experts.11.w3",
    "Qwen3Moe": "model.layers.1.mlp.experts.11.up_proj",
    "Llama4": "model.layers.1.feed_forward.experts.11.gate_proj",
    "GraniteMoe": "model.layers.1.block_sparse_moe.experts.11.down_proj",
    "NemotronH": "backbone.layers.1.mixer.experts.11.up_proj",
}


@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_every_route_gives_the_same_model(name, tmp_path):
    (model := tiny_mixture(name)).save_pretrained(tmp_path / "source")
    streamed = lowprec.load(tmp_path / "source", recipe="nvfp4_w4a16")
    assert_same_model(streamed, lowprec.quantize_model(model, "nvfp4_w4a16"))
    lowprec.save(streamed, tmp_path / "out")
    loaded = lowprec.load(tmp_path / "out")
    assert_same_model(loaded, model)
    assert loaded(TOKENS).logits.equal(model(TOKENS).logits)
    found, stored = inspection.inspect(tmp_path / "out"), Tensors(tmp_path / "out")
    assert found.faults == found.notes == [] and not any(each.is_carried for each in stored.entries.values())
    assert name not in PUBLISHED or f"{PUBLISHED[name]}.weight_packed" in stored
    assert_rows_close(lowprec.dequantize_model(loaded)(TOKENS).logits, model(TOKENS).logits, 1e-4)


@every_recipe
@torch.no_grad()
def test_every_recipe_comes_back_and_transformers_reads_it_rightly_or_refuses(recipe, tmp_path):
    model = tiny_mixture(
        num_experts=3, num_local_experts=3, num_hidden_layers=1, moe_intermediate_size=128
    ).to(BF16)
    lowprec.save(lowprec.quantize_model(model, {"experts": recipe}, calibration=[TOKENS]), tmp_path)
    assert_same_model(lowprec.load(tmp_path), model)
    pytest.importorskip("compressed_tensors")
    if recipe in ("fp8_w8a16", "fp8_w8a8", "fp8_w8a8_tensor"):
        theirs = type(model).from_pretrained(tmp_path).get_submodule(EXPERTS)
        ours = lowprec.dequantize_model(model).get_submodule(EXPERTS)
        for own, values in ours.named_parameters():
            torch.testing.assert_close(theirs.get_parameter(own), values, rtol=2**-6, atol=0)
    else:
        with pytest.raises(ValueError, match=r"import lowprec\.integrations\.transformers"):
            type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("GraniteMoe", "fp8_w8a8"),
        ("Llama4", "fp8_w8a8"),
        ("GptOss", "fp8_w8a8"),
        ("Qwen3Moe", {"layers.0": "fp8_w8a8"}),
        ("Qwen3Moe", {"layers.0": "nvfp4_w4a16", "*": "fp8_w8a8"}),
    ],
)
def test_transformers_refuses_the_fp8_experts_that_it_would_misread(name, recipe, tmp_path):
    lowprec.save(model := lowprec.quantize_model(tiny_mixture(name), recipe), tmp_path)
    assert_same_model(lowprec.load(tmp_path), model)
    pytest.importorskip("compressed_tensors")
    with pytest.raises(ValueError, match=r"import lowprec\.integrations\.transformers"):
        type(model).from_pretrained(tmp_path)


def test_transformers_finds_the_experts_group_among_others(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = lowprec.quantize_model(
        tiny_mixture("Mixtral").to(BF16), {"experts": "fp8_w8a8", "*": "nvfp4_w4a16"}
    )
    lowprec.save(model, tmp_path)
    theirs = type(model).from_pretrained(tmp_path).get_submodule(EXPERTS).down_proj
    ours = model.get_submodule(EXPERTS).down.weight.dequantize(BF16)
    torch.testing.assert_close(theirs, ours, rtol=2**-6, atol=0)


def test_biases_that_vllm_would_drop_are_spelled_for_it_to_refuse(tmp_path, caplog):
    lowprec.save(lowprec.quantize_model(tiny_mixture("GptOss"), "mxfp4_w4a16"), tmp_path)
    assert "vLLM would drop their biases" in caplog.text
    assert saved_quantization(tmp_path)["config_groups"]["group_0"]["weights"]["type"] != "float"


def test_transformers_reads_gpt_oss_with_only_its_experts_in_mxfp4(tmp_path):
    model = lowprec.quantize_model(tiny_mixture("GptOss").to(BF16), {"experts": "mxfp4_w4a16"})
    lowprec.save(model, tmp_path)
    theirs = type(model).from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert not isinstance(theirs.get_submodule(EXPERTS), Experts)
    assert_same_model(theirs, lowprec.dequantize_model(model))


@pytest.mark.fault(kind="expert-scales")
def test_fp8_blocks_that_span_the_gate_and_the_up_keep_their_values(tmp_path):
    model = lowprec.quantize_model(tiny_mixture(moe_intermediate_size=96), {"experts": "fp8_w8a8_block"})
    lowprec.save(model, tmp_path)
    assert lowprec.load(tmp_path)(TOKENS).logits.equal(model(TOKENS).logits)


@pytest.mark.parametrize("chip", ["sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4_w4a16", "fp8_w8a8_tensor"])
def test_experts_that_a_chip_has_prepared_are_stored_in_the_plain_form(chip, recipe, tmp_path):
    model = tiny_mixture("Mixtral", num_experts=2, num_local_experts=2, num_hidden_layers=1)
    lowprec.save(lowprec.quantize_model(model, {"experts": recipe}, calibration=[TOKENS]), tmp_path / "plain")
    with pretend(chip):
        prepared = lowprec.load(tmp_path / "plain")
        assert (
            prepared.get_submodule(EXPERTS)
            .down.weight.dequantize()
            .equal(model.get_submodule(EXPERTS).down.weight.dequantize())
        )
        lowprec.save(prepared, tmp_path / "again")
        state = prepared.state_dict()
    assert lowprec.load(tmp_path / "again")(TOKENS).logits.equal(model(TOKENS).logits)
    assert_rows_close(lowprec.load_into(prepared.to("cpu"), state)(TOKENS).logits, model(TOKENS).logits, 1e-4)


def test_a_width_of_2880_comes_back_with_no_padding(tmp_path):
    model = tiny_mixture(
        "GptOss", intermediate_size=2880, num_experts=2, num_local_experts=2, num_hidden_layers=1
    )
    lowprec.save(lowprec.quantize_model(model, {"experts": "mxfp4_w4a16"}), tmp_path)
    assert Tensors(tmp_path).entries[f"{EXPERTS}.down_proj_scales"].shape == (2, 64, 90)
    expected = lowprec.dequantize_model(model)(TOKENS).logits
    assert_rows_close(lowprec.load(tmp_path)(TOKENS).logits, expected, 1e-4)


def test_experts_that_vllm_would_misread_are_refused(tmp_path, sample):
    with pytest.raises(ValueError, match=f"{EXPERTS} and 1 more.*calibration"):
        lowprec.save(lowprec.quantize_model(tiny_mixture(), {"experts": "nvfp4_w4a4"}), tmp_path / "out")
    with (sample := sample("experts/ct-nvfp4-qwen3-moe")).tensors() as tensors:
        tensors[f"{EXPERTS}.2.up_proj.weight_global_scale"] *= 3
    model = lowprec.load(sample.path)
    with pytest.raises(ValueError, match=f"{EXPERTS}.*global scale of its gate"):
        lowprec.save(model, tmp_path / "out")
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(lowprec.load(tmp_path / "ours"), model)


def test_experts_that_the_config_does_not_describe_are_refused(tmp_path):
    model = lowprec.quantize_model(tiny_mixture(), "fp8_w8a8")
    model.config.hidden_act = "gelu"
    with pytest.raises(ValueError, match=f"{EXPERTS}: the config describes other experts"):
        lowprec.save(model, tmp_path)


def test_a_missing_16_bit_expert_is_named(tmp_path):
    tiny_mixture().save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        del tensors[name := f"{EXPERTS}.7.up_proj.weight"]
    with pytest.raises(ValueError, match=f"{name} is missing"):
        lowprec.load(tmp_path, recipe="fp8_w8a8")


class LargestFloats(TorchDispatchMode):
    """The most values in any wide floating-point tensor that is made."""

    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if torch.is_tensor(out) and not out.is_meta and out.is_floating_point() and out.element_size() > 1:
            self.values = max(self.values, out.numel())
        return out


def test_no_load_makes_a_float_copy_of_a_modules_experts(tmp_path):
    tiny_mixture(num_experts=48, num_local_experts=48, num_hidden_layers=1).to(BF16).save_pretrained(
        tmp_path / "source"
    )
    with LargestFloats() as largest:
        model = lowprec.load(tmp_path / "source", recipe="fp8_w8a8")
    lowprec.save(model, tmp_path / "out")
    with largest:
        lowprec.load(tmp_path / "out")
    assert 0 < largest.values < model.get_submodule(EXPERTS).down.weight.shape.numel() / 4


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "ct-nvfp4-qwen3-moe"])
def test_experts_may_be_offloaded_to_the_disk(name, tmp_path):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = lowprec.load(
        SAMPLES / "experts" / name, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path
    )
    assert model(TOKENS).logits.equal(lowprec.load(SAMPLES / "experts" / name)(TOKENS).logits)
    assert all(each.is_meta for each in model.model.layers[1].mlp.experts.parameters())


def test_experts_are_written_and_read_on_one_thread(tmp_path):
    model = lowprec.quantize_model(tiny_mixture("Qwen3Moe"), "nvfp4_w4a16")
    with thread_counts_at(experts_packing, "gate_and_up") as writing:
        lowprec.save(model, tmp_path)
    with thread_counts_at(StoredExperts, "read_expert") as reading:
        lowprec.load(tmp_path)
    with thread_counts_at(layers, "read_scale") as inspecting:
        inspection.inspect(tmp_path)
    assert writing == reading == inspecting == {1}
