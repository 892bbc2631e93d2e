"""AITER's MXFP4 GEMM on gfx950. It has none for MXFP8: `gemm_afp8wfp8` takes a scale for 128x128 weights."""

from typing import Any

import torch

from lowprec.backends.amd.aiter import package as aiter
from lowprec.backends.common.contiguity import dense
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import MMProblem, unmet
from lowprec.platform import made_current
from lowprec.tensor import QuantizedTensor, rearranged

ENTRY_POINT = "gemm_afp4wfp4", "aiter.ops.triton.gemm.basic.gemm_afp4wfp4"
# The kernel's offsets into its operands are 32-bit.
_MOST_BYTES = 2**31 - 1


def limits(problem: MMProblem) -> list[str]:
    target = problem.target
    if not target.chip.block_scales:
        return [f"{target.arch} has no FP4 matrix cores"]
    return unmet(
        (target.arch == "gfx950", f"its MX GEMM is not used on {target.arch}"),
        (problem.a.format is problem.w.format is Format.MXFP4, "its MX GEMM takes mxfp4 on both sides"),
        (not problem.batched, "its MX GEMM is not used for batches"),
        (problem.out_dtype.itemsize == 2, "its GEMMs have 16-bit output only"),
        (problem.n * problem.k // 2 <= _MOST_BYTES, "the weight is too large for its 32-bit offsets"),
    ) or aiter.unavailable(*ENTRY_POINT)


def _bytes(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    q = rearranged(q, LINEAR)
    return dense(q.data), dense(q.scale.view(torch.uint8))


def multiply(
    function: Any, problem: MMProblem, a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None
) -> torch.Tensor:
    a_codes, a_scales = _bytes(a)
    w_codes, w_scales = _bytes(w)
    out = a_codes.new_empty(len(a_codes), problem.n, dtype=problem.out_dtype)
    most_rows = _MOST_BYTES // a_codes.shape[1]
    with made_current(a.device):
        for first in range(0, len(out), most_rows):
            rows = slice(first, first + most_rows)
            function(a_codes[rows], w_codes, a_scales[rows], w_scales, dtype=out.dtype, y=out[rows])
    return out if bias is None else out.add_(bias)
