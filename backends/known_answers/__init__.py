"""A tiny problem that a kernel must get right, in each row and each column, before its first use on a device.

Vendor kernels can fail in silence: FlashInfer's FP4 quantizer returns uninitialised memory on Hopper.
The inputs, comparisons and bounds are those of `lowprec check`. Here they go to a plan, below dispatch.
"""

from typing import Any

import torch

from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import Mismatch
from lowprec.backends.known_answers import attention, experts, gemm, quantize, write_kv
from lowprec.interfaces import (
    AttentionProblem,
    GroupedProblem,
    Implementation,
    MMProblem,
    MoEProblem,
    NormProblem,
    Problem,
    QuantizeProblem,
    WriteKVProblem,
)

# Each has `small(problem)`, and `check(plan, problem)`, which raises Mismatch.
_MODULES = {
    MMProblem: gemm,
    GroupedProblem: experts,
    MoEProblem: experts,
    QuantizeProblem: quantize,
    NormProblem: quantize,
    AttentionProblem: attention,
    WriteKVProblem: write_kv,
}


def small(problem: Problem) -> Problem:
    """The same kind of problem at the size of the check."""
    module = _MODULES.get(type(problem))
    return problem if module is None else module.small(problem)


def failure(implementation: Implementation[Any, Any], problem: Any) -> str | None:
    """Why the kernel cannot be trusted with `problem`, or None. It runs at that problem's sizes."""
    check = _MODULES[type(problem)].check
    try:
        plan = implementation.plan(problem)
        with v.seeded():
            check(plan, problem)
    except torch.OutOfMemoryError:
        raise
    except Mismatch as mismatch:
        return f"it failed its known-answer check ({mismatch})"
    except Exception as raised:
        cause = str(raised).strip().partition("\n")[0]
        return f"it raised {type(raised).__name__} in its known-answer check ({cause})"
    return None
