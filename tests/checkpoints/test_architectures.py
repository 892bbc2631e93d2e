"""Models that are no Llama: renamed layers, two towers, fused experts and computed buffers."""

import json

import pytest
import torch
import transformers

import lowprec
from lowprec.checkpoints import inspection, tensor_parallel
from tests.checkpoints.conftest import safetensors
from tests.checkpoints.support import assert_same_model, layers
from tests.helpers.support import BF16, assert_rows_close

TOKENS = torch.arange(3, 43)[None]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 256, "num_key_value_heads": 2, "head_dim": 16}


def gemma_with_vision():
    vision = SIZES | {"image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=4))


def opt():
    return transformers.OPTForCausalLM(transformers.OPTConfig(**SIZES, vocab_size=256, ffn_dim=128))


def gptj():
    return transformers.GPTJForCausalLM(transformers.GPTJConfig(**SIZES, vocab_size=256, rotary_dim=16))


def t5():
    config = transformers.T5Config(d_model=64, d_ff=128, d_kv=16, num_layers=2, num_heads=4, vocab_size=256)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("build", [gemma_with_vision, mixtral, opt, gptj, t5])
@torch.no_grad()
def test_every_reader_takes_a_calibrated_model(tmp_path, build):
    model = build().eval()
    batch = dict.fromkeys(["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder], TOKENS)
    lowprec.quantize_model(model, "fp8_w8a8_tensor", method="gptq", calibration=[batch])
    lowprec.save(model, tmp_path)
    loaded, logits = lowprec.load(tmp_path), model(**batch).logits
    assert_same_model(loaded, model)
    assert loaded(**batch).logits.equal(logits)
    assert inspection.inspect(tmp_path).faults == []

    pytest.importorskip("compressed_tensors")
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert_rows_close(theirs(**batch).logits, logits, 0.2)


def test_computed_buffers_do_not_lose_precision_to_the_models_dtype(tmp_path):
    model = lowprec.quantize_model(gptj(), "fp8_w8a16")
    lowprec.save(model, tmp_path)
    loaded = lowprec.load(tmp_path, dtype=BF16)
    names = [name for name, _ in model.named_buffers() if "qweight" not in name]
    assert names and all(loaded.get_buffer(name).equal(model.get_buffer(name)) for name in names)


def test_a_config_may_hold_infinity(tmp_path):
    model = opt()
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
