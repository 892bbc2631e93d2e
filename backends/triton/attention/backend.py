"""The `triton` backend's attention and KV writer. Their kernels are imported when a plan is made."""

from lowprec.backends.triton.attention.tiles import LARGEST_HEAD_SIZE, WIDEST_TUNED_HEAD, padded_head_size
from lowprec.backends.triton.base import TritonKernel
from lowprec.backends.triton.support import cannot_launch
from lowprec.envconfig.settings import Settings
from lowprec.interfaces import (
    AttentionPlan,
    AttentionProblem,
    KVWriter,
    PagedAttention,
    WriteKVPlan,
    WriteKVProblem,
    unmet,
)
from lowprec.interfaces.attention import FEATURES


class TritonKVWriter(TritonKernel, KVWriter):
    def why_not(self, problem: WriteKVProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def needs_known_answer(self, problem: WriteKVProblem) -> bool:
        """These variants have run on few chips and compilers."""
        is_new = problem.grows_scales or problem.value_head_size != problem.head_size
        return is_new and problem.target.vendor is not None

    def plan(self, problem: WriteKVProblem) -> WriteKVPlan:
        from lowprec.backends.triton.attention.append_kv import AppendKV
        from lowprec.backends.triton.attention.write_kv import WriteKV

        return AppendKV(problem) if problem.grows_scales else WriteKV(problem)


class TritonAttention(TritonKernel, PagedAttention):
    features = FEATURES

    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target) + unmet(
            (padded_head_size(problem) <= LARGEST_HEAD_SIZE, f"the head size is over {LARGEST_HEAD_SIZE}"),
            (problem.cache_dtype.itemsize <= 2, "the keys and values are float32"),
        )

    def needs_known_answer(self, problem: AttentionProblem) -> bool:
        """These variants have run on few chips and compilers, and ptxas has miscompiled one."""
        is_new = bool(problem.features) or problem.head_size > WIDEST_TUNED_HEAD
        return is_new and problem.target.vendor is not None

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        from lowprec.backends.triton.attention.planning import Attention

        return Attention(problem)
