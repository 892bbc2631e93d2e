"""The known-answer check sees a kernel that drops a feature of attention, or a part of a growing write."""

import pytest
import torch

from lowprec.backends import known_answers
from lowprec.backends.reference.attention import ReferenceAttention, ReferenceKVWriter
from lowprec.backends.triton.attention.backend import TritonAttention, TritonKVWriter
from lowprec.interfaces import AttentionProblem, WriteKVProblem
from lowprec.platform import Target, parse_target
from lowprec.testing.chips import CHIPS
from tests.helpers.support import BF16, FN

CPU = (torch.device("cpu"), Target("cpu"))
DECODE = AttentionProblem(*CPU, BF16, FN, 2, 1, 64, 16, True, None, is_decode=True)
FEATURES = {"has_sinks": True, "has_softcap": True, "returns_lse": True, "other_value_size": 32}
WRITE = WriteKVProblem(*CPU, FN, 2, 64, 32)


def failure(right, problem, fault):
    class Faulty:
        def plan(self, problem):
            return lambda *arguments, **options: fault(right.plan(problem), *arguments, **options)

    return known_answers.failure(Faulty(), known_answers.small(problem))


def sound(run, *arguments, **options):
    return run(*arguments, **options)


def drops_the_sinks(run, *arguments, sinks, softcap):
    return run(*arguments, softcap=softcap)


def drops_the_cap(run, *arguments, sinks, softcap):
    return run(*arguments, sinks=sinks)


def gives_a_binary_logarithm(run, *arguments, **options):
    out, lse = run(*arguments, **options)
    return out, lse * 1.4427


def leaves_the_sink_out_of_the_log_sum(run, *arguments, sinks, softcap):
    return run(*arguments, sinks=sinks, softcap=softcap)[0], run(*arguments, softcap=softcap)[1]


@pytest.mark.parametrize("shape", [{}, {"is_decode": False}, {"window": 4096}, {"heads": 1}], ids=str)
@pytest.mark.parametrize(
    "fault", [drops_the_sinks, drops_the_cap, gives_a_binary_logarithm, leaves_the_sink_out_of_the_log_sum]
)
def test_attention_that_spoils_a_feature_fails(shape, fault):
    problem = DECODE._replace(**FEATURES, **shape)
    assert failure(ReferenceAttention(), problem, sound) is None
    assert "failed its known-answer check" in failure(ReferenceAttention(), problem, fault)


def keeps_the_old_scale(run, key, value, cache, slots):
    run(key, value, cache._replace(v_scale=cache.v_scale.clone()), slots)


def keeps_old_codes(run, key, value, cache, slots):
    old = cache.keys[0, 5].clone()
    run(key, value, cache, slots)
    cache.keys[0, 5] = old


def writes_padding(run, key, value, cache, slots):
    run(key, value, cache, slots.abs())


@pytest.mark.parametrize("fault", [keeps_the_old_scale, keeps_old_codes, writes_padding])
def test_a_growing_write_that_misses_a_step_fails(fault):
    problem = WRITE._replace(grows_scales=True)
    assert failure(ReferenceKVWriter(), problem, sound) is None
    assert "failed its known-answer check" in failure(ReferenceKVWriter(), problem, fault)


@pytest.mark.parametrize("chip", CHIPS)
def test_each_variant_that_no_gpu_has_run_is_checked_on_every_gpu(chip):
    decode, write = (problem._replace(target=parse_target(chip)) for problem in (DECODE, WRITE))
    assert not TritonAttention().needs_known_answer(decode)
    for name, value in (FEATURES | {"head_size": 512}).items():
        assert TritonAttention().needs_known_answer(decode._replace(**{name: value}))
    plain = write._replace(value_head_size=64)
    due = [
        TritonKVWriter().needs_known_answer(each)
        for each in (plain, write, plain._replace(grows_scales=True))
    ]
    assert due == [False, True, True]
