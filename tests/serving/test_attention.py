"""Qwen3's QK norm, RoPE and KV write as one kernel, in an engine."""

import pytest
import torch

import lowprec
from tests.serving.engines import (
    ON_CPU,
    PROMPTS,
    assert_follows,
    assert_same_tokens,
    engine,
    fuse_as_on,
    fused_attentions,
    generated_together,
    mixture,
    reference,
    saved,
    toy,
)

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}


def checkpoint(folder, model=toy, **fields):
    return saved(lowprec.quantize_model(model(head_dim=128, **fields), "nvfp4_w4a16"), folder)


def assert_chunks_beside_decoding_follow_transformers(folder, **options):
    with engine(folder, max_num_batched_tokens=10, **options) as llm:
        assert fused_attentions(llm) == [True] * 2
        results = generated_together(llm, PROMPTS)
    expected = reference(folder)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_follows(expected, prompt, *result)


@pytest.mark.parametrize(("model", "fields"), [(toy, {"rope_parameters": YARN}), (mixture, {})])
def test_it_gives_the_tokens_of_transformers(model, fields, tmp_path, monkeypatch):
    fuse_as_on("sm_90", monkeypatch)
    assert_chunks_beside_decoding_follow_transformers(checkpoint(tmp_path, model, **fields))


@pytest.mark.skipif(ON_CPU, reason="it needs CUDA graphs")
@pytest.mark.parametrize("cut_by", ["vllm", "inductor", "capture"])
def test_a_piecewise_cuda_graph_serves_any_mix_of_requests(cut_by, tmp_path, monkeypatch):
    fuse_as_on("sm_90", monkeypatch)
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", str(int(cut_by == "capture")))
    config = {"cudagraph_capture_sizes": [2, 10], "use_inductor_graph_partition": cut_by == "inductor"}
    assert_chunks_beside_decoding_follow_transformers(checkpoint(tmp_path), compilation_config=config)
    torch.compiler.reset()


def test_the_fusion_is_in_the_key_of_the_compile_cache(tmp_path, monkeypatch):
    saved(lowprec.quantize_model(toy(head_dim=128), "fp8_w8a8"), tmp_path)
    keys = set()
    for chip in ("sm_90", "sm_89"):
        with monkeypatch.context() as patch:
            fuse_as_on(chip, patch)
            with engine(tmp_path) as llm:
                assert fused_attentions(llm) == [chip == "sm_90"] * 2
                keys.add(llm.llm_engine.vllm_config.additional_config["lowprec_layers"])
    assert len(keys) == 2


def test_an_fp8_cache_is_left_to_vllm(tmp_path, monkeypatch):
    fuse_as_on("sm_90", monkeypatch)
    with engine(checkpoint(tmp_path), kv_cache_dtype="fp8") as llm:
        assert fused_attentions(llm) == [False] * 2


def test_another_attention_backend_is_left_to_vllm(tmp_path, monkeypatch):
    from lowprec.integrations.vllm import attention

    fuse_as_on("sm_90", monkeypatch)
    monkeypatch.setattr(attention, "_BACKEND", "FLASH_ATTN")
    options = {} if ON_CPU else {"attention_config": {"backend": "TRITON_ATTN"}}
    with engine(checkpoint(tmp_path), **options) as llm:
        assert fused_attentions(llm) == [False] * 2
        assert_same_tokens(llm, reference(tmp_path))


def test_rope_on_half_of_a_head_is_left_to_vllm(tmp_path, monkeypatch):
    fuse_as_on("sm_90", monkeypatch)
    half = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    with engine(checkpoint(tmp_path, rope_parameters=half)) as llm:
        assert fused_attentions(llm) == [False] * 2
