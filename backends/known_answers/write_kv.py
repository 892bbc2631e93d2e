"""The known answer of write_kv: the reference's bytes, in a cache that already holds others."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.accuracy import paged
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import same_bytes
from lowprec.backends.known_answers.operands import moved
from lowprec.backends.reference.attention import ReferenceKVWriter
from lowprec.interfaces import Cache, WriteKVProblem

_SLOTS = (17, -1, 0, 30)


def small(problem: WriteKVProblem) -> WriteKVProblem:
    return problem


def check(plan: Any, problem: WriteKVProblem) -> None:
    heads = problem.kv_heads
    pages = paged.Pages(problem.cache_dtype, 16, heads, problem.head_size, "NHD", problem.value_head_size)
    batch = paged.paged_batch(pages, (16,), None, heads, torch.bfloat16, poisoned=False)
    expected = Cache(batch["key_cache"], batch["value_cache"], batch["k_scale"], batch["v_scale"])
    actual = moved(pytree.tree_map(torch.clone, expected), problem.device)
    # Every other head would saturate.
    sizes = torch.where(torch.arange(heads, device="cpu") % 2 == 0, 64, 1)[:, None]
    new = [(sizes * v.gaussian((len(_SLOTS), *part.shape[2:]))).bfloat16() for part in expected[:2]]
    slots = torch.tensor(_SLOTS, device="cpu")
    plan(*moved(new, problem.device), actual, slots.to(problem.device))
    ReferenceKVWriter().plan(problem)(new[0], new[1], expected, slots)
    for name, ours, theirs in zip(Cache._fields, actual, expected, strict=True):
        same_bytes(name, ours.cpu(), theirs)
