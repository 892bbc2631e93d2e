"""Models that are no Llama: renamed layers, two towers, fused experts and computed buffers."""

import json

import pytest
import torch
import transformers

import lowprec
from lowprec.checkpoints import inspection, tensor_parallel
from lowprec.checkpoints.files import Tensors
from tests.checkpoints.conftest import edited_tensors, safetensors
from tests.checkpoints.support import assert_same_model, layers
from tests.checkpoints.tiny import tiny
from tests.helpers.support import BF16, FN, assert_rows_close

TOKENS = torch.arange(3, 43)[None]
DECODERS = """
    Apertus Bloom CodeGen Cohere2 DeepseekV3 FalconH1 Gemma2 Glm4Moe GptOss GPTBigCode GPTJ GPTNeoX GraniteMoe
    Jamba Lfm2 Mamba Mistral Mixtral Mpt Olmo2 OPT Phi Phi3 Qwen2Moe Qwen3Next StableLm Starcoder2 XGLM
"""
TWO_TOWERS = "Bart Gemma3 Llava M2M100 Mistral3 Pegasus Qwen3_5 Qwen3VLMoe T5 Whisper"
ARCHITECTURES = [
    *(f"{name}ForCausalLM" for name in DECODERS.split()),
    *(f"{name}ForConditionalGeneration" for name in TWO_TOWERS.split()),
    "BertForMaskedLM",
    "BertModel",
    "LlamaForSequenceClassification",
    "MarianMTModel",
    "ModernBertForMaskedLM",
    "ViTModel",
]


def gemma_with_vision():
    return tiny("Gemma3ForConditionalGeneration")


def batch_for(model):
    return dict.fromkeys(["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder], TOKENS)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_published_model_comes_back_with_the_same_tensors(tmp_path, architecture):
    (model := tiny(architecture)).save_pretrained(tmp_path / "source")
    model = type(model).from_pretrained(tmp_path / "source", dtype=BF16)
    lowprec.save(lowprec.quantize_model(model, "fp8_w8a16"), tmp_path / "out")
    loaded = lowprec.load(tmp_path / "out")
    assert type(loaded) is type(model)
    assert_same_model(loaded, model)
    assert all(loaded.get_buffer(name).equal(buffer) for name, buffer in model.named_buffers())
    assert not any(entry.is_carried for entry in Tensors(tmp_path / "out").entries.values())


@pytest.mark.parametrize(
    "architecture",
    [
        "Gemma3ForConditionalGeneration",
        "MixtralForCausalLM",
        "OPTForCausalLM",
        "GPTJForCausalLM",
        "T5ForConditionalGeneration",
    ],
)
@torch.no_grad()
def test_every_reader_takes_a_calibrated_model(tmp_path, architecture):
    model = tiny(architecture)
    batch = batch_for(model)
    kv_cache = None if model.config.is_encoder_decoder else "fp8"
    lowprec.quantize_model(model, "fp8_w8a8_tensor", method="gptq", calibration=[batch], kv_cache=kv_cache)
    lowprec.save(model, tmp_path)
    loaded, logits = lowprec.load(tmp_path), model(**batch).logits
    assert_same_model(loaded, model)
    assert loaded(**batch).logits.equal(logits)
    assert inspection.inspect(tmp_path).faults == []

    pytest.importorskip("compressed_tensors")
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert_rows_close(theirs(**batch).logits, logits, 0.2)


def test_a_head_that_the_config_ties_stays_apart_if_it_differs(tmp_path):
    model = tiny("T5ForConditionalGeneration")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    lowprec.save(lowprec.quantize_model(model, "fp8_w8a16"), tmp_path)
    loaded = lowprec.load(tmp_path)
    assert_same_model(loaded, model)
    assert loaded.encoder.embed_tokens.weight is loaded.shared.weight
    assert loaded(**batch_for(model)).logits.equal(model(**batch_for(model)).logits)


def test_a_first_parameter_in_float32_does_not_widen_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["embed_tokens"])
    model = tiny("LlamaForCausalLM").to(BF16)
    model.model.embed_tokens.float()
    lowprec.save(lowprec.quantize_model(model, "fp8_w8a16"), tmp_path)
    assert_same_model(lowprec.load(tmp_path), model)


def test_layers_that_transformers_stores_joined_round_trip_with_their_biases(tmp_path):
    if not hasattr(transformers, name := "QianfanOCRForConditionalGeneration"):
        pytest.skip("this version of transformers lacks it")
    model = lowprec.quantize_model(tiny(name), "nvfp4_w4a16")
    lowprec.save(model, tmp_path)
    assert_same_model(lowprec.load(tmp_path), model)


def test_positions_that_transformers_does_not_store_are_computed(tmp_path):
    model = lowprec.quantize_model(tiny("MarianMTModel"), "fp8_w8a16")
    lowprec.save(model, tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for name in (*model._keys_to_ignore_on_save, "final_logits_bias"):
            del tensors[name]
    assert_same_model(lowprec.load(tmp_path), model)


def test_16_bit_experts_may_be_stored_fused(tmp_path, monkeypatch):
    model = lowprec.quantize_model(tiny("MixtralForCausalLM"), {"self_attn": "fp8_w8a16"})
    monkeypatch.setattr("transformers.core_model_loading.revert_weight_conversion", lambda _, state: state)
    lowprec.save(model, tmp_path)
    assert "model.layers.0.mlp.experts.gate_up_proj" in Tensors(tmp_path)
    assert_same_model(lowprec.load(tmp_path), model)


@pytest.mark.parametrize(("dtype", "message"), [(None, "does not fit|wrong shape"), (FN, "is quantized")])
def test_a_missing_or_quantized_one_among_16_bit_experts_is_refused(tmp_path, dtype, message):
    lowprec.save(lowprec.quantize_model(tiny("MixtralForCausalLM"), {"self_attn": "fp8_w8a16"}), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        weight = tensors.pop(name := "model.layers.0.block_sparse_moe.experts.3.w2.weight")
        tensors |= {name: weight.to(dtype)} if dtype else {}
    with pytest.raises(ValueError, match=f"experts.*({message})"):
        lowprec.load(tmp_path)


def test_computed_buffers_do_not_lose_precision_to_the_models_dtype(tmp_path):
    model = lowprec.quantize_model(tiny("GPTJForCausalLM"), "fp8_w8a16")
    lowprec.save(model, tmp_path)
    loaded = lowprec.load(tmp_path, dtype=BF16)
    names = [name for name, _ in model.named_buffers() if "recipe_record" not in name]
    assert names and all(loaded.get_buffer(name).equal(model.get_buffer(name)) for name in names)


def test_a_config_may_hold_infinity(tmp_path):
    model = tiny("OPTForCausalLM")
    model.config.time_step_limit = [0.0, float("inf")]
    lowprec.save(lowprec.quantize_model(model, "fp8_w8a16"), tmp_path)
    assert lowprec.load(tmp_path).config.time_step_limit == [0.0, float("inf")]


def test_ignore_may_name_a_vision_tower_as_transformers_4_did(tmp_path):
    model = lowprec.quantize_model(gemma_with_vision(), "fp8_w8a8", skip=("vision_tower", "lm_head"))
    lowprec.save(model, tmp_path)
    file, config = tmp_path / "model.safetensors", json.loads((tmp_path / "config.json").read_text())
    tensors = {
        name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in safetensors.load(file.read_bytes()).items()
    }
    safetensors.save_file(tensors, file)
    ignored = {f"model.{name.rpartition('.')[0]}" for name in tensors if name.startswith("vision_tower")}
    config["quantization_config"]["ignore"] = [*ignored, "lm_head"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_model(lowprec.load(tmp_path), model)


def test_the_text_models_plan_does_not_cut_the_vision_tower(monkeypatch):
    model = lowprec.quantize_model(gemma_with_vision(), "fp8_w8a8")
    monkeypatch.setattr(tensor_parallel, "place_in", lambda group: (0, 2))
    cuts = tensor_parallel.Plan(gemma_with_vision(), True).cuts
    assert set(cuts) == {name for name in layers(model) if "language_model" in name}
