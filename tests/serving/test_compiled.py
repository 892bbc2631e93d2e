"""vLLM's compilation: one graph with no guards, cut at each attention, and cached on the disk."""

import torch

import lowprec
from tests.serving.engines import (
    ON_CPU,
    OPTIONS,
    assert_same_tokens,
    engine,
    fuse_as_on,
    fused_attentions,
    mixture,
    reference,
    saved,
)


def compile_as_on_a_gpu(monkeypatch):
    """vLLM's CPU platform would swap its own compiler for plain torch.compile."""
    from vllm.compilation.passes.pass_manager import FixFunctionalizationPass
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep_the_mode(config):
        mode = config.compilation_config.mode
        update(config)
        config.compilation_config.mode = mode

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_the_mode))
    # This pass only spares copies around the C++ operators, which it cannot even name here.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)


def test_the_compiled_model_gives_the_tokens_of_transformers(tmp_path, monkeypatch):
    from vllm.compilation.counter import compilation_counter

    if ON_CPU:
        compile_as_on_a_gpu(monkeypatch)
        fuse_as_on("sm_90", monkeypatch)
    recipes = {"layers.0": "fp8_w8a8", "q_proj": "fp8_w8a16", "*": "nvfp4_w4a16"}
    model = lowprec.quantize_model(
        mixture(num_hidden_layers=3, mlp_only_layers=[0, 2], head_dim=128), recipes, embeddings="fp8_token"
    )
    model = reference(saved(model, tmp_path))
    pieces = compilation_counter.num_piecewise_graphs_seen
    config = OPTIONS["compilation_config"] | {"mode": 3, "compile_sizes": []} if ON_CPU else {}
    with engine(tmp_path, enforce_eager=False, compilation_config=config) as llm:
        assert compilation_counter.num_piecewise_graphs_seen > pieces + 1
        assert fused_attentions(llm) == [True] * 3
        assert lowprec.settings().lowprec_cuda_graphs
        assert_same_tokens(llm, model)
    torch.compiler.reset()
