"""The `triton` backend's attention and KV writer. Their kernels are imported when a plan is made."""

from functools import partial

from lowprec.backends.triton.attention.tiles import LARGEST_HEAD_SIZE
from lowprec.backends.triton.base import TritonKernel
from lowprec.backends.triton.support import (
    cannot_launch,
    gluon_is_proven,
    prefills_in_gluon,
)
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


class TritonKVWriter(TritonKernel, KVWriter):
    def why_not(self, problem: WriteKVProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target)

    def plan(self, problem: WriteKVProblem) -> WriteKVPlan:
        from lowprec.backends.triton.attention.write_kv import write_kv

        return partial(write_kv, problem)


class TritonAttention(TritonKernel, PagedAttention):
    def why_not(self, problem: AttentionProblem, settings: Settings) -> list[str]:
        return cannot_launch(problem.target) + unmet(
            (problem.head_size <= LARGEST_HEAD_SIZE, f"the head size is over {LARGEST_HEAD_SIZE}"),
            (problem.cache_dtype.itemsize <= 2, "the keys and values are float32"),
        )

    def needs_known_answer(self, problem: AttentionProblem) -> bool:
        """Gluon is experimental, and our kernel has run on one version of it."""
        return prefills_in_gluon(problem) and not gluon_is_proven()

    def plan(self, problem: AttentionProblem) -> AttentionPlan:
        from lowprec.backends.triton.attention.planning import Attention

        return Attention(problem)
