"""write_kv and paged_attention: bad input, tracing, graphs and memory."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import lowprec
from tests.helpers.paged import assert_attention_close, batch, indices, starts_of
from tests.helpers.support import DEVICE, FN, FNUZ, NAN, captured, gaussian, raw


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query", lambda x: x[:, :3], "3 heads of size 64, and the cache 2 KV heads"),
        ("query", lambda x: x[..., :32], "size 32"),
        ("query", lambda x: x[0], r"\[tokens, heads, head size\]"),
        ("query", lambda x: x[:1], "1 tokens for 2 sequences"),
        ("query", lambda x: x.to(FN), "query's dtype"),
        ("value_cache", lambda x: x.view(FNUZ), "must match"),
        ("value_cache", lambda x: x[:1], "must match"),
        ("value_cache", lambda x: x[:, :, :1], "must match in all but the head size"),
        ("value_cache", lambda x: x[..., :0], "value_cache has the empty shape"),
        ("key_cache", lambda x: x.to("meta"), "key_cache is on device meta"),
        ("block_tables", lambda x: x[:1], "each of the 2 sequences"),
        ("block_tables", lambda x: x[:, :0], "needs a row of pages"),
        ("block_tables", lambda x: x[0], r"\[sequences, pages\]"),
        ("kv_lens", lambda x: x.float(), "int32 or int64"),
        ("kv_lens", lambda x: x.tolist(), "must be a torch.Tensor"),
        ("cu_query_lens", lambda x: indices([0, 2]), "2 sequences need 3"),
        ("k_scale", lambda x: x.repeat(2), r"shape \(2,\), not \(4,\)"),
        ("v_scale", lambda x: 0.0, "v_scale must be positive"),
        ("softmax_scale", lambda x: NAN, "softmax_scale must be positive"),
        ("causal", lambda x: "no", "True or False"),
        ("window", lambda x: 0, "positive integer, not 0"),
        ("window", lambda x: (4, 0), "positive integer"),
        ("sinks", lambda x: gaussian(2), "one logit for each of the query's 4 heads"),
        ("sinks", lambda x: gaussian(1, 4), r"sinks has shape \(1, 4\)"),
        ("sinks", lambda x: indices([0] * 4), "sinks's dtype"),
        ("sinks", lambda x: [0.0] * 4, "sinks must be a torch.Tensor"),
        ("sinks", lambda x: gaussian(4).to("meta"), "sinks is on device meta"),
        ("softcap", lambda x: 0.0, "softcap must be positive"),
        ("softcap", lambda x: float("inf"), "softcap must be positive and finite"),
        ("softcap", lambda x: torch.tensor(30.0), "softcap must be a number"),
        ("return_lse", lambda x: "yes", "return_lse must be True or False"),
    ],
)
def test_a_bad_argument_is_named(name, change, message):
    paged = batch([5, 20])
    with pytest.raises(ValueError, match=message):
        paged.run(**{name: change(vars(paged).get(name))})


@pytest.mark.fault(kind="fn-as-fnuz")
@pytest.mark.parametrize(
    ("dtype", "message"), [(torch.uint8, r"\.view\(\)"), (torch.bfloat16, "not torch.bfloat16")]
)
def test_a_cache_must_say_its_fp8_type(dtype, message):
    paged = batch([5])
    cache, x = torch.zeros_like(paged.key_cache, dtype=dtype), gaussian(1, 2, 64)
    with pytest.raises(ValueError, match=message):
        paged.run(key_cache=cache, value_cache=cache)
    with pytest.raises(ValueError, match=message):
        lowprec.write_kv(x, x, cache, cache, indices([0]))


def test_a_refused_write_changes_nothing():
    paged, x = batch([5]), gaussian(2, 2, 64)
    caches, before = (paged.key_cache, paged.value_cache), raw(paged.key_cache)
    with pytest.raises(ValueError, match=r"value has shape \(2, 1, 64\)"):
        lowprec.write_kv(x, x[:, :1], *caches, indices([0, 1]))
    with pytest.raises(ValueError, match=r"= \(1, 2, 64\)"):
        lowprec.write_kv(x, x, *caches, indices([0]))
    with pytest.raises(ValueError, match=r"value has shape \(2, 2, 64\).* = \(2, 2, 32\)"):
        lowprec.write_kv(x, x, caches[0], caches[1][..., :32], indices([0, 1]))
    with pytest.raises(ValueError, match="value_cache is an expanded view"):
        lowprec.write_kv(x, x, caches[0], caches[1][:1].expand_as(caches[0]), indices([0, 1]))
    assert raw(paged.key_cache).equal(before)


def test_a_head_too_wide_for_the_kernel_is_explained():
    with lowprec.testing.pretend("sm_90"):
        choice = batch([5], head_size=520).explain()
    assert choice.backend == "reference" and "the head size is over 512" in choice.rejected["triton"]


def test_a_users_attention_is_run(register):
    class Lengths(lowprec.PagedAttention):
        def why_not(self, problem, settings):
            return [] if problem.is_decode else ["decode only"]

        def plan(self, problem):
            return lambda query, cache, sequences, scale: (
                torch.zeros_like(query) + sequences.kv_lens[:, None, None]
            )

    register("lengths", Lengths())
    assert batch([5, 9]).run()[:, 0, 0].tolist() == [5, 9]
    assert batch([5], [2]).explain().rejected["lengths"] == ["decode only"]


@pytest.mark.parametrize("feature", ["sinks", "softcap", "return_lse", "value_head_size"])
def test_a_users_attention_is_passed_over_for_a_feature_that_it_does_not_declare(register, feature):
    class Plain(lowprec.PagedAttention):
        def why_not(self, problem, settings):
            return []

        def plan(self, problem):
            return lambda query, cache, sequences, scale: query

    register("plain", Plain())
    paged = batch([5], value_size=32 if feature == "value_head_size" else None)
    given = {"sinks": gaussian(4), "softcap": 1.0, "return_lse": True}
    options = {name: value for name, value in given.items() if name == feature}
    assert paged.explain(**options).rejected["plain"] == [f"it does not implement {feature}"]
    paged.check(**options)
    with (
        lowprec.override(lowprec_backend="plain"),
        pytest.raises(lowprec.LowprecError, match=f"does not implement {feature}"),
    ):
        paged.run(**options)


def test_a_users_attention_gets_the_features_that_it_declares_by_keyword(register):
    class Capped(lowprec.PagedAttention):
        features = ("softcap",)

        def why_not(self, problem, settings):
            return []

        def plan(self, problem):
            return lambda query, cache, sequences, scale, *, softcap=-1: torch.full_like(query, softcap)

    register("capped", Capped())
    assert [batch([5]).run(softcap=cap).unique().item() for cap in (None, 30.0)] == [-1, 30]


def test_a_gradient_through_the_log_sum_or_to_the_sinks_raises():
    with pytest.raises(lowprec.LowprecError, match="No gradient passes through paged attention"):
        batch([5]).run(sinks=gaussian(4).requires_grad_(), return_lse=True)[1].sum().backward()


def test_a_compiled_call_with_every_feature_has_eager_bytes():
    paged, sinks = batch([20, 9], [3, 1], value_size=32), gaussian(4)
    function = torch.compile(lowprec.paged_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for softcap in (2.0, 3.0):
        options = {"sinks": sinks, "softcap": softcap, "return_lse": True}
        assert all(map(torch.equal, function(**vars(paged), **options), paged.check(**options)))


def test_the_forward_pass_runs_with_gradients_on_and_the_backward_pass_raises():
    paged = batch([5])
    paged.query.requires_grad_()
    with pytest.raises(lowprec.LowprecError, match="No gradient passes through paged attention"):
        paged.check().sum().backward()


def step(query, key, cache, slots, tables, kv_lens, starts):
    lowprec.write_kv(key, -key, cache[0], cache[1], slots, 0.02, 0.03)
    return lowprec.paged_attention(query, cache[0], cache[1], tables, kv_lens, 0.02, 0.03, starts, window=50)


def step_arguments(tokens):
    cache, tables = torch.zeros(2, 8, 16, 2, 64, device=DEVICE).to(FN), indices([range(4), range(4, 8)])
    slots, counts = indices([*range(tokens), *range(64, 67)]), [tokens, 3]
    return (
        gaussian(tokens + 3, 4, 64),
        gaussian(tokens + 3, 2, 64),
        cache,
        slots,
        tables,
        indices(counts),
        starts_of(counts),
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_is_one_graph_with_eager_bytes(backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    function = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (20, 37, 6):
        ours = step_arguments(tokens)
        theirs = [argument.clone() for argument in ours]
        assert function(*ours).equal(step(*theirs))
        assert raw(ours[2]).equal(raw(theirs[2])) and raw(ours[2]).any()
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore:Before torch 2.14")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_write_finds_caches_that_are_parts_of_one_tensor(mode):
    def write(key, keys, values, slots):
        lowprec.write_kv(key, -key, keys.transpose(1, 2), values.transpose(1, 2), slots)

    torch.compiler.reset()
    ours, theirs = (torch.zeros(2, 8, 2, 16, 64, device=DEVICE).to(FN) for _ in range(2))
    key, slots = gaussian(3, 2, 64), indices([1, -1, 99])
    with mode():
        torch.compile(write, fullgraph=True)(key, *ours, slots)
    write(key, *theirs, slots)
    assert raw(ours).equal(raw(theirs))


@pytest.mark.fault(kind="lazy-build")
def test_the_operators_pass_opcheck():
    query, key, cache, slots, tables, kv_lens, starts = step_arguments(5)
    parts = (cache[0].clone(), cache[1].clone(), *torch.ones(2, 2, device=DEVICE))
    every_feature = (0.1, True, None, gaussian(4), 30.0, True)
    # The schema check compares values, which torch cannot do in FP8.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = [
        *(
            torch.library.opcheck(operator, (key, key, slots, *parts), test_utils=checks[:2])
            for operator in (torch.ops.lowprec.write_pages, torch.ops.lowprec.write_kv)
        ),
        torch.library.opcheck(
            torch.ops.lowprec.paged_attention,
            (query, *parts, tables, kv_lens, starts, 0.1, True, None, None, None, False),
            test_utils=checks,
        ),
        torch.library.opcheck(
            torch.ops.lowprec.paged_attention_and_lse,
            (query, parts[0], parts[1][..., :32], *parts[2:], tables, kv_lens, starts, *every_feature),
            test_utils=checks,
        ),
    ]
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}


@pytest.mark.fault(kind="padding-entry")
@pytest.mark.gpu
@pytest.mark.parametrize("query_lens", [None, [1, 30, 9]], ids=["decode", "mixed"])
def test_a_replay_follows_new_lengths(query_lens):
    paged = batch([5000, 5000, 5000], query_lens)
    paged.run()
    graph, out = captured(paged.run)
    for kv_lens, counts in (([4999, 40, 0], [38, 2, 0]), ([3, 130, 2500], [1, 1, 20])):
        paged.kv_lens.copy_(indices(kv_lens))
        if query_lens:
            paged.cu_query_lens.copy_(starts_of(counts))
        graph.replay()
        assert_attention_close(out, paged.exact())


@pytest.mark.gpu
def test_a_replay_writes_to_new_slots():
    ours = step_arguments(20)
    step(*ours)
    graph, out = captured(lambda: step(*ours))
    ours[1].neg_()
    ours[3][5:] = -1
    theirs = [argument.clone() for argument in ours]
    graph.replay()
    assert out.equal(step(*theirs)) and raw(ours[2]).equal(raw(theirs[2]))


@pytest.mark.gpu
@pytest.mark.parametrize("query_lens", [None, [1, 30, 9, 200]], ids=["decode", "mixed"])
def test_attention_makes_no_copy_of_the_cache(query_lens):
    paged = batch([16384] * 4, query_lens, heads=32, kv_heads=8, head_size=128)
    paged.run()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    paged.run()
    assert torch.cuda.max_memory_allocated() - before < paged.key_cache.nbytes / 2
