"""The `torch` backend: torch's scaled_mm, which is cuBLASLt, CUTLASS or hipBLASLt."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F

from lowprec.backends.common.contiguity import aligned_rows, dense, row_scales
from lowprec.backends.nvidia import fp4_unit_limits
from lowprec.envconfig.settings import Settings
from lowprec.formats import FP8_BLOCK, FP8_DTYPES, Format
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.interfaces import MMPlan, MMProblem, ScaledMM, unmet
from lowprec.platform import is_capturing, real_target
from lowprec.tensor import QuantizedTensor, rearranged

_ROWWISE_NVIDIA = (89, 90, 100, 103, 120, 121)
_CUDA = tuple(int(part) for part in (torch.version.cuda or "").split(".")[:2] if part)
_HAS_HOPPER_SCALES = not _CUDA or _CUDA >= (12, 9)


def _is_tensorwise(problem: MMProblem) -> bool:
    return problem.a.format is Format.FP8_TENSOR and problem.w.format is Format.FP8_TENSOR


def _is_blockwise(problem: MMProblem) -> bool:
    return problem.a.group_size is not None or problem.w.group_size is not None


def _rowwise_limits(problem: MMProblem) -> list[str]:
    target = problem.target
    return unmet(
        (
            target.vendor != "nvidia" or target.sm in _ROWWISE_NVIDIA,
            f"torch has no row scales on {target.arch}",
        ),
        (
            problem.out_dtype == torch.bfloat16 or (target.sm == 90 and _HAS_HOPPER_SCALES),
            f"torch's row scales need bfloat16 output on {target.arch}",
        ),
    )


def _blockwise_limits(problem: MMProblem) -> list[str]:
    recipe = (problem.a.format, problem.a.group_size, problem.w.format)
    return unmet(
        (
            recipe == (Format.FP8_GROUP, FP8_BLOCK, Format.FP8_BLOCK),
            "torch's group scales are 1x128 by 128x128",
        ),
        (problem.target.sm == 90, "torch has block scales on sm_90 alone"),
        (_HAS_HOPPER_SCALES, "torch's block scales need CUDA 12.9"),
        (problem.n % FP8_BLOCK == 0 and problem.k % FP8_BLOCK == 0, "N and K are not whole blocks"),
    )


def _weight(w: QuantizedTensor) -> torch.Tensor:
    """hipBLASLt takes a row stride, which is what padding is for. NVIDIA's kernels vary."""
    return (aligned_rows if real_target(w.device).vendor == "amd" else dense)(w.data).t()


def _tensorwise(
    a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    scales = dense(a.scale), dense(w.scale)
    bias = None if bias is None else dense(bias)
    return torch._scaled_mm(dense(a.data), _weight(w), *scales, bias, out_dtype=dtype)


def _rowwise(
    a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    bias = None if bias is None else dense(bias)
    return torch._scaled_mm(
        dense(a.data), _weight(w), row_scales(a)[:, None], row_scales(w)[None], bias, out_dtype=dtype
    )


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


class _SharedAlpha:
    """Before 2.14, torch passes the global scales of all NVFP4 products through one buffer on the GPU."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_user: torch.cuda.Stream | None = None

    @contextmanager
    def taken(self, device: torch.device) -> Iterator[None]:
        """Order this product after the last one, if that ran in another stream."""
        with self._lock:
            if torch.__version__ < "2.14" and device.type == "cuda" and not is_capturing(device):
                stream = torch.cuda.current_stream(device)
                if self._last_user is not None and self._last_user != stream:
                    stream.wait_stream(self._last_user)
                self._last_user = stream
            yield


_alpha = _SharedAlpha()


def _nvfp4(
    a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    def operand(q: QuantizedTensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        q = rearranged(q, SWIZZLED)
        assert q.global_scale is not None
        return dense(q.data).view(torch.float4_e2m1fn_x2), [dense(q.scale), q.global_scale.reciprocal()]

    (a_data, a_scales), (w_data, w_scales) = operand(a), operand(w)
    levels = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    swizzles = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    bias = None if bias is None else dense(bias)
    with _alpha.taken(a.device):
        return F.scaled_mm(
            a_data, w_data.t(), a_scales, levels, w_scales, levels, swizzles, swizzles, bias, dtype
        )


def _shared_limits(problem: MMProblem, k_multiple: int) -> list[str]:
    bias_fits = problem.bias_dtype == problem.out_dtype != torch.float32
    return unmet(
        (not problem.batched, "torch has no batched product"),
        (
            problem.n % 16 == 0 and problem.k % k_multiple == 0,
            f"N must be a multiple of 16 and K of {k_multiple}",
        ),
        (problem.bias_dtype is None or bias_fits, "torch's bias must be 16-bit and of the output's dtype"),
    )


class TorchMM(ScaledMM):
    """FP8 by FP8 in the chip's own FP8 type, and NVFP4 by NVFP4 on Blackwell."""

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        target, unit = problem.target, problem.target.fp8_unit
        if problem.is_w4a4:
            return _shared_limits(problem, k_multiple=32) + fp4_unit_limits(problem)
        if problem.a.dtype not in FP8_DTYPES or problem.w.dtype not in FP8_DTYPES:
            return ["torch multiplies only FP8 by FP8 and NVFP4 by NVFP4"]
        if unit is None:
            return [f"{target.arch} has no FP8 matrix unit"]
        reasons = _shared_limits(problem, k_multiple=16) + unmet(
            (problem.a.dtype == problem.w.dtype == unit, f"{target.arch} multiplies only {unit}"),
            (problem.w.layout == LINEAR, "the weight was prepared for AITER; prepare it again"),
            (
                problem.out_dtype != torch.float32 or not target.fp8_sums_are_coarse,
                f"the FP8 unit of {target.arch} sums too coarsely for float32 output",
            ),
        )
        if _is_tensorwise(problem):
            return reasons
        return reasons + (_blockwise_limits if _is_blockwise(problem) else _rowwise_limits)(problem)

    def plan(self, problem: MMProblem) -> MMPlan:
        if problem.is_w4a4:
            return partial(_nvfp4, dtype=problem.out_dtype)  # type: ignore[arg-type]
        run = _tensorwise if _is_tensorwise(problem) else _blockwise if _is_blockwise(problem) else _rowwise
        return partial(run, dtype=problem.out_dtype)  # type: ignore[arg-type]


def drawbacks(problem: MMProblem, settings: Settings) -> list[str]:
    """Where ours was measured faster. On chips that we have not measured, the vendor's kernel goes first."""
    slower = problem.target.sm == 90 and problem.row_bucket <= (8 if _is_tensorwise(problem) else 64)
    return ["triton is faster at so few rows"] if slower else []
