"""Which attention `hopper` takes."""

from lowprec.backends.nvidia.hopper.base import CompiledHere, missing_tools, needs_triton_to, wrong_chip
from lowprec.envconfig.settings import Settings
from lowprec.formats import FN
from lowprec.interfaces import AttentionPlan, AttentionProblem, PagedAttention, unmet

_HEAD_SIZES = range(48, 257, 16)
_WIDEST_DECODE = 128
_MMA_SIDE = 16


class HopperAttention(CompiledHere, PagedAttention):
    """Prefill and decode. In a mixed batch, Triton's kernel takes the sequences with a token or a few."""

    features = ("sinks", "return_lse")

    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        if reasons := wrong_chip(problem.target):
            return reasons
        limits = unmet(
            (problem.dtype.itemsize == 2, "the query must be float16 or bfloat16"),
            (problem.cache_dtype == FN, f"its keys and values must be {FN}"),
            (problem.head_size in _HEAD_SIZES, "the head size must be a multiple of 16, from 48 to 256"),
        )
        if problem.is_decode:
            limits += unmet(
                (problem.head_size <= _WIDEST_DECODE, f"its decode takes heads of up to {_WIDEST_DECODE}"),
                (problem.page_size % _MMA_SIDE == 0, f"its decode needs pages of a multiple of {_MMA_SIDE}"),
                (
                    problem.heads <= _MMA_SIDE * problem.kv_heads,
                    f"its decode takes up to {_MMA_SIDE} heads for each KV head",
                ),
            )
        return (
            missing_tools(problem.target)
            + limits
            + needs_triton_to("merge the chunks of a context", settings)
        )

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        from lowprec.backends.nvidia.hopper.paged import HopperPaged

        return HopperPaged(problem)
