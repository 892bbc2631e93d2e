"""The `torch` backend: torch's scaled_mm, which is cuBLASLt, CUTLASS or hipBLASLt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version

from lowprec.backends.common.contiguity import aligned_rows, dense, row_scales
from lowprec.backends.common.limits import fp4_mma_limits
from lowprec.backends.common.padding import padded
from lowprec.backends.torch_mm import mx
from lowprec.binding import BindableGemm, BoundGemm, GemmOperands, viewer
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings
from lowprec.formats import FP8_BLOCK, FP8_DTYPES, Format, family
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.interfaces import MMPlan, MMProblem, ScaledMM, VendorKernel, unmet
from lowprec.platform import Target, real_target
from lowprec.tensor import QuantizedTensor, rearranged

_CUDA = tuple(int(part) for part in (torch.version.cuda or "").split(".")[:2] if part)
_TORCH = Version(torch.__version__).release[:2]
_HAS_HOPPER_SCALES = not _CUDA or _CUDA >= (12, 9)


def _is_blockwise(problem: MMProblem) -> bool:
    return problem.a.group_size is not None or problem.w.group_size is not None


def _rowwise_limits(problem: MMProblem) -> list[str]:
    target = problem.target
    # cuBLASLt has them on Hopper, and torch's own kernels elsewhere on NVIDIA. hipBLASLt has none.
    has_other_dtypes = (target.sm == 90 and _HAS_HOPPER_SCALES) or (
        target.vendor == "nvidia" and _TORCH >= (2, 14)
    )
    return unmet(
        (target.is_listed, f"torch has no row scales on {target.arch}"),
        (
            problem.out_dtype == torch.bfloat16 or has_other_dtypes,
            f"torch's row scales need bfloat16 output on {target.arch}",
        ),
    )


def _blockwise_limits(problem: MMProblem) -> list[str]:
    recipe = (problem.a.format, problem.a.group_size, problem.w.format)
    return unmet(
        (problem.target.sm == 90, "torch has block scales on sm_90 alone"),
        (
            recipe == (Format.FP8_GROUP, FP8_BLOCK, Format.FP8_BLOCK),
            "torch's group scales are 1x128 by 128x128",
        ),
        (_HAS_HOPPER_SCALES, "torch's block scales need CUDA 12.9"),
        (problem.n % FP8_BLOCK == 0 and problem.k % FP8_BLOCK == 0, "N and K are not whole blocks"),
    )


def _weight(w: QuantizedTensor) -> torch.Tensor:
    """hipBLASLt takes a row stride, which is what padding is for. NVIDIA's kernels vary."""
    return (aligned_rows if real_target(w.device).vendor == "amd" else dense)(w.data)


class _OuterScaled(BindableGemm):
    """FP8 with a scale for each tensor, or for each row and each column."""

    def __init__(self, problem: MMProblem) -> None:
        self._is_tensorwise = problem.is_tensorwise
        self._out_dtype = problem.out_dtype

    def _readable_scale(self, q: QuantizedTensor) -> torch.Tensor:
        return dense(q.scale) if self._is_tensorwise else row_scales(q)[:, None]

    def readable(self, operands: GemmOperands) -> GemmOperands:
        a, w, bias, *_ = operands
        return GemmOperands(
            replace(a, data=dense(a.data), scale=self._readable_scale(a)),
            replace(w, data=_weight(w), scale=self._readable_scale(w)),
            None if bias is None else dense(bias),
        )

    def bind_readable(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm:
        a, w, bias, *_ = operands
        given_a, given_a_scale, _, given_w, given_w_scale, _, given_bias = operands.as_given()
        view_a = viewer(a.data, given_a)
        view_w = viewer(w.data.t(), given_w)
        view_a_scale = viewer(a.scale, given_a_scale)
        view_w_scale = viewer(w.scale if self._is_tensorwise else w.scale.view(1, -1), given_w_scale)
        view_bias = viewer(bias, given_bias)
        dtype = self._out_dtype

        def run(a: Any, a_scale: Any, _: None, w: Any, w_scale: Any, __: None, bias: Any) -> torch.Tensor:
            out = torch._scaled_mm(
                view_a(a),
                view_w(w),
                view_a_scale(a_scale),
                view_w_scale(w_scale),
                view_bias(bias),
                None,
                dtype,
            )
            return out if len(shape) == 2 else out.view(shape)

        return run


def _in_fours(matrix: torch.Tensor, dim: int) -> torch.Tensor:
    missing = -matrix.shape[dim] % 4
    padded = F.pad(matrix, (0, missing) if dim else (0, 0, 0, missing)) if missing else matrix
    return dense(padded)


def _blockwise(
    a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    # cuBLASLt reads a's scales column by column and w's row by row, each line a multiple of four long.
    out = F.scaled_mm(
        _in_fours(a.data.view(torch.uint8), dim=0).view(a.data.dtype),
        dense(w.data).t(),
        _in_fours(a.scale.t(), dim=1).t(),
        F.ScalingType.BlockWise1x128,
        _in_fours(w.scale, dim=1).t(),
        F.ScalingType.BlockWise128x128,
        bias=None if bias is None else dense(bias),
        output_dtype=dtype,
    )
    return out[: len(a.data)]


def _nvfp4(
    a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    def operand(q: QuantizedTensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        q = rearranged(q, SWIZZLED)
        assert q.global_scale is not None
        return dense(q.data).view(torch.float4_e2m1fn_x2), [dense(q.scale), q.global_scale.reciprocal()]

    a_data, a_scales = operand(a)
    w_data, w_scales = operand(w)
    levels = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    swizzles = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    bias = None if bias is None else dense(bias)
    return F.scaled_mm(
        a_data, w_data.t(), a_scales, levels, w_scales, levels, swizzles, swizzles, bias, dtype
    )


def _shared_limits(problem: MMProblem, k_multiple: int) -> list[str]:
    bias_fits = problem.bias_dtype == problem.out_dtype != torch.float32
    return unmet(
        (not problem.batched, "torch has no batched GEMM"),
        (
            problem.n % 16 == 0 and problem.k % k_multiple == 0,
            f"N must be a multiple of 16 and K of {k_multiple}",
        ),
        (problem.bias_dtype is None or bias_fits, "torch's bias must be 16-bit and of the output's dtype"),
    )


def _races(problem: MMProblem) -> list[str]:
    """Where torch's kernel is known to race with another stream."""
    if problem.is_w4a4:
        return unmet((_TORCH >= (2, 14), "before 2.14, torch's NVFP4 GEMMs share one buffer for their scale"))
    ignores_stream = problem.target.sm == 89 and not problem.is_tensorwise and _TORCH < (2, 12)
    return unmet((not ignores_stream, "before 2.12, torch's row scales on sm_89 ignore the current stream"))


class TorchMM(VendorKernel, ScaledMM):
    """FP8 by FP8 in the chip's own FP8 type, and on Blackwell NVFP4, MXFP4 or MXFP8 on both sides."""

    formats = family("nvfp4", "fp8", "mx")

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        target = problem.target
        unit = target.fp8_mma_dtype
        if "mx" in (problem.a.family, problem.w.family):
            return mx.limits(problem) + _shared_limits(problem, k_multiple=32)
        if problem.is_w4a4:
            return fp4_mma_limits(problem) + _shared_limits(problem, k_multiple=32) + _races(problem)
        if problem.a.dtype not in FP8_DTYPES or problem.w.dtype not in FP8_DTYPES:
            return ["torch multiplies only FP8 by FP8 and NVFP4 by NVFP4"]
        if unit is None:
            return [f"{target.arch} has no FP8 tensor cores"]
        reasons = _shared_limits(problem, k_multiple=16) + unmet(
            (problem.a.dtype == problem.w.dtype == unit, f"{target.arch} multiplies only {unit}"),
            (problem.w.layout == LINEAR, "the weight was prepared for AITER; prepare it again"),
            (
                problem.out_dtype != torch.float32 or not target.fp8_sums_are_coarse,
                f"the FP8 tensor cores of {target.arch} sum too coarsely for float32 output",
            ),
        )
        if problem.is_tensorwise:
            return reasons
        return (
            reasons
            + (_blockwise_limits if _is_blockwise(problem) else _rowwise_limits)(problem)
            + _races(problem)
        )

    def drawbacks(self, problem: MMProblem, settings: Settings) -> list[str]:
        """Where ours was measured faster. On chips that we have not measured, the vendor's goes first."""
        slower = problem.target.sm == 90 and problem.row_bucket <= (8 if problem.is_tensorwise else 64)
        return ["triton is faster at so few rows"] if slower else []

    def prepared_weight(
        self, w: QuantizedTensor, target: Target, would_win: Callable[[str], bool]
    ) -> QuantizedTensor | None:
        """hipBLASLt is faster on padded rows. That depends on a flag, which traced code never reads."""
        if target.vendor != "amd" or not w.format.spec.follows_chip or torch.compiler.is_compiling():
            return None
        linear = rearranged(w, LINEAR)
        if len(w.shape) == 3 and not state.settings().vllm_rocm_moe_padding:
            return linear
        data = padded(linear.data, target, state.settings())
        return linear if data is linear.data else replace(linear, data=data)

    def plan(self, problem: MMProblem) -> MMPlan:
        if problem.w.family == "mx":
            return partial(mx.multiply, dtype=problem.out_dtype)  # type: ignore[arg-type]
        if not problem.is_w4a4 and not _is_blockwise(problem):
            return _OuterScaled(problem)
        return partial(_nvfp4 if problem.is_w4a4 else _blockwise, dtype=problem.out_dtype)  # type: ignore[arg-type]
