"""Two ranks. Each engine starts two processes, so one model holds all that is hard to cut."""

import pytest
import torch

import lowprec
from tests.serving.engines import (
    ON_CPU,
    assert_same_tokens,
    engine,
    fused_attentions,
    mixture,
    reference,
    saved,
)
from tests.serving.weights import assert_same_layers

pytestmark = pytest.mark.skipif(not ON_CPU and torch.cuda.device_count() < 2, reason="needs two GPUs")


def awkward():
    """Both ranks hold its one KV head, half of 320 cuts a block of 128, and its vocabulary needs padding."""
    sizes = {
        "num_key_value_heads": 1,
        "intermediate_size": 320,
        "moe_intermediate_size": 320,
        "vocab_size": 251,
    }
    return mixture(num_hidden_layers=3, mlp_only_layers=[0], attention_bias=True, **sizes)


def weights_only(model):
    """A rank scales its own part of an input, so quantized activations differ from one process's."""
    for layer in model.modules():
        if isinstance(layer, lowprec.nn.Linear | lowprec.nn.experts.Projection):
            layer.activations = None
    return model


@pytest.mark.parametrize(
    "ranks",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_ep_weight_filter": True},
        {"pipeline_parallel_size": 2},
    ],
    ids=["tensor", "expert", "pipeline"],
)
def test_two_ranks_give_the_tokens_of_one_process(ranks, tmp_path):
    recipes = {"0.self_attn.k_proj": "fp8_w8a16", "2": "nvfp4_w4a16", "lm_head": "mxfp8_w8a16"}
    model = lowprec.quantize_model(awkward(), recipes | {"*": "fp8_w8a8_block"}, skip=())
    model = reference(saved(weights_only(model), tmp_path))
    worker = "tests.serving.fusing_worker.FusingWorker" if ON_CPU else "auto"
    with engine(tmp_path, worker_cls=worker, **ranks) as llm:
        assert set(fused_attentions(llm)) == {True}
        assert_same_layers(llm, model)
        assert_same_tokens(llm, model)


def test_two_ranks_quantize_to_the_values_of_one_process(tmp_path):
    awkward().save_pretrained(tmp_path)
    model = lowprec.quantize_model(reference(tmp_path), "nvfp4_w4a16")
    with engine(tmp_path, "lowprec_nvfp4_w4a16", tensor_parallel_size=2) as llm:
        assert_same_layers(llm, model)
        assert_same_tokens(llm, model)
