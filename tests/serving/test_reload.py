"""Replacing the weights of a running engine."""

import pytest
import torch
from safetensors.torch import load_file

import lowprec
from tests.serving.engines import (
    ON_CPU,
    assert_same_tokens,
    calibration,
    engine,
    mixture,
    model_of,
    reference,
    saved,
)
from tests.serving.weights import assert_same_layers

RECIPES = {"0.self_attn": "nvfp4_w4a4", "q_proj": "fp8_w8a16", "experts": "nvfp4_w4a4", "*": "fp8_w8a8_block"}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("version") for _ in range(2)]
    for seed, folder in enumerate(folders):
        model = mixture(seed=seed, mlp_only_layers=[1])
        saved(lowprec.quantize_model(model, RECIPES, calibration=calibration()), folder)
    return folders


def reload(llm, **source):
    llm.collective_rpc("reload_weights", kwargs=source)


def addresses(llm):
    return {name: each.data_ptr() for name, each in model_of(llm).named_parameters()}


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_reload_keeps_every_address_and_gives_the_new_tokens(mode, versions, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    with engine(versions[0]) as llm:
        before = addresses(llm)
        for folder in reversed(versions):
            # As after a sleep of level 2, which discards the weights.
            for parameter in model_of(llm).parameters():
                parameter.data.zero_()
            reload(llm, weights_path=str(folder))
            assert_same_layers(llm, reference(folder))
            assert addresses(llm) == before
        assert_same_tokens(llm, reference(versions[0]))


def test_a_trainer_starts_on_random_weights_and_sends_16_bit_ones_singly(tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

    mixture().save_pretrained(tmp_path)
    trained = mixture(seed=1)
    trained.save_pretrained(tmp_path / "trained")
    with engine(tmp_path, "lowprec_nvfp4_w4a16", load_format="dummy") as llm:
        model, config = model_of(llm), llm.llm_engine.vllm_config
        with set_current_vllm_config(config):
            start_reload(model)
            for name, weight in load_file(tmp_path / "trained/model.safetensors").items():
                model.load_weights([(name, weight)])
            finish_reload(model, config.model_config, torch.device(config.device_config.device))
        lowprec.quantize_model(trained.to(config.device_config.device), "nvfp4_w4a16")
        assert_same_layers(llm, trained)
        assert_same_tokens(llm, trained)


def without_a_scale(tensors):
    del tensors["model.layers.1.mlp.down_proj.weight_scale"]


def without_a_joined_part(tensors):
    for name in [name for name in tensors if "0.self_attn.k_proj" in name]:
        del tensors[name]


def with_a_scale_of_its_own(tensors):
    tensors["model.layers.0.self_attn.k_proj.weight_global_scale"] *= 2


def with_16_bit_weights(tensors):
    tensors["model.layers.0.self_attn.q_proj.weight"] = torch.zeros(128, 128)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without_a_scale, r"down_proj.weight came without .*down_proj.weight_scale"),
        (without_a_joined_part, r"Only a part of model.layers.0.self_attn.qkv_proj was loaded"),
        (with_a_scale_of_its_own, r"different global scales .* cannot be reloaded in place"),
        (with_16_bit_weights, r"q_proj.weight is not among the tensors that the engine was started on"),
    ],
)
def test_a_reload_that_does_not_fit_is_refused(spoil, message, versions):
    tensors = load_file(versions[1] / "model.safetensors")
    spoil(tensors)
    with engine(versions[0]) as llm, pytest.raises(lowprec.LowprecError, match=message):
        reload(llm, weights_iterator=tensors.items())


@pytest.mark.gpu
@pytest.mark.skipif(ON_CPU, reason="vLLM's CPU worker does not sleep")
@pytest.mark.parametrize("level", [1, 2])
def test_an_engine_wakes_with_the_same_tokens(level, versions):
    with engine(versions[0], enable_sleep_mode=True) as llm:
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            reload(llm)
        assert_same_tokens(llm, reference(versions[0]))
