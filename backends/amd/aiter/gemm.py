"""AITER's GEMMs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lowprec.backends.amd.aiter import mxfp4
from lowprec.backends.amd.aiter import package as aiter
from lowprec.backends.common.contiguity import aligned_rows, dense, row_scales
from lowprec.envconfig.settings import Settings, forced_backend
from lowprec.formats import FP8_BLOCK, Format, family
from lowprec.formats.layouts import AITER_TILES, LINEAR
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem, ScaledMM, VendorKernel, unmet
from lowprec.platform import Target, made_current
from lowprec.tensor import QuantizedTensor, rearranged

_BATCHED = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
_BATCHED_GROUP_SIZES = (32, 64, 128)


def _takes_tiles(n: int, k: int) -> bool:
    """The kernels for a shuffled weight take whole tiles only, and short rows get wider ones."""
    return n % 128 == 0 and k % 128 == 0 if k >= 512 else n % 256 == 0 and k % 64 == 0 and k >= 192


def _entry_point(problem: MMProblem) -> tuple[str, str]:
    if problem.batched:
        return _BATCHED, f"aiter.ops.triton.{_BATCHED}"
    if problem.format is Format.FP8_BLOCK:
        return "gemm_a8w8_blockscale", aiter.NAME
    return "gemm_a8w8_bpreshuffle" if problem.w.layout == AITER_TILES else "gemm_a8w8", aiter.NAME


def _batched_limits(problem: MMProblem) -> list[str]:
    if problem.quantize is None:
        return ["its batched GEMM quantizes the input itself, in linear(..., activations='fp8_group')"]
    return unmet(
        (problem.quantize.dtype.itemsize == 2, "its batched GEMM takes only 16-bit input"),
        (problem.a.group_size in _BATCHED_GROUP_SIZES, f"its group sizes are {_BATCHED_GROUP_SIZES}"),
        # It reads the first scale and no other, whatever it is given.
        (problem.format is Format.FP8_TENSOR, "its batched GEMM takes one weight scale for all batches"),
    )


def _matrix_limits(problem: MMProblem) -> list[str]:
    a = problem.a
    n = problem.n
    k = problem.k
    if problem.format is Format.FP8_BLOCK:
        return unmet(
            (a.group_size == FP8_BLOCK, "its block GEMM takes activations in groups of 128"),
            (n % 16 == 0 and k % FP8_BLOCK == 0, "N must be a multiple of 16 and K of 128"),
        )
    return unmet(
        (not a.group_size and not problem.w.group_size, "its group scales are 1x128 by 128x128"),
        (n % 16 == 0 and k % 16 == 0, "N and K are not multiples of 16"),
        (
            problem.w.layout != AITER_TILES or problem.target.arch in aiter.MFMA_CHIPS,
            f"its GEMM for a shuffled weight is not used on {problem.target.arch}",
        ),
    )


def _padding_limits(problem: MMProblem) -> list[str]:
    """Asked last, because `prepare` pads a weight only where AITER could not run for another reason."""
    # This kernel takes K for the row stride, so it would misread a padded weight.
    needs_dense = not problem.batched and problem.format is not Format.FP8_BLOCK
    return (
        ["the weight's rows are padded; prepare it again"] if needs_dense and problem.weight_is_padded else []
    )


def _tuning_limits(problem: MMProblem, settings: Settings) -> list[str]:
    """AITER picks a kernel for each shape from its own tables, so any of them may be the one that runs."""
    is_forced = forced_backend(settings, problem.operation, problem.format) == aiter.NAME
    needs_bfloat16 = problem.target.arch == "gfx950" and problem.w.layout == AITER_TILES
    return unmet(
        (
            problem.format is not Format.FP8_BLOCK or is_forced,
            "its block GEMM may sum with atomics, so it runs only if LOWPREC_BACKEND names it",
        ),
        (
            not needs_bfloat16 or problem.out_dtype == torch.bfloat16,
            "on gfx950 some of its kernels for a shuffled weight have bfloat16 output only",
        ),
    )


def _batched(
    function: Any,
    problem: MMProblem,
    x: torch.Tensor,
    given: None,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    # The kernel assumes that no stride is 0, and rounds the sum to the bias's type.
    x, weights = (part.contiguous() if 0 in part.stride() else part for part in (x, w.data))
    bias = None if bias is None else dense(bias.float().expand(len(x), 1, problem.n))
    with made_current(x.device):
        function(x, weights, w.scale, group_size=problem.a.group_size, bias=bias, dtype=out.dtype, YQ=out)


def _matrix(
    function: Any, problem: MMProblem, a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None
) -> torch.Tensor:
    options: dict[str, Any] = {"dtype": problem.out_dtype}
    if problem.format is Format.FP8_BLOCK:
        operands = dense(a.data), aligned_rows(w.data), dense(a.scale), dense(w.scale)
    else:
        # It reads M and N scales, however many there are.
        operands = dense(a.data), dense(w.data), row_scales(a)[:, None], row_scales(w)[:, None]
        if problem.w.layout != AITER_TILES:
            # A split K would be added up by atomics, in any order.
            options["splitK"] = 0
            if bias is not None and bias.dtype == problem.out_dtype:
                options["bias"] = dense(bias)
                bias = None
    with made_current(a.device):
        out = function(*operands, **options)
    return out if bias is None else out.add_(bias)


class AiterMM(VendorKernel, ScaledMM):
    """FP8 by FP8 in the chip's own type, and MXFP4 by MXFP4.

    Where a kernel takes no bias, that is added after its rounding.
    """

    formats = family("nvfp4", "fp8", "mx")

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        target = problem.target
        flag = aiter.FP8BMM if problem.batched else aiter.LINEAR
        reasons = aiter.wrong_chip(target, aiter.CHIPS) + aiter.switched_off(settings, flag)
        if reasons := reasons or aiter.not_installed():
            return reasons
        if "mx" in (problem.a.family, problem.w.family):
            return mxfp4.limits(problem)
        reasons = (_batched_limits if problem.batched else _matrix_limits)(problem) + unmet(
            (
                problem.a.dtype == problem.w.dtype == target.fp8_mma_dtype,
                f"it multiplies only {target.fp8_mma_dtype}",
            ),
            (problem.out_dtype.itemsize == 2, "its GEMMs have 16-bit output only"),
        )
        return (
            reasons
            or _tuning_limits(problem, settings)
            or aiter.unavailable(*_entry_point(problem))
            or _padding_limits(problem)
        )

    def fuses_quantize(self, problem: MMProblem) -> bool:
        """The batched GEMM takes floats, and quantizes them by groups."""
        quantize = problem.quantize
        return (
            problem.batched
            and quantize is not None
            and quantize.format is Format.FP8_GROUP
            and not quantize.static
        )

    def prepared_weight(
        self, w: QuantizedTensor, target: Target, would_win: Callable[[str], bool]
    ) -> QuantizedTensor | None:
        """Only its own kernels read the tiles well, and they would misread padded rows."""
        if target.vendor != "amd" or len(w.shape) != 2 or w.group_size is not None:
            return None
        if w.format is Format.FP8_TOKEN and _takes_tiles(*w.shape) and would_win(AITER_TILES):
            return rearranged(w, AITER_TILES)
        if not would_win(LINEAR):
            return None
        linear = rearranged(w, LINEAR)
        return linear if linear.data.is_contiguous() else replace(linear, data=linear.data.contiguous())

    def plan(self, problem: MMProblem) -> MMPlan | FusedPlan:
        if problem.w.family == "mx":
            return partial(mxfp4.multiply, aiter.function(*mxfp4.ENTRY_POINT), problem)
        return partial(
            _batched if problem.batched else _matrix, aiter.function(*_entry_point(problem)), problem
        )
