"""An RMS norm, with the quantize after it in the same kernel wherever a row can find its own scales."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.numerics import (
    encode_with_scale,
    finite_magnitude,
    narrow,
    quantize_by_amax,
    sm_of,
    usable_or_nan,
    widen,
    widen_by_pairs,
)
from lowprec.backends.triton.codecs.nvfp4_encode import halves, side_by_side
from lowprec.backends.triton.launch import (
    Launch,
    let_next_kernel_start,
    prefetch_to_l2,
    wait_for_previous_kernel,
)
from lowprec.backends.triton.quantize import mx, nvfp4
from lowprec.backends.triton.quantize.planning import quantizer_for
from lowprec.binding import BindableNorm, Part, meta, parts_of
from lowprec.formats import FNUZ, next_power_of_2
from lowprec.formats.mx import rule_offset
from lowprec.interfaces import NormProblem, QuantizeProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

# A tile of scales is four blocks wide.
_NARROWEST = 128
_VALUES_PER_THREAD = 16
_MOST_THREADS = 1024
# With an SM to itself, a row is done sooner by more threads.
_FEWEST_VALUES_PER_THREAD = 8
# Each thread works out the row's factor in float64. With rows enough, Hopper spreads that over more values.
_MOST_VALUES_PER_THREAD = 64
_VALUES_TO_FILL_AN_SM = 2**15
# About those of the programs that run at once.
_VALUES_PREFETCHED = 400 * 8192


@triton.jit
def _store_fp8(
    values: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    static_scale: tl.tensor,
    row: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Under the tensor's static scale, or else under one for each GROUP values."""
    WIDTH: tl.constexpr = values.shape[0]
    if static_scale is None:
        GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
        grouped = widen_by_pairs(values, SM).reshape(WIDTH // GROUP, GROUP)
        amax = tl.max(finite_magnitude(grouped, SM), 1, keep_dims=True)
        codes, scales = quantize_by_amax(grouped, amax, FNUZ, SM)
        groups = tl.arange(0, WIDTH // GROUP)[:, None]
        tl.store(scale + row * GROUPS + groups, scales, mask=groups < GROUPS)
        codes = codes.reshape(WIDTH)
    else:
        given = usable_or_nan(tl.load(static_scale))
        tl.store(scale, given, mask=row == 0)
        codes = encode_with_scale(values, given, FNUZ, SM)
    columns = tl.arange(0, WIDTH)
    tl.store(data + row * K + columns, codes, mask=columns < K)


@triton.jit
def _store_blocks(
    values: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    static_scale: tl.tensor,
    global_scale: tl.tensor,
    row: tl.tensor,
    m: tl.tensor,
    rule: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCKS: tl.constexpr,
    FAMILY: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    HAS_FP4_CVT: tl.constexpr,
    SEARCHES: tl.constexpr,
    BY_BLOCKS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """COUNT blocks of MX or NVFP4, from the block FIRST of a row that has BLOCKS."""
    # Narrow stores, as in the NVFP4 quantizer.
    blocks = FIRST + tl.max_contiguous(tl.arange(0, COUNT), 1)
    rows = row + 0 * blocks
    padded_m = tl.num_programs(0)
    real, in_data, in_scales = nvfp4.block_masks(rows, blocks, m, padded_m, BLOCKS, COUNT, LAYOUT)
    if FAMILY == "mx":
        mx.store_blocks(
            values.reshape(COUNT, values.shape[0] // COUNT),
            data,
            scale,
            rows,
            blocks,
            real[:, None],
            padded_m,
            rule,
            BLOCKS,
            LAYOUT,
            BITS,
            HAS_FP4_CVT,
            SEARCHES,
            SM,
            BY_HALVES=BY_BLOCKS,
        )
    else:
        low, high = halves(values)
        g = tl.load(static_scale)
        if FIRST == 0:
            tl.store(global_scale, usable_or_nan(g), mask=row == 0)
        nvfp4.store_blocks(
            low,
            high,
            g,
            data,
            scale,
            rows,
            blocks,
            real,
            in_data,
            in_scales,
            BLOCKS,
            LAYOUT,
            HAS_FP4_CVT,
            SEARCHES,
            SM,
        )


@triton.jit
def _load_row(
    row: tl.tensor, end: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, BY_BLOCKS: tl.constexpr
) -> tl.tensor:
    """Zeros from `end` on. BY_BLOCKS keeps each 16 values in one thread, where 4-bit codes are packed."""
    if BY_BLOCKS:
        columns = FIRST + 16 * tl.arange(0, WIDTH // 16)[:, None] + tl.arange(0, 8)[None, :]
        values = side_by_side(
            tl.load(row + columns, mask=columns < end, other=0.0),
            tl.load(row + columns + 8, mask=columns + 8 < end, other=0.0),
        ).reshape(WIDTH)
    else:
        columns = FIRST + tl.arange(0, WIDTH)
        values = tl.load(row + columns, mask=columns < end, other=0.0)
    return values


@triton.jit
def _as_float64(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """By way of float32, the compiler would keep those for later: half as many registers again."""
    if SM == 90 and x.dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f64.bf16 $0, a; cvt.f64.bf16 $1, b; }",
            "=d,=d,r",
            [x],
            tl.float64,
            is_pure=True,
            pack=2,
        )
    else:
        wide = widen(x).to(tl.float64)
    return wide


@triton.jit
def _squares(values: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """In float64, the order of their sum does not show. Sums of eight keep each thread's chain short."""
    wide = _as_float64(values, SM)
    return tl.sum((wide * wide).reshape(values.shape[0] // 8, 8), 1)


@triton.jit(do_not_specialize=["m", "rule"])
def _norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    static_scale: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    global_scale: tl.tensor,
    summed: tl.tensor,
    m: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    rule: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    FAMILY: tl.constexpr,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    FNUZ: tl.constexpr,
    HAS_FP4_CVT: tl.constexpr,
    SEARCHES: tl.constexpr,
    BY_BLOCKS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL_TRIGGER: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program normalizes one row, or writes one row of padding. With no FAMILY, `data` gets floats.

    The row is a piece of WIDTH columns, and one of TAIL if that is not 0.
    """
    wait_for_previous_kernel(SM)
    if PDL_TRIGGER:
        let_next_kernel_start(SM)
    row = tl.program_id(0).to(tl.int64)
    if AHEAD and SM:
        # A program spends most of its life on arithmetic, with no load in flight.
        ahead = tl.minimum(row + AHEAD, m - 1)
        prefetch_to_l2(x + ahead * x_stride, 2 * K)
        if residual is not None:
            prefetch_to_l2(residual + ahead * residual_stride, 2 * K)
    end = (row < m).to(tl.int32) * K
    pieces = ()  # type: tuple[tl.tensor, ...]
    for piece in tl.static_range(2 if TAIL else 1):
        values = _load_row(x + row * x_stride, end, piece * WIDTH, TAIL if piece else WIDTH, BY_BLOCKS)
        # The weights arrive during the sum. But a thread that packs 4-bit codes has no registers to spare.
        if not BY_BLOCKS:
            weights = _load_row(weight, K, 0, WIDTH, BY_BLOCKS)
        if residual is not None:
            added = _load_row(
                residual + row * residual_stride, end, piece * WIDTH, values.shape[0], BY_BLOCKS
            )
            values = narrow(widen(values) + widen(added), values.dtype)
            columns = piece * WIDTH + tl.arange(0, values.shape[0])
            tl.store(summed + row * K + columns, values, mask=(columns < K) & (row < m))
        pieces += (values,)
    squares = _squares(pieces[0], SM)
    if TAIL:
        squares = tl.sum(squares.reshape(WIDTH // TAIL, TAIL // 8), 0) + _squares(pieces[1], SM)
    squares = tl.sum(squares)
    mean = squares * (1 / K) if K == WIDTH else squares / K
    factor = (1.0 / tl.sqrt(mean + tl.cast(eps, tl.float32).to(tl.float64))).to(tl.float32)

    for piece in tl.static_range(2 if TAIL else 1):
        values = narrow(widen(pieces[piece]) * factor, x.dtype.element_ty)
        if BY_BLOCKS:
            weights = _load_row(weight, K, piece * WIDTH, values.shape[0], BY_BLOCKS)
        if SM >= 90 and weights.dtype == values.dtype:
            # This rounds once too, and multiplies two at a time.
            values *= weights
        else:
            values = narrow(widen(values) * widen(weights), values.dtype)
        columns = piece * WIDTH + tl.arange(0, values.shape[0])
        inside = (columns < K) & (row < m)
        if WIDTH + piece * TAIL > K or LAYOUT != "linear":
            values = tl.where(inside, values, 0.0)

        if FAMILY is None:
            tl.store(data + row * K + columns, values, mask=inside)
        elif FAMILY == "fp8":
            _store_fp8(values, data, scale, static_scale, row, K, GROUP, FNUZ, SM)
        else:
            _store_blocks(
                values,
                data,
                scale,
                static_scale,
                global_scale,
                row,
                m,
                rule,
                piece * WIDTH // GROUP,
                (TAIL if piece else WIDTH) // GROUP,
                K // GROUP,
                FAMILY,
                LAYOUT,
                BITS,
                HAS_FP4_CVT,
                SEARCHES,
                BY_BLOCKS,
                SM,
            )


def _is_fusable(problem: QuantizeProblem) -> bool:
    spec = problem.result.spec
    if spec.has_tensor_scale:
        return problem.static
    group = problem.result.group_size or 1
    return spec.block_rows == 1 and not problem.static and group == next_power_of_2(group)


def _pieces(k: int, width: int) -> tuple[int, int]:
    """Two powers of two that cover a row with less padding than `width`, or else that and 0."""
    half = width // 2
    # Each thread has at least one run of the tail.
    shortest = max(half * _VALUES_PER_THREAD // _MOST_VALUES_PER_THREAD, _NARROWEST)
    tail = next_power_of_2(max(k - half, shortest))
    return (half, tail) if tail < half else (width, 0)


def _has_aligned_rows(*tensors: Part) -> bool:
    matrices = (as_rows(each) for each in tensors if each is not None)
    return not any(
        (each.data_ptr() | (each.stride(0) | each.shape[1]) * each.itemsize) % 16 for each in matrices
    )


class FusedNorm(BindableNorm):
    def __init__(self, problem: NormProblem) -> None:
        self._problem = problem.quantize

    def readable(
        self, x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part
    ) -> tuple[torch.Tensor, torch.Tensor, Part, Part]:
        return (
            as_rows(x).view(x.shape),
            weight.contiguous(),
            None if residual is None else as_rows(residual).view(x.shape),
            None if static_scale is None else static_scale.contiguous(),
        )

    def _launch(
        self, x: torch.Tensor, residual: Part, eps: float, result: QuantizedTensor | None, feeds_gemm: bool
    ) -> Launch:
        problem = self._problem
        spec = problem.result.spec
        rows = as_rows(x)
        width = max(next_power_of_2(problem.k), _NARROWEST)
        has_byte_scales = result is not None and spec.needs_whole_blocks
        programs = (
            result.scale.numel() // result.scale.shape[-1]
            if result is not None and has_byte_scales
            else len(rows)
        )
        fills_chip = programs * width >= _VALUES_TO_FILL_AN_SM * problem.target.num_sms
        is_wide = fills_chip and problem.target.sm == 90 and x.itemsize == 2 and not problem.searches
        values_a_thread = _MOST_VALUES_PER_THREAD if is_wide else _VALUES_PER_THREAD
        if programs <= problem.target.num_sms and problem.target.sm == 90 and spec.family == "fp8":
            values_a_thread = _FEWEST_VALUES_PER_THREAD
        by_blocks = is_wide and result is not None and spec.values_per_byte > 1
        # These are nearly bound by arithmetic, which padding takes too.
        width, tail = _pieces(problem.k, width) if by_blocks else (width, 0)
        return Launch(
            _norm_kernel,
            (programs,),
            problem.target,
            {
                **dict.fromkeys(("x", "weight", "residual", "static_scale")),
                "data": None if result is None else torch.uint8,
                "scale": torch.uint8 if has_byte_scales else None,
                **dict.fromkeys(("global_scale", "summed")),
            },
            m=len(rows),
            x_stride=rows.stride(0),
            residual_stride=0 if residual is None else as_rows(residual).stride(0),
            eps=eps,
            rule=rule_offset(spec, problem.scale_rule) if spec.scale_rule else 0,
            K=problem.k,
            WIDTH=width,
            TAIL=tail,
            FAMILY=None if result is None else spec.family,
            GROUP=min(problem.result.group_size or width, width),
            LAYOUT=problem.result.layout,
            BITS=spec.element.bits,
            FNUZ=problem.result.dtype == FNUZ,
            HAS_FP4_CVT=bool(sm_of(problem.target)) and problem.target.has_fp4_mma,
            SEARCHES=problem.searches,
            BY_BLOCKS=by_blocks,
            AHEAD=_VALUES_PREFETCHED // (width + tail) if is_wide and _has_aligned_rows(x, residual) else 0,
            PDL_TRIGGER=feeds_gemm and spec.family == "fp8",
            num_warps=max(min(width // values_a_thread, _MOST_THREADS) // problem.target.warp_size, 1),
            # Then the only products that the compiler adds are the squares, which are exact.
            enable_fp_fusion=spec.family == "fp8" or is_wide,
        )

    def bind_floats(
        self, x: torch.Tensor, residual: Part, eps: float, feeds_gemm: bool = True
    ) -> Callable[..., tuple[torch.Tensor, Part]]:
        normalize = self._launch(x, residual, eps, None, feeds_gemm)
        allocate = allocator(meta(x.shape, x.dtype), x.device)

        def run(x: torch.Tensor, weight: torch.Tensor, residual: Part) -> tuple[torch.Tensor, Part]:
            normalized, summed = allocate(), None if residual is None else allocate()
            normalize(x, weight, residual, None, normalized, None, None, summed)
            return normalized, summed

        return run

    def bind_readable(
        self, x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part, eps: float
    ) -> tuple[Callable[..., tuple[Any, ...]], QuantizedTensor]:
        floats = meta(x.shape, x.dtype)
        quantize, result = quantizer_for(self._problem).bind_readable(floats, static_scale)
        if not _is_fusable(self._problem):
            to_floats = self.bind_floats(x, residual, eps, feeds_gemm=False)

            def in_two_kernels(
                x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part
            ) -> tuple[Any, ...]:
                normalized, summed = to_floats(x, weight, residual)
                return *quantize(normalized, static_scale), summed

            return in_two_kernels, result
        normalize = self._launch(x, residual, eps, result, feeds_gemm=True)
        allocate_sum = allocator(floats, x.device)
        allocators = [part if part is None else allocator(part, x.device) for part in parts_of(result)]

        def run(x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part) -> tuple[Any, ...]:
            summed = None if residual is None else allocate_sum()
            parts = [allocate and allocate() for allocate in allocators]
            normalize(x, weight, residual, static_scale, *parts, summed)
            return *parts, summed

        return run, result
