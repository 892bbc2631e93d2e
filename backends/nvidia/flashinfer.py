"""The `flashinfer` backend. FlashInfer compiles each kernel with nvcc at its first use."""

import importlib
import inspect
import re
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lowprec.backends.common.contiguity import dense
from lowprec.backends.common.limits import fp4_mma_limits
from lowprec.backends.nvidia import spark
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings, forced_backend
from lowprec.errors import LowprecWarning
from lowprec.formats import FN, NVFP4_BLOCK, Format, family, part_shapes
from lowprec.formats.layouts import LAYOUTS, LINEAR, SCALE_TILE_COLUMNS, SWIZZLED
from lowprec.formats.mx import MX_BLOCK
from lowprec.formats.numerics import finite_magnitudes
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.interfaces import (
    MMPlan,
    MMProblem,
    Problem,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    ScaledMM,
    VendorKernel,
    unmet,
)
from lowprec.platform import made_current, target_of
from lowprec.tensor import QuantizedTensor, nvfp4_tensor, rearranged
from lowprec.validation import usable_or_nan

NAME = "flashinfer"
_ITS_LAYOUTS = {LINEAR: "layout_linear", SWIZZLED: "layout_128x4", "8x4": "layout_8x4"}
_MX_FUNCTIONS = {Format.MXFP4: "mm_fp4", Format.MXFP8: "mm_mxfp8"}
# Below it, `mm_mxfp8` can return NaN.
_MX_LEAST_SIDE = 128
# Older ones fold padded scales into rows of the unpadded width, and raise where that does not divide.
_PADS_COLUMNS_SINCE = (0, 6, 8)
_FORGETS_ROW_PADDING = "flashinfer forgets row padding"


def package() -> Any:
    return importlib.import_module(NAME)


def unavailable(function: str) -> list[str]:
    """Asked last, because the import takes seconds."""
    if state.is_assumed(NAME):
        return []
    try:
        library = package()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == NAME:
            return ["the flashinfer package is not installed; lowprec's flashinfer extra brings it"]
        return [f"the flashinfer package is broken ({type(error).__name__}: {error})"]
    return unmet((hasattr(library, function), f"the installed flashinfer has no {function}"))


def _is_asked_for(problem: Problem, settings: Settings) -> bool:
    return forced_backend(settings, problem.operation, problem.format) == NAME


def _after_barrier_kernel(scale: torch.Tensor) -> torch.Tensor:
    """Queue one more kernel after the one that wrote `scale`.

    FlashInfer starts its kernels while the previous one finishes. `mm_fp4`, and its quantizer before
    0.7.2, read their scale before they wait for that one.
    """
    scale.neg()
    return scale.view(1)


class _Quantize:
    def __init__(self, problem: QuantizeProblem) -> None:
        library = package()
        snapshot = state.current()
        self.function = library.nvfp4_quantize
        self.quirks = snapshot.findings.quirks
        self.device = problem.device
        self.wanted = problem.result.layout or LINEAR
        # Its own shuffle refuses ragged shapes, and it has no sm103.
        self.layout = self.wanted if self.wanted in _ITS_LAYOUTS else LINEAR
        self.fenced = spark.is_fenced(target_of(problem.device), snapshot.settings)
        self.options = {
            "sfLayout": getattr(library.SfLayout, _ITS_LAYOUTS[self.layout]),
            "enable_pdl": False if self.fenced else None,
        }
        if "nvfp4_4over6" in inspect.signature(self.function).parameters:
            # Left out, an environment variable could change the arithmetic.
            self.options["nvfp4_4over6"] = None
        version = tuple(map(int, re.findall(r"\d+", getattr(library, "__version__", ""))[:3]))
        needs_columns = self.layout != LINEAR and (0, 0, 0) < version < _PADS_COLUMNS_SINCE
        self.extra_columns = -problem.k % (SCALE_TILE_COLUMNS * NVFP4_BLOCK) if needs_columns else 0

    def _once(
        self, rows: torch.Tensor, g: torch.Tensor, extra_rows: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        padded = (
            F.pad(rows, (0, self.extra_columns, 0, extra_rows)) if extra_rows or self.extra_columns else rows
        )
        with made_current(self.device), spark.fence(self.device) if self.fenced else nullcontext():
            data, scale = self.function(padded, _after_barrier_kernel(g), **self.options)
        return data[: len(rows), : rows.shape[1] // 2].contiguous(), scale

    def __call__(self, x: torch.Tensor, given: torch.Tensor | None) -> QuantizedTensor:
        rows = dense(x).view(-1, x.shape[-1])
        g = global_scale_for(finite_magnitudes(x)) if given is None else usable_or_nan(given)
        layout = LAYOUTS[self.layout]
        data_shape, scale_shape = part_shapes(Format.NVFP4, x.shape, self.layout)
        missing_rows = -len(rows) % layout.tile_rows
        pads = _FORGETS_ROW_PADDING in self.quirks
        data, scale = self._once(rows, g, missing_rows if pads else 0)
        # Against the padded width: with 255 rows of 129 scales, 255 x 132 bytes exceed 256 x 129.
        if missing_rows and not pads and scale.numel() < scale_shape[0] * scale_shape[1]:
            self.quirks.add(_FORGETS_ROW_PADDING)
            message = (
                "This FlashInfer does not pad the rows of its scales, so its inputs are padded; upgrade it."
            )
            warnings.warn(message, LowprecWarning, stacklevel=2)
            data, scale = self._once(rows, g, missing_rows)
        q = nvfp4_tensor(data.view(data_shape), scale.view(scale_shape), g, self.layout, x.shape, x.dtype)
        return rearranged(q, self.wanted)


class _FlashInferKernel(VendorKernel):
    # So no tuning file outweighs them.
    drawbacks_are_about_speed = False

    def drawbacks(self, problem: QuantizeProblem | MMProblem, settings: Settings) -> list[str]:
        is_fenced = problem.format is Format.NVFP4 and spark.is_fenced(problem.target, settings)
        reason = "on DGX Spark its NVFP4 path needs a completion fence, which CUDA graphs cannot capture"
        return [reason] if is_fenced else []


class FlashInferQuantizer(_FlashInferKernel, Quantizer):
    """`nvfp4_quantize`. Its approximate reciprocals may move a rare code, and it does not mark NaN."""

    def why_not(self, problem: QuantizeProblem, settings: Settings) -> list[str]:
        arch = problem.target.arch
        return unmet(
            # Below Blackwell, older versions run without an error, and write nothing.
            (problem.target.has_fp4_mma, f"its quantizer needs Blackwell, not {arch}"),
            (problem.format is Format.NVFP4, "it quantizes only to nvfp4"),
            (problem.dtype.itemsize == 2, "its quantizer takes only 16-bit input"),
            (_is_asked_for(problem, settings), "a vendor's quantizer runs only if LOWPREC_BACKEND names it"),
        ) or unavailable("nvfp4_quantize")

    def plan(self, problem: QuantizeProblem) -> QuantizePlan:
        return _Quantize(problem)


def _mm_fp4(function: Any, a: QuantizedTensor, w: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    a, w = rearranged(a, SWIZZLED), rearranged(w, SWIZZLED)
    assert a.global_scale is not None and w.global_scale is not None
    alpha = (a.global_scale * w.global_scale).reciprocal()
    a_scale, w_scale = (dense(q.scale).view(torch.uint8) for q in (a, w))
    return function(
        dense(a.data),
        dense(w.data).T,
        a_scale,
        w_scale.T,
        alpha=_after_barrier_kernel(alpha),
        out_dtype=dtype,
        backend="cutlass",
    )


def _mm_mx(function: Any, a: QuantizedTensor, w: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    a, w = rearranged(a, SWIZZLED), rearranged(w, SWIZZLED)
    codes = dense(a.data), dense(w.data).T
    a_scale, w_scale = (dense(q.scale.view(torch.uint8)) for q in (a, w))
    if w.format is Format.MXFP8:
        # It takes scales of two dimensions for unswizzled ones.
        return function(*codes, a_scale.view(-1), w_scale.view(-1), out_dtype=dtype, backend="cutlass")
    # Its CUTLASS kernels are for NVFP4 alone.
    return function(
        *codes, a_scale, w_scale.T, out_dtype=dtype, block_size=MX_BLOCK, backend="cudnn", use_nvfp4=False
    )


def _mx_limits(problem: MMProblem) -> list[str]:
    sides = (problem.n, problem.k)
    return unmet(
        (problem.target.has_fp4_mma, f"its MX GEMMs need Blackwell, not {problem.target.arch}"),
        (problem.a.format is problem.w.format, "its MX GEMMs take one format on both sides"),
        (problem.out_dtype.itemsize == 2, "its MX GEMMs have 16-bit output only"),
        (not problem.batched, "its MX GEMMs are not used for batches"),
        (
            problem.n % 32 == 0 and min(sides) >= _MX_LEAST_SIDE,
            f"N must be a multiple of 32, and N and K at least {_MX_LEAST_SIDE}",
        ),
    )


def _bmm_fp8(function: Any, a: QuantizedTensor, w: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    left, right = (dense(q.data).view(-1, *q.shape[-2:]) for q in (a, w))
    out = function(left, right.mT, dense(a.scale), dense(w.scale), dtype=dtype, backend="cublas")
    return out.view(*a.shape[:-1], -1)


class FlashInferMM(_FlashInferKernel, ScaledMM):
    """`mm_fp4`, `mm_mxfp8` and `bmm_fp8`. None takes a bias, so that is added after their rounding."""

    formats = family("nvfp4", "fp8", "mx")

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        target = problem.target
        if target.vendor != "nvidia":
            return [f"its kernels are for NVIDIA GPUs, not {target.arch}"]
        if problem.format in _MX_FUNCTIONS:
            return _mx_limits(problem) or unavailable(_MX_FUNCTIONS[problem.format])
        if problem.is_w4a4:
            reasons = fp4_mma_limits(problem) + unmet(
                (not problem.batched, "it has no batched NVFP4 GEMM"),
                (problem.n % 32 == 0 and problem.k % 32 == 0, "N and K are not multiples of 32"),
            )
            return reasons or unavailable("mm_fp4")
        if not problem.is_tensorwise:
            return ["it multiplies only nvfp4, mxfp4, mxfp8 or fp8_tensor, each by itself"]
        asked_for = _is_asked_for(problem, settings)
        # It asks cuBLASLt for fast accumulation, which leaves the whole sum in the coarse accumulator.
        sums_well = not target.fp8_sums_are_coarse
        return unmet(
            (target.is_listed and target.fp8_mma_dtype, f"it has no FP8 GEMM on {target.arch}"),
            (problem.a.dtype == problem.w.dtype == FN, f"it multiplies only {FN}"),
            (problem.out_dtype.itemsize == 2, "its FP8 GEMM has 16-bit output only"),
            (problem.n % 16 == 0 and problem.k % 16 == 0, "N and K are not multiples of 16"),
            (problem.batched or asked_for, "torch has the same kernel with no build"),
            (sums_well or asked_for, f"on {target.arch} it loses accuracy as K grows"),
        ) or unavailable("bmm_fp8")

    def plan(self, problem: MMProblem) -> MMPlan:
        library = package()
        if problem.format in _MX_FUNCTIONS:
            gemm = partial(_mm_mx, getattr(library, _MX_FUNCTIONS[problem.format]))
        elif problem.is_w4a4:
            gemm = partial(_mm_fp4, library.mm_fp4)
        else:
            gemm = partial(_bmm_fp8, library.bmm_fp8)

        def run(a: Any, w: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
            with made_current(problem.device):
                out = gemm(a, w, problem.out_dtype)
            return out if bias is None else out.add_(bias)

        return run
