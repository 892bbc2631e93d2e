"""Which attention `hopper` takes."""

from lowprec.backends.nvidia.hopper.base import CompiledHere, missing_tools, needs_triton_to, wrong_chip
from lowprec.envconfig.settings import Settings
from lowprec.formats import FN
from lowprec.interfaces import AttentionPlan, AttentionProblem, PagedAttention, unmet

_HEAD_SIZES = range(48, 257, 16)


class HopperAttention(CompiledHere, PagedAttention):
    """The prefill. Triton's kernel takes a batch's sequences that have a token or a few."""

    features = ("sinks", "return_lse")

    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        if reasons := wrong_chip(problem.target):
            return reasons
        limits = unmet(
            (not problem.is_decode, "it has no kernel for decode"),
            (problem.dtype.itemsize == 2, "the query must be float16 or bfloat16"),
            (problem.cache_dtype == FN, f"its keys and values must be {FN}"),
            (problem.head_size in _HEAD_SIZES, "the head size must be a multiple of 16, from 48 to 256"),
        )
        return missing_tools(problem.target) + limits + needs_triton_to("take the short sequences", settings)

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        from lowprec.backends.nvidia.hopper.prefill import HopperPrefill

        return HopperPrefill(problem)
