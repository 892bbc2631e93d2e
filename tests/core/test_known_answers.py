"""The known-answer check sees one bad row or one bad column, and passes what is right."""

import pytest
import torch

from lowprec.backends import known_answers, reference
from lowprec.formats import Format
from lowprec.interfaces import AttentionProblem, MMProblem, Operand, QuantizeProblem
from lowprec.platform import Target
from tests.helpers.support import BF16, FN

CPU = (torch.device("cpu"), Target("cpu"))
TOKENS = Operand(Format.FP8_TOKEN, FN, "linear")
NVFP4 = Operand(Format.NVFP4, torch.uint8, "linear", 16)


def gemm(a, w, bias_dtype=None, batched=False):
    return MMProblem(*CPU, a, w, 64, 64, bias_dtype, BF16, batched, False, row_bucket=1)


PROBLEMS = {
    "w4a16": gemm(Operand(None, BF16), NVFP4),
    "w8a8 with a bias": gemm(TOKENS, TOKENS, BF16),
    "batched": gemm(TOKENS, TOKENS, batched=True),
    "nvfp4": QuantizeProblem(*CPU, BF16, NVFP4, 64, static=False),
    "gated fp8": QuantizeProblem(*CPU, BF16, TOKENS, 64, static=True, gated=True),
    "decode": AttentionProblem(*CPU, BF16, FN, 1, 1, 64, 16, True, None, is_decode=True),
    "prefill": AttentionProblem(*CPU, BF16, FN, 4, 2, 64, 16, True, 21, is_decode=False),
}
every_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


def failure(problem, spoil=lambda rows: None):
    """`spoil` changes the rows of the result in place, or those of a quantizer's input."""
    (right,) = (each for each in reference.IMPLEMENTATIONS if each.operation == problem.operation)

    class Spoiled:
        def plan(self, problem):
            def run(first, *rest):
                if isinstance(problem, QuantizeProblem):
                    first = first.clone()
                    spoil(first[:, -problem.k :])
                    return right.plan(problem)(first, *rest)
                out = right.plan(problem)(first, *rest).contiguous()
                spoil(out.view(-1, out.shape[-1]))
                return out

            return run

    return known_answers.failure(Spoiled(), known_answers.small(problem))


@every_problem
def test_a_right_kernel_passes_whatever_the_programs_defaults_and_draws_no_random_numbers(problem):
    state = torch.get_rng_state()
    with torch.device("meta"):
        assert failure(problem) is None
    assert torch.equal(torch.get_rng_state(), state)


@every_problem
@pytest.mark.parametrize("at", [0, 1, -1])
@pytest.mark.parametrize("factor", [0, 0.9, torch.nan])
def test_one_bad_row_or_one_bad_column_fails(problem, at, factor):
    assert "failed its known-answer check" in failure(problem, lambda rows: rows[at].mul_(factor))
    assert "failed its known-answer check" in failure(problem, lambda rows: rows[:, at].mul_(factor))
