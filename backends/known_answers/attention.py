"""The known answer of paged attention."""

from typing import Any

from lowprec.accuracy import bounds, paged
from lowprec.accuracy.comparisons import columns_close, rows_close
from lowprec.backends.known_answers.operands import floats, moved
from lowprec.interfaces import AttentionProblem, Cache, Sequences

_KV_LENS = (300, 75)
_QUERY_LENS = (2, 70)
# Low enough to bend Gaussian scores.
_SOFTCAP = 1.5


def small(problem: AttentionProblem) -> AttentionProblem:
    return problem._replace(is_large=False)


def check(plan: Any, problem: AttentionProblem) -> None:
    pages = paged.Pages(
        problem.cache_dtype,
        problem.page_size,
        problem.kv_heads,
        problem.head_size,
        other_value_size=problem.other_value_size,
    )
    query_lens = None if problem.is_decode else _QUERY_LENS
    # This runs in the user's process, where a read of a poisoned page would cost the GPU context.
    batch = paged.paged_batch(pages, _KV_LENS, query_lens, problem.heads, problem.dtype, poisoned=False)
    cache = Cache(batch["key_cache"], batch["value_cache"], batch["k_scale"], batch["v_scale"])
    sequences = Sequences(batch["block_tables"], batch["kv_lens"], batch["cu_query_lens"])
    extras: dict[str, Any] = {}
    if problem.has_sinks:
        extras["sinks"] = paged.sinks_for(problem.heads).to(problem.dtype)
    if problem.has_softcap:
        extras["softcap"] = _SOFTCAP
    arguments = moved((batch["query"], cache, sequences), problem.device)
    result = plan(*arguments, problem.head_size**-0.5, **moved(extras, problem.device))
    actual = floats(result[0] if problem.returns_lse else result)

    expected, expected_lse = paged.attend_batch(
        batch, return_lse=True, causal=problem.causal, window=problem.window, **extras
    )
    bound = bounds.FP8_ATTENTION_ERROR if problem.fp8_products else bounds.KNOWN_ANSWER_ERROR
    rows_close(actual, expected, bound)
    columns_close(actual, expected, bound, expected.square().mean(-1, keepdim=True).sqrt())
    if problem.returns_lse:
        paged.log_sums_close(result[1].cpu(), expected_lse, bound)
