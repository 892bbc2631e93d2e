"""What the sanitizer's driver can show without the sanitizer."""

import pytest

from lowprec.platform import parse_target
from tests.helpers.support import DEVICE

pytest.importorskip("triton")
from tests.check import sanitize

START = "========= COMPUTE-SANITIZER\nlowprec case: triton first\nlowprec case: triton second\n"


def test_kernels_are_told_from_the_functions_that_they_call():
    found = sanitize.kernels()
    assert {"_amax_kernel", "attention_prefill.cu", "merge_kernel"} <= found.keys()
    assert not {"wait_for_previous_kernel", "widen", "_encode"} & found.keys()
    assert sanitize.cannot_run(parse_target("sm_90")).keys() == {"_mm_block_scaled_kernel"}
    assert "attention_prefill.cu" in sanitize.cannot_run(parse_target("sm_80"))


@pytest.mark.skipif(DEVICE != "cpu", reason="the interpreter lets the plans of a large chip be made anywhere")
@pytest.mark.slow
def test_the_cases_reach_every_kernel_that_ampere_can_run(become, outcomes, monkeypatch):
    become("sm_80")
    target = parse_target("sm_80")
    monkeypatch.setattr(
        "triton.runtime.interpreter.InterpretedFunction.run", lambda *arguments, **options: None
    )
    with sanitize.launches(target) as launched:
        outcomes("triton", keep=lambda case: case.size < 10**6)
    assert launched == sanitize.kernels().keys() - sanitize.cannot_run(target).keys()


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ("========= ERROR SUMMARY: 0 errors", []),
        ("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", []),
        ("========= Invalid __global__ read\n========= ERROR SUMMARY: 1 error", ["second", "Invalid"]),
        ("========= Warning: Race\n========= RACECHECK SUMMARY: 10 hazards displayed", ["second", "Race"]),
        ("", ["did not finish"]),
    ],
)
def test_a_log_is_clean_only_if_its_summary_says_so(end, words):
    found = "\n".join(sanitize.complaints(START + end))
    assert bool(found) == bool(words) and all(word in found for word in words)
