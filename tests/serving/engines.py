"""Starting an engine on a toy model, and comparing it with lowprec under transformers."""

import gc
import statistics
from contextlib import contextmanager
from functools import partial

import torch
import transformers

import lowprec
from tests.checkpoints.conftest import Sample
from tests.helpers.support import DEVICE

ON_CPU = DEVICE == "cpu"
# vLLM's GPU attention has no float32.
DTYPE = torch.float32 if ON_CPU else torch.bfloat16
PROMPTS = [[5, 17, 59, 3, 50, 41, 8], list(range(30, 51))]
NEW_TOKENS = 4 if ON_CPU else 16
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 256,
    "max_position_embeddings": 64,
    # Large enough that every layer changes the tokens.
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
OPTIONS = {
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 2**25,
    "enable_prefix_caching": False,
    "enforce_eager": ON_CPU,
}
if ON_CPU:
    OPTIONS |= {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
else:
    # Compiling takes most of an engine's start, so only the tests that ask for it do.
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    OPTIONS |= {"compilation_config": graphs, "gpu_memory_utilization": 0.03}


def toy(family="Qwen3", seed=0, **fields):
    """No two of its weights have one magnitude, so that no scale can stand in for another."""
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("o_proj.bias") and family.startswith("Qwen3"):
                parameter.zero_()  # vLLM's Qwen3 has none
            elif name.endswith("bias"):
                parameter.normal_(std=0.1)
            elif name.endswith(("q_norm.weight", "k_norm.weight")):
                parameter *= torch.linspace(0.5, 1.5, len(parameter)).roll(7 * ("k_norm" in name))
            elif parameter.ndim > 1:
                parameter *= 0.5 + torch.rand(*parameter.shape[:-2], 1, 1)
    return model.to(DTYPE)


def mixture(family="Qwen3Moe", seed=0, **fields):
    sizes = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return toy(family, seed, **sizes | fields)


def calibration():
    return [torch.randint(256, (4, 32), generator=torch.Generator().manual_seed(0))]


def saved(model, folder):
    """Also what other readers would misread, which `lowprec.save` refuses."""
    import lowprec.integrations.transformers  # noqa: F401

    model.save_pretrained(folder)
    return folder


def sample(name, parent):
    """Another tool's checkpoint, to be changed. vLLM reads every safetensors file in a folder."""
    copy = Sample(name, parent)
    (copy.path / "expected.safetensors").unlink()
    return copy


def reference(folder, dtype=DTYPE):
    return lowprec.load(folder, DEVICE, dtype)


@contextmanager
def engine(folder, quantization="lowprec", **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = None
    try:
        options = {"dtype": DTYPE, "skip_tokenizer_init": True} | OPTIONS | options
        llm = LLM(str(folder), quantization=quantization, **options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()
        gc.collect()


def fuse_as_on(chip, monkeypatch):
    from lowprec.integrations.vllm import attention, fusion

    has_our_norm = fusion._has_our_norm

    def pretending(*arguments):
        with lowprec.testing.pretend(chip):
            return has_our_norm(*arguments)

    monkeypatch.setattr(fusion, "_has_our_norm", pretending)
    if ON_CPU:
        monkeypatch.setattr(attention, "_BACKEND", "CPU_ATTN")


def _fused_attentions(model):
    layers = [each for name, each in model.named_modules() if name.endswith("self_attn")]
    return [isinstance(each.forward, partial) for each in layers]


def fused_attentions(llm):
    """Of all ranks."""
    return [is_fused for rank in llm.apply_model(_fused_attentions) for is_fused in rank]


def model_of(llm):
    (model,) = llm.apply_model(lambda model: model)
    return model


def generated_together(llm, prompts, **options):
    """For each prompt, the greedy tokens and the log-probability of each."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True, detokenize=False
    )
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = []
    for request in llm.generate(inputs, sampling, use_tqdm=False, **options):
        (output,) = request.outputs
        tokens = list(output.token_ids)
        results.append(
            (tokens, [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)])
        )
    return results


def generated(llm, prompt, **options):
    (result,) = generated_together(llm, [prompt], **options)
    return result


def _tolerances(model):
    """Of the usual log-probability, and of any. Those of another model differ by about 2.

    Where activations are quantized, one last bit can change a code. In 16 bits many do, and so may a route.
    """
    formats = [each.activations for each in model.modules() if getattr(each, "activations", None)]
    if model.dtype == torch.float32:
        return (0.15, 0.15) if formats else (1e-3, 1e-3)
    bits = min((format.spec.element.bits for format in formats), default=16)
    return {16: (0.03, 0.5), 8: (0.15, 1.0), 4: (0.3, 1.0)}[bits]


@torch.no_grad()
def assert_follows(model, prompt, tokens, logprobs, **options):
    """They are the model's greedy tokens. A tie within the tolerance may go either way."""
    assert len(tokens) == NEW_TOKENS
    new, errors = prompt, []
    for token, logprob in zip(tokens, logprobs, strict=True):
        output = model(torch.tensor([new], device=DEVICE), use_cache=True, **options)
        expected = output.logits[0, -1].float().log_softmax(-1)
        errors.append(
            float(torch.maximum(expected.max() - expected[token], (logprob - expected[token]).abs()))
        )
        new, options = [token], {"past_key_values": output.past_key_values}
    usual, most = _tolerances(model)
    assert all(error < most for error in errors) and statistics.median(errors) < usual, errors


def assert_same_tokens(llm, model, **options):
    """A prompt at a time, since a dynamic tensor scale spans the batch."""
    for prompt in PROMPTS:
        assert_follows(model, prompt, *generated(llm, prompt, **options))
