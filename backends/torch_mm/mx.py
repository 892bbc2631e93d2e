"""torch's MX GEMMs on Blackwell."""

import torch
import torch.nn.functional as F

from lowprec.backends.common.contiguity import dense
from lowprec.formats import Format
from lowprec.formats.layouts import SWIZZLED
from lowprec.interfaces import MMProblem, unmet
from lowprec.tensor import QuantizedTensor, rearranged

_CODE_DTYPES = {Format.MXFP4: torch.float4_e2m1fn_x2, Format.MXFP8: torch.float8_e4m3fn}
_MXFP4_SMS = (100, 103)


def limits(problem: MMProblem) -> list[str]:
    target = problem.target
    # ROCm has them too, in a layout of scales that changes with its version.
    has_kernel = target.sm in _MXFP4_SMS if problem.w.format is Format.MXFP4 else target.has_fp4_mma
    return unmet(
        (has_kernel, f"torch's {problem.w.format} GEMM is not used on {target.arch}"),
        (problem.a.format is problem.w.format, "torch's MX GEMMs take one format on both sides"),
        (problem.out_dtype.itemsize == 2, "torch's MX GEMMs are used for 16-bit output only"),
    )


def multiply(
    a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    a = rearranged(a, SWIZZLED)
    w = rearranged(w, SWIZZLED)
    code_dtype = _CODE_DTYPES[w.format]
    return F.scaled_mm(
        dense(a.data).view(code_dtype),
        dense(w.data).view(code_dtype).t(),
        dense(a.scale),
        F.ScalingType.BlockWise1x32,
        dense(w.scale),
        F.ScalingType.BlockWise1x32,
        F.SwizzleType.SWIZZLE_32_4_4,
        F.SwizzleType.SWIZZLE_32_4_4,
        None if bias is None else dense(bias),
        dtype,
    )
