import copy

import pytest
import torch

import lowprec
from lowprec.nn import Linear
from lowprec.nn.other_tools import PEFT_METHODS
from lowprec.testing import pretend
from tests.helpers.support import DEVICE, assert_rows_close, every_recipe
from tests.helpers.tiny_models import tiny_gpt2, tiny_llama

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
IDS = torch.arange(24, device=DEVICE).view(2, 12)
TARGETS = ["q_proj", "v_proj"]


@pytest.fixture(autouse=True)
def _own_extensions(tmp_path, monkeypatch):
    """BOFT tries to build one. An old torch waits for ever on the lock file that a new one leaves."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))


def quantized(recipe="fp8_w8a16", build=tiny_llama, **options):
    return lowprec.quantize_model(build().to(DEVICE), recipe, method="nearest", **options)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def with_random_adapter(base, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in trainable(model):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@every_recipe
def test_lora_attaches_to_every_layer_and_trains_and_reloads(recipe, tmp_path):
    with pretend("sm_90"):
        base = quantized(recipe, calibration=[IDS])
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules="all-linear"))
        assert len(trainable(model)) == 2 * 7 and torch.equal(logits(model), logits(base))
        optimizer = torch.optim.Adam(trainable(model), 1e-2)
        losses = []
        for _ in range(4):
            loss = model(input_ids=IDS, labels=IDS).loss
            loss.backward()
            assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[-1] < losses[0] - 0.1
        model.save_pretrained(tmp_path)
        assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.parametrize("method", PEFT_METHODS)
@pytest.mark.filterwarnings("ignore:.*(CUDA|butterfly|no bias term):UserWarning")
def test_each_method_gives_the_results_and_gradients_of_the_dequantized_model(method):
    options = {
        "adalora": {"total_step": 10},
        "ia3": {"feedforward_modules": []},
        "vblora": {"vector_length": 16},
        "c3a": {"block_size": 16},
    }
    base = quantized()
    results = []
    for each in (base, lowprec.dequantize_model(copy.deepcopy(base))):
        fields = {"peft_type": method.upper(), "target_modules": TARGETS} | options.get(method, {})
        model = with_random_adapter(each, peft.get_peft_config(fields))
        out = model(input_ids=IDS, labels=IDS)
        out.loss.backward()
        gradients = [parameter.grad.flatten() for parameter in trainable(model) if parameter.grad is not None]
        results.append((out.logits, torch.cat(gradients)))
    for ours, theirs in zip(*results, strict=True):
        assert_rows_close(ours, theirs, 2e-3)


def test_an_adapter_that_was_trained_on_gpt2s_conv1d_loads_onto_the_quantized_model(tmp_path):
    base = quantized(build=tiny_gpt2)
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    original = with_random_adapter(lowprec.dequantize_model(copy.deepcopy(base)), config)
    original.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="fan_in_fan_out"):
        loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_rows_close(logits(loaded), logits(original), 2e-3)


def test_the_trainer_runs_with_activation_checkpointing_and_resumes(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        base = peft.prepare_model_for_kbit_training(quantized("nvfp4_w4a4"))
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=TARGETS, task_type="CAUSAL_LM"))
        model.get_base_model().gradient_checkpointing_enable()
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=1e-2, dataloader_pin_memory=False
        )
        rows = [{"input_ids": row, "labels": row} for row in IDS.cpu()]
        transformers.Trainer(model, arguments, train_dataset=rows).train(**options)
        return peft.get_peft_model_state_dict(model)

    whole = train()
    assert all(each.any() for each in whole.values())
    torch.testing.assert_close(train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), whole)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a16"])
def test_a_merge_is_refused_and_the_way_out_keeps_the_update(recipe, safe_merge):
    model = with_random_adapter(quantized(recipe), peft.LoraConfig(target_modules=TARGETS))
    expected = logits(model)
    with pytest.raises(lowprec.LowprecError, match=r"rounding.*dequantize_model"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), expected)
    merged = lowprec.dequantize_model(model).merge_and_unload(safe_merge=safe_merge)
    assert_rows_close(logits(merged), expected, 2e-3)


def test_an_adapter_can_be_switched_off_and_unloaded():
    base = quantized()
    model = with_random_adapter(base, peft.LoraConfig(target_modules=TARGETS))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))
    assert not torch.equal(logits(model), logits(base))
    assert torch.equal(logits(model.unload()), logits(base))


@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("DoRA", {"use_dora": True}),
        ("pissa", {"init_lora_weights": "pissa"}),
        ("olora", {"init_lora_weights": "olora"}),
        ("method shira", {"peft_type": "SHIRA"}),
        ("method delora", {"peft_type": "DELORA"}),
        ("modules_to_save", {"modules_to_save": ["down_proj"]}),
    ],
)
def test_what_needs_a_float_weight_is_refused_and_works_on_skipped_layers(cause, fields):
    def config():
        return peft.get_peft_config({"peft_type": "LORA", "target_modules": TARGETS} | fields)

    with pytest.raises(lowprec.LowprecError, match=f"{cause}.*skip"):
        peft.get_peft_model(quantized(), config())
    model = peft.get_peft_model(quantized(skip=[*TARGETS, "down_proj", "lm_head"]), config())
    assert logits(model).isfinite().all()


def test_dora_is_refused_as_a_second_adapter_too():
    model = with_random_adapter(quantized(), peft.LoraConfig(target_modules=TARGETS))
    expected = logits(model)
    with pytest.raises(lowprec.LowprecError, match="DoRA"):
        model.add_adapter("second", peft.LoraConfig(target_modules=TARGETS, use_dora=True))
    assert torch.equal(logits(model), expected)


def test_quantizing_leaves_the_layers_of_an_adapter_that_reads_their_weight():
    model = peft.get_peft_model(tiny_llama(), peft.DeloraConfig(target_modules=["q_proj"]))
    attention = lowprec.quantize_model(model, "fp8_w8a16").base_model.model.model.layers[0].self_attn
    assert type(attention.q_proj.base_layer) is torch.nn.Linear and isinstance(attention.k_proj, Linear)


def test_a_model_with_its_adapter_is_saved_whole_and_fills_another(tmp_path):
    config = peft.LoraConfig(target_modules=TARGETS)
    model = with_random_adapter(quantized("nvfp4_w4a4"), config)
    lowprec.save(model, tmp_path / "both")
    other = lowprec.load_into(peft.get_peft_model(tiny_llama().to(DEVICE), config), tmp_path / "both")
    assert torch.equal(logits(other), logits(model))
