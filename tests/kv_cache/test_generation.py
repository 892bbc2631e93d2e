"""The FP8 cache in transformers."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from tests.helpers.support import DEVICE, assert_rows_close
from tests.helpers.tiny_models import key_sharing_gemma4, tiny_gpt2, tiny_llama
from tests.kv_cache.support import (
    CACHE_ERROR,
    attentive,
    capped_gemma,
    deepseek,
    generate,
    gpt_oss,
    key_sharing_gemma,
    left_padded,
    sliding_qwen,
    tokens,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")

every_model = pytest.mark.parametrize(
    "build", [tiny_llama, tiny_gpt2, sliding_qwen, gpt_oss, capped_gemma, deepseek]
)


@every_model
def test_generation_follows_the_model_without_a_cache(build):
    model = attentive(build)
    out = generate(model, tokens(2, 9))
    exact = model(out.sequences, use_cache=False).logits[:, 8:-1]
    assert_rows_close(torch.stack(out.logits, 1), exact, CACHE_ERROR)
    assert not torch.stack(out.logits, 1).allclose(exact, atol=1e-4)


@every_model
def test_each_row_of_a_padded_batch_is_what_it_would_be_alone(build):
    model, prompt, lengths = attentive(build), tokens(3, 12), [12, 1, 7]
    mask = left_padded(prompt, lengths)
    together = torch.stack(generate(model, prompt, mask).logits, 1)
    for row, length in enumerate(lengths):
        assert_rows_close(together[row], torch.cat(generate(model, prompt[row, None, -length:]).logits), 1e-2)


@pytest.mark.parametrize(("build", "name"), [(gpt_oss, "sinks"), (capped_gemma, "attn_logit_softcapping")])
def test_these_models_would_show_a_dropped_sink_or_cap(build, name):
    model, text = attentive(build), tokens(1, 12)
    expected = model(text, past_key_values=lowprec.fp8_cache(model)).logits
    for layer in model.model.layers:
        setattr(layer.self_attn, name, None)
    dropped = model(text, past_key_values=lowprec.fp8_cache(model)).logits
    assert (dropped - expected).norm() > 2 * CACHE_ERROR * expected.norm()


def test_deepseeks_heads_are_stored_whole_with_a_warning_if_that_takes_more_memory():
    model = attentive(lambda: deepseek(kv_lora_rank=16))
    with pytest.warns(lowprec.LowprecWarning, match="4.0 times the memory"):
        cache = lowprec.fp8_cache(model)
    text = tokens(1, 4)
    model(text, past_key_values=cache)
    assert cache.nbytes == 2 * 128 * 2 * (192 + 128)
    assert pickle.loads(pickle.dumps(model))(text).logits.equal(model(text).logits)


def test_padding_may_come_after_or_between_a_rows_tokens():
    model, text = attentive(), tokens(2, 10)
    mask = torch.tensor([[1, 1, 1, 0, 0, 0, 1, 0, 1, 1], [0, 1, 0, 1, 1, 1, 1, 1, 0, 0]], device=DEVICE)
    cache = lowprec.fp8_cache(model)
    parts = [
        model(text[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in ((0, 5), (5, 6), (6, 10))
    ]
    expected = model(text, attention_mask=mask).logits
    assert_rows_close(torch.cat(parts, 1)[mask == 1], expected[mask == 1], CACHE_ERROR)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "padding has changed"),
        (torch.tensor([[1, 0, 1, 1, 1, 1]]), "padding has changed"),
        (torch.tensor([[[[-1e9, 0, 0, 0, 0, -1e9], [-1e9, -2.0, 0, 0, 0, 0]]]]), "another pattern"),
        (torch.tensor([[[[-2.0, 0, 0, 0, 0, -1e9], [-1e9, 0, 0, 0, 0, 0]]]]), "another pattern"),
        (torch.ones(1, 2, 2, 6, dtype=torch.bool), r"shape \(1, 2, 2, 6\)"),
    ],
    ids=["lost", "changed", "bias", "bias on padding", "by head"],
)
def test_a_refused_mask_adds_no_tokens_and_the_call_can_be_made_again(mask, message):
    model, text = attentive(), tokens(1, 6)
    right = left_padded(text, [5])
    cache = lowprec.fp8_cache(model)
    model(text[:, :4], attention_mask=right[:, :4], past_key_values=cache)
    with pytest.raises(lowprec.LowprecError, match=message):
        model(text[:, 4:], attention_mask=None if mask is None else mask.to(DEVICE), past_key_values=cache)
    assert cache.get_seq_length() == 4
    expected = model(text, attention_mask=right).logits[:, 4:]
    assert_rows_close(
        model(text[:, 4:], attention_mask=right, past_key_values=cache).logits, expected, CACHE_ERROR
    )


def test_a_token_with_no_mask_after_padding_raises():
    model, text = attentive(), tokens(1, 4)
    cache = lowprec.fp8_cache(model)
    model(text, attention_mask=left_padded(text, [3]), past_key_values=cache)
    with pytest.raises(lowprec.LowprecError, match="no attention_mask, and an earlier one had padding"):
        model(tokens(1, 1), past_key_values=cache)


def test_a_window_across_padding_in_mid_sequence_raises():
    model, text = attentive(sliding_qwen), tokens(1, 10)
    mask = torch.ones_like(text)
    mask[0, 6] = 0
    with pytest.raises(lowprec.LowprecError, match="another pattern"):
        model(text, attention_mask=mask, past_key_values=lowprec.fp8_cache(model))


def test_the_cache_grows_takes_a_byte_a_value_and_can_be_copied():
    model, text = attentive(), tokens(1, 140)
    cache = lowprec.fp8_cache(model)
    model(text[:, :120], past_key_values=cache)
    twin, expected = copy.deepcopy(cache), model(text).logits[:, 120:]
    for each in (cache, twin):
        assert_rows_close(model(text[:, 120:], past_key_values=each).logits, expected, CACHE_ERROR)
    assert (cache.get_seq_length(), cache.nbytes) == (140, 2 * 256 * 64)


def test_later_values_far_above_the_first_do_not_saturate():
    model, text = attentive(), tokens(1, 8)
    model.model.layers[0].input_layernorm = torch.nn.Identity()
    inputs = 30 * model.model.embed_tokens(text)
    inputs[:, 0] /= 1000
    cache = lowprec.fp8_cache(model)
    logits = [model(inputs_embeds=part, past_key_values=cache).logits for part in inputs.split([1, 7], 1)]
    assert_rows_close(torch.cat(logits, 1), model(inputs_embeds=inputs).logits, CACHE_ERROR)


def test_cropping_and_reordering_keep_each_rows_history():
    model, text = attentive(), tokens(2, 10)
    mask, order = torch.ones_like(text), torch.tensor([1, 1, 0], device=DEVICE)
    mask[1, :3] = 0
    cache = lowprec.fp8_cache(model)
    expected = model(text, attention_mask=mask, past_key_values=cache).logits[order, 6:]
    cache.crop(-4)
    cache.reorder_cache(order)
    assert_rows_close(
        model(text[order, 6:], attention_mask=mask[order], past_key_values=cache).logits, expected, 1e-2
    )


def test_beam_search_scores_what_it_returns():
    model = attentive()
    out = generate(model, tokens(2, 5), num_beams=3, output_scores=True, length_penalty=0.0)
    log_odds = model(out.sequences, past_key_values=lowprec.fp8_cache(model)).logits[:, 4:-1].log_softmax(-1)
    torch.testing.assert_close(
        log_odds.gather(2, out.sequences[:, 5:, None]).sum((1, 2)), out.sequences_scores, atol=5e-3, rtol=0
    )


def test_keys_that_blocks_hand_on_give_the_result_of_rounding_them_to_fp8():
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, layer, *_, **__):
            # The cache's scales are powers of two. Under a scale of 1, small values would be subnormal.
            rounded = ((32 * x).to(torch.float8_e4m3fn).float() / 32 for x in (keys, values))
            return super().update(*rounded, layer)

    model, text = key_sharing_gemma4(), tokens(1, 10).cpu()
    expected = model(text, past_key_values=Rounding()).logits
    assert_rows_close(model(text, past_key_values=lowprec.fp8_cache(model)).logits, expected, 1e-2)


def test_layers_that_share_keys_store_them_once():
    model, text = key_sharing_gemma().to(DEVICE), tokens(1, 10)
    cache = lowprec.fp8_cache(model)
    assert_rows_close(model(text, past_key_values=cache).logits, model(text).logits, 2 * CACHE_ERROR)
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_calibrated_scales_are_the_ones_used(arch):
    model, text = attentive(), tokens(1, 12)
    lowprec.quantize_model(model, "fp8_w8a16", calibration=[text], kv_cache="fp8")
    with lowprec.testing.pretend(arch):
        expected = model(text).logits
        assert_rows_close(model(text, past_key_values=lowprec.fp8_cache(model)).logits, expected, CACHE_ERROR)
        model.model.layers[0].self_attn.kv_scales.v_scale /= 100
        assert (
            model(text, past_key_values=lowprec.fp8_cache(model)).logits - expected
        ).norm() > expected.norm() / 4


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_calls_without_the_cache_run_as_before(attention):
    model, prompt = attentive(), tokens(2, 9)
    model.set_attn_implementation(attention)
    mask = torch.ones_like(prompt)
    mask[0, :4] = 0
    before = model(prompt, attention_mask=mask).logits
    generate(model, prompt, mask)
    with pytest.raises(lowprec.LowprecError):
        model(prompt, is_causal=False, past_key_values=lowprec.fp8_cache(model))
    assert model.config._attn_implementation == attention
    for each in (
        model,
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, backend="eager", fullgraph=True),
    ):
        assert each(prompt, attention_mask=mask).logits.equal(before)
    if attention == "eager":
        assert len(model(prompt, output_attentions=True).attentions) == 1


def test_a_call_after_an_interrupted_one_has_the_models_own_attention():
    model, prompt = attentive(), tokens(1, 4)
    model.set_attn_implementation("eager")

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(prompt, past_key_values=lowprec.fp8_cache(model))
    assert len(model(prompt, output_attentions=True).attentions) == 1


@pytest.mark.parametrize("build", [tiny_llama, gpt_oss])
def test_another_threads_call_keeps_its_attention_when_the_call_with_the_cache_ends_in_its_middle(build):
    model, prompt = attentive(build), tokens(1, 9)
    model.set_attn_implementation("eager")
    expected, has_mask, has_ended, calls = model(prompt).logits, threading.Event(), threading.Event(), []

    def meet(*_):
        if threading.current_thread() is main:
            calls.append(pool.submit(model, prompt))
            assert has_mask.wait(60)
        else:
            has_mask.set()
            assert has_ended.wait(60)

    main = threading.current_thread()
    with ThreadPoolExecutor(1) as pool, model.model.layers[0].register_forward_pre_hook(meet):
        model(prompt, past_key_values=lowprec.fp8_cache(model))
        has_ended.set()
    torch.testing.assert_close(calls[0].result().logits, expected)


@pytest.mark.parametrize("build", [gpt_oss, capped_gemma])
def test_another_threads_call_inside_one_with_the_cache_keeps_its_sinks_and_its_cap(build):
    model, prompt, results = attentive(build), tokens(1, 9), []

    def call_meanwhile(*_):
        if threading.current_thread() is main:
            results.append(pool.submit(model, prompt).result().logits)

    main = threading.current_thread()
    with ThreadPoolExecutor(1) as pool, model.model.layers[0].register_forward_pre_hook(call_meanwhile):
        model(prompt, past_key_values=lowprec.fp8_cache(model))
    torch.testing.assert_close(results[0], model(prompt).logits)


def test_the_decoder_alone_takes_the_cache():
    model, text = attentive(), tokens(1, 8)
    hidden = model.model(text, past_key_values=lowprec.fp8_cache(model)).last_hidden_state
    assert model.lm_head(hidden).equal(model(text, past_key_values=lowprec.fp8_cache(model)).logits)


def test_what_the_cache_cannot_do_raises():
    model, text = attentive(), tokens(1, 4)
    both_ways = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=DEVICE)
    with pytest.raises(lowprec.LowprecError, match="another pattern"):
        model(text, attention_mask=both_ways, past_key_values=lowprec.fp8_cache(model))
    with pytest.raises(lowprec.LowprecError, match="both directions"):
        model(text, is_causal=False, past_key_values=lowprec.fp8_cache(model))
    cache = lowprec.fp8_cache(model)
    model(text, past_key_values=cache)
    with pytest.raises(ValueError, match="holds 1 sequences, not 2"):
        model(tokens(2, 1), past_key_values=cache)
    with pytest.raises(lowprec.LowprecError, match="only lowprec's attention can read"):
        attentive()(text, past_key_values=lowprec.fp8_cache(model))
    other = attentive(sliding_qwen)
    lowprec.fp8_cache(other)
    with pytest.raises(ValueError, match="filled by another model"):
        other(text, past_key_values=cache)
    with pytest.raises(ValueError, match=r"dtype must be .* not torch\.float64"):
        model.double()(text, past_key_values=lowprec.fp8_cache(model))
    with pytest.raises(ValueError, match="transformers model, not Linear"):
        lowprec.fp8_cache(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("cause", "key", "value", "options"),
    [
        ("head_mask, dropout", (1, 2, 1, 32), (1, 2, 1, 32), {"dropout": 0.1, "head_mask": torch.ones(4)}),
        ("queries that do not match", (1, 2, 2, 32), (1, 2, 1, 32), {}),
        ("queries that do not match", (1, 2, 1, 32), (1, 1, 1, 32), {}),
        ("queries that do not match", (1, 3, 1, 32), (1, 3, 1, 32), {}),
    ],
)
def test_a_layer_names_what_it_does_not_implement(cause, key, value, options):
    cached = lowprec.fp8_cache(tiny_llama()).update(torch.ones(key), torch.ones(value), 0)
    attention = transformers.AttentionInterface()["lowprec"]
    with pytest.raises(lowprec.LowprecError, match=f"does not implement {cause}"):
        attention(torch.nn.Identity(), torch.ones(1, 4, 1, 32), *cached, None, **options)
