"""The FP8 cache reads no value on the host in a layer, and so it compiles."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec
from tests.helpers.support import assert_rows_close, captured, needs_triton, raw
from tests.helpers.tiny_models import tiny_llama
from tests.kv_cache.support import (
    CACHE_ERROR,
    attentive,
    capped_gemma,
    deepseek,
    generate,
    gpt_oss,
    left_padded,
    sliding_qwen,
    tokens,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Reads(TorchDispatchMode):
    """The operators that must wait for a GPU. lowprec's own are opaque to it."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_index = function == torch.ops.aten.index.Tensor
        by_numbers = is_index and all(each is None or each.dtype != torch.bool for each in args[1])
        if _READS & set(function.tags) and not by_numbers:
            self.found.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("max_cache_len", [None, 16])
@pytest.mark.parametrize("build", [sliding_qwen, gpt_oss, deepseek])
def test_no_layer_waits_for_the_device(build, max_cache_len):
    model, prompt, reads, counts = attentive(build), tokens(2, 7), Reads(), []
    model.model.layers[0].register_forward_pre_hook(lambda *_: reads.found.clear())
    model.model.layers[-1].register_forward_hook(lambda *_: counts.append(len(reads.found)))
    cache = lowprec.fp8_cache(model, max_cache_len)
    with reads:
        generate(model, prompt, left_padded(prompt, [7, 4]), cache, disable_compile=True)
    assert counts == [0] * 6
    assert reads.found, "generate's own check for the end must show"


@needs_triton
def test_our_kernels_give_the_logits_of_the_reference_as_a_scale_grows():
    model, logits = attentive(gpt_oss), []
    model.model.layers[0].input_layernorm = torch.nn.Identity()
    inputs = 30 * model.model.embed_tokens(tokens(1, 6))
    inputs[:, :5] /= 30
    for backend in ("reference", "triton"):
        cache = lowprec.fp8_cache(model)
        with lowprec.override(lowprec_backend=backend):
            parts = [model(inputs_embeds=part, past_key_values=cache).logits for part in inputs.split(5, 1)]
        logits.append(torch.cat(parts, 1))
    assert_rows_close(logits[1], logits[0], 2e-2)
    assert_rows_close(logits[1], model(inputs_embeds=inputs).logits, CACHE_ERROR)


def compiling(counter):
    # `generate` copies its config, and would copy the counter.
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True
    return {"compile_config": config}


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (gpt_oss, "aot_eager"),
        *(pytest.param(build, "eager", marks=pytest.mark.slow) for build in (capped_gemma, deepseek)),
        pytest.param(tiny_llama, "inductor", marks=pytest.mark.slow),
    ],
)
def test_generate_compiles_one_whole_graph_over_a_cache_of_a_fixed_length(build, backend):
    torch.compiler.reset()
    model, counter = attentive(build), CompileCounterWithBackend(backend)
    own_attention = model.config._attn_implementation
    cache = lowprec.fp8_cache(model, max_cache_len=16)
    options = compiling(counter)
    for prompt in (tokens(2, 9), tokens(2, 5)):
        mask = left_padded(prompt, [9, 3])
        out = generate(model, prompt, mask, cache, **options)
        assert_rows_close(torch.stack(out.logits), torch.stack(generate(model, prompt, mask).logits), 1e-2)
        cache.reset()
    assert counter.frame_count == 1
    assert model.config._attn_implementation == own_attention


@pytest.mark.slow
def test_a_cache_that_grows_compiles_too():
    torch.compiler.reset()
    model, text = attentive(), tokens(1, 129)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    cache = lowprec.fp8_cache(model)
    logits = [
        model(text[:, :128], past_key_values=cache).logits,
        compiled(text[:, 128:], past_key_values=cache).logits,
    ]
    assert_rows_close(torch.cat(logits, 1), model(text).logits, CACHE_ERROR)
    assert cache.get_seq_length() == 129


def test_a_cache_of_a_fixed_length_searches_beams_and_crops_in_place():
    model, prompt = attentive(), tokens(2, 5)
    cache = lowprec.fp8_cache(model, max_cache_len=12)
    fixed, growing = (
        generate(model, prompt, None, each, num_beams=2, disable_compile=True) for each in (cache, None)
    )
    assert fixed.sequences.equal(growing.sequences)
    address, text = cache.layers[0].store.cache.keys.data_ptr(), tokens(4, 8)
    cache.reset()
    expected = model(text, past_key_values=cache).logits.flip(0)[:, 5:]
    cache.crop(-3)
    cache.reorder_cache(torch.arange(4).flip(0))
    assert_rows_close(model(text.flip(0)[:, 5:], past_key_values=cache).logits, expected, 1e-3)
    assert cache.layers[0].store.cache.keys.data_ptr() == address


def test_a_full_cache_raises_and_keeps_what_it_has():
    model, text = attentive(), tokens(1, 8)
    cache = lowprec.fp8_cache(model, max_cache_len=8)
    model(text[:, :6], past_key_values=cache)
    with pytest.raises(lowprec.LowprecError, match="full; make one with a larger max_cache_len"):
        model(tokens(1, 3), past_key_values=cache)
    assert_rows_close(
        model(text[:, 6:], past_key_values=cache).logits, model(text).logits[:, 6:], CACHE_ERROR
    )
    before = raw(cache.layers[0].store.cache.values[0, :8]).clone()
    with pytest.raises(lowprec.LowprecError, match="is full"):
        model(tokens(1, 1), past_key_values=cache)
    assert raw(cache.layers[0].store.cache.values[0, :8]).equal(before)


def test_a_compiled_call_asserts_that_the_cache_is_not_full():
    torch.compiler.reset()
    # On a GPU the assertion would end the process's context.
    model, text = attentive().cpu(), tokens(1, 4).cpu()
    cache = lowprec.fp8_cache(model, max_cache_len=4)
    model(text, past_key_values=cache)
    with pytest.raises(RuntimeError, match="The FP8 cache is full"):
        torch.compile(model, backend="eager", fullgraph=True)(text[:, :1], past_key_values=cache)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("length", [0, -1, 2.5, True, "8", 2**31])
def test_a_bad_length_is_named(length):
    with pytest.raises(ValueError, match="max_cache_len"):
        lowprec.fp8_cache(tiny_llama(), length)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [tiny_llama, gpt_oss])
def test_a_decode_step_replays_as_a_cuda_graph(build):
    model, text = attentive(build), tokens(1, 12)
    expected, token = model(text).logits, text[:, 8:9].clone()
    cache = lowprec.fp8_cache(model, max_cache_len=16)
    model(text[:, :8], past_key_values=cache)
    model(token, past_key_values=cache)
    graph, logits = captured(lambda: model(token, past_key_values=cache).logits)
    cache.crop(9)
    for position in range(9, 12):
        token.copy_(text[:, position, None])
        graph.replay()
        assert_rows_close(logits[:, 0], expected[:, position], CACHE_ERROR)


@pytest.mark.gpu
def test_generate_uses_cuda_graphs_over_a_cache_of_a_fixed_length():
    torch.compiler.reset()
    model, prompt = attentive(sliding_qwen), tokens(2, 9)
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        out = generate(model, prompt, cache=lowprec.fp8_cache(model, max_cache_len=16))
    assert_rows_close(torch.stack(out.logits, 1), model(out.sequences).logits[:, 8:-1], CACHE_ERROR)
