"""The operator that Inductor's pattern inserts. test_fusion.py has the pattern itself, and is slow."""

import torch

import lowprec
from lowprec.formats import FN, Format
from lowprec.ops import gelu_fusion
from lowprec.testing import trial
from lowprec.testing.cases.quantize_kinds import CompiledGelu
from tests.helpers.support import DEVICE, FP16, needs_triton, raw, uneven


@needs_triton
def test_a_prefix_wider_than_its_gelu_gets_the_usual_bytes():
    case = CompiledGelu(Format.FP8_TOKEN, FN, (3, 4200), prefix=4101)
    device = torch.empty(0, device=DEVICE).device
    assert trial.run(trial.Trial("triton", case), device) == trial.Outcome("passed")


def other_calls():
    """Each differs from the first in one thing that the launch depends on."""
    wide, other = uneven(2, 4, 128), uneven(2, 4, 128)
    x, prefix = wide[..., :64], other[..., :32]
    return [
        (x, prefix, "gelu"),
        (x, prefix, "gelu_tanh"),
        (x, None, "gelu"),
        (x[:1], prefix[:1], "gelu"),
        (x, other[..., :48], "gelu"),
        (x.contiguous(), prefix, "gelu"),
        (x, prefix.contiguous(), "gelu"),
        (wide[..., 1:65], prefix, "gelu"),
        (x, other[..., 1:33], "gelu"),
        (wide.to(FP16)[..., :64], other.to(FP16)[..., :32], "gelu"),
        # These two need a copy at each call.
        (wide[..., ::2], prefix, "gelu"),
        (x, uneven(4, 2, 32).transpose(0, 1), "gelu"),
    ]


@needs_triton
def test_each_kind_of_call_binds_once_and_gives_a_first_calls_bytes(monkeypatch):
    operator, bind, bound = torch.ops.lowprec.gelu_quantize, gelu_fusion._bind, []
    # On a GPU, the second call is the first that passes the JIT by.
    rounds = [other_calls() for _ in range(2)]
    monkeypatch.setattr(gelu_fusion, "_bind", lambda *given: bound.append(given) or bind(*given))
    with lowprec.override():
        results = [(call, operator(*call)) for calls in rounds for call in calls]
    assert len(bound) == len(rounds[0])
    for (x, prefix, gelu), parts in results:
        with lowprec.override():
            expected = operator(x.contiguous(), None if prefix is None else prefix.contiguous(), gelu)
        assert all(raw(ours).equal(raw(theirs)) for ours, theirs in zip(parts, expected, strict=True))
