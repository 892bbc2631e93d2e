"""Quantizing to the FP8 formats."""

import math

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.numerics import (
    decode_e4m3,
    divide_by_shared,
    encode_e4m3,
    encode_with_scale,
    finite_magnitude,
    fp8_scale,
    load_input,
    narrow,
    usable_or_nan,
    widen,
)
from lowprec.backends.triton.launch import (
    Launch,
    let_next_kernel_start,
    tile_columns,
    wait_for_previous_kernel,
)
from lowprec.backends.triton.quantize.amax import bind_tensor_scale
from lowprec.backends.triton.quantize.base import RowQuantizer
from lowprec.binding import BoundQuantizer, Part, meta
from lowprec.formats import FNUZ, FP8_BLOCK, Format, ceil_div, next_power_of_2
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import QuantizeProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

_TILE = 2048
_WIDEST_TILE = 16384
_MOST_THREADS = 512
_VALUES_PER_THREAD = 16
# A block is read in halves, the second twice. Holding it whole leaves too few programs on an SM.
_BLOCK_WIDTH = 64
_BLOCK_THREADS = 256


@triton.jit(do_not_specialize=["m"])
def _quantize_fp8_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    static_scale: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    K: tl.constexpr,
    UP: tl.constexpr,
    GATE: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXTENT: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    FNUZ: tl.constexpr,
    PDL_TRIGGER: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program quantizes RUNS runs of GROUP values, WIDTH columns at a time.

    EXTENT says what shares a scale. "run": each run has its own. "tensor": all have the static one.
    "block": the program's runs lie one above the other in a matrix of m rows, and have one.
    """
    wait_for_previous_kernel(SM)
    if PDL_TRIGGER:
        let_next_kernel_start(SM)
    ACROSS: tl.constexpr = (K + GROUP - 1) // GROUP
    program = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, RUNS)[:, None]
    if EXTENT == "block":
        # In 32 bits: the loads wait for these divisions.
        band = tl.program_id(0) // ACROSS
        bands = tl.cdiv(m, RUNS).to(tl.int32)
        row = (band % bands).to(tl.int64) * RUNS + lanes
        real = row < m
        row = (band // bands).to(tl.int64) * m + row
        group = tl.program_id(0) % ACROSS
        slot = program + 0 * lanes
        leads = lanes == 0
    else:
        # Dividing the program's first run in 64 bits leaves 32 for each thread.
        ahead = (program * RUNS % ACROSS).to(tl.int32) + lanes
        row = program * RUNS // ACROSS + ahead // ACROSS
        group = ahead % ACROSS
        real = row < m
        slot = program * RUNS + lanes
        leads = real
        if EXTENT == "tensor":
            leads = slot == 0
            slot = 0 * lanes
    within = tl.arange(0, WIDTH)[None, :]
    columns = group * GROUP + within
    source = x + row * row_stride + columns
    destination = data + row * K + columns
    inside = real & (within < GROUP) & (columns < K)
    values = load_input(source, inside, UP, SM, GATE)

    if static_scale is None:
        magnitudes = finite_magnitude(values, SM)
        for start in range(WIDTH, GROUP, WIDTH):
            more = load_input(
                source + start, real & (within + start < GROUP) & (columns + start < K), UP, SM, GATE
            )
            magnitudes = tl.maximum(magnitudes, finite_magnitude(more, SM))
        amax = tl.max(magnitudes) if EXTENT == "block" else tl.max(magnitudes, 1, keep_dims=True)
        s = fp8_scale(amax, FNUZ)
    elif EXTENT == "tensor":
        s = usable_or_nan(tl.load(static_scale))
    else:
        s = usable_or_nan(tl.load(static_scale + slot, mask=real, other=1.0))
    if scale is not None:
        tl.store(scale + (group.to(tl.int64) * m + row if COLUMN_MAJOR else slot), s, mask=leads)

    _store(destination, inside, values, s, static_scale is None, FNUZ, SM)
    for start in range(WIDTH, GROUP, WIDTH):
        rest = real & (within + start < GROUP) & (columns + start < K)
        more = load_input(source + start, rest, UP, SM, GATE)
        _store(destination + start, rest, more, s, static_scale is None, FNUZ, SM)


@triton.jit
def _store(
    to: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    s: tl.tensor,
    DIVIDE: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    if DIVIDE:
        codes = encode_e4m3(divide_by_shared(widen(values), s), FNUZ, SM)
    else:
        codes = encode_with_scale(values, s, FNUZ, SM)
    if to.dtype.element_ty == tl.uint8:
        tl.store(to, codes, mask=mask)
    else:
        tl.store(to, narrow(decode_e4m3(codes, FNUZ, SM).to(tl.float32), to.dtype.element_ty), mask=mask)


class Fp8Quantizer(RowQuantizer):
    def __init__(
        self, problem: QuantizeProblem, pdl_trigger: bool = False, widened_to: torch.dtype | None = None
    ) -> None:
        """With `pdl_trigger`, on Hopper, the next kernel gets ready while this one runs.

        With `widened_to`, the codes' values are stored in that type, for a GEMM on 16-bit tensor cores.
        """
        super().__init__(problem)
        self._widened_to = widened_to
        self._pdl_trigger = pdl_trigger or problem.gated
        self._extent = {None: "tensor", 1: "run", FP8_BLOCK: "block"}[problem.result.spec.block_rows]
        self._column_major = problem.prefers_column_major and problem.format is Format.FP8_GROUP

    def _result(self, x: torch.Tensor, m: int) -> QuantizedTensor:
        format, dtype, _, group_size = self.problem.result
        assert format is not None
        shape = (*x.shape[:-1], self.problem.k)
        scale = meta(format.spec.scale_shape(shape, group_size), torch.float32)
        if self._column_major:
            scale = scale.view(-1, m).t().view(scale.shape)
        data = meta(shape, self._widened_to or dtype)
        return QuantizedTensor(data, scale, None, format, LINEAR, group_size, x.dtype)

    def _launch(self, x: torch.Tensor, rows: torch.Tensor, result: QuantizedTensor) -> Launch:
        k = self.problem.k
        group = tile_columns(k, _TILE) if self._extent == "tensor" else min(result.group_size or k, k)
        if self._extent == "block":
            width = min(next_power_of_2(group), _BLOCK_WIDTH)
            runs = FP8_BLOCK
            # Blackwell's ptxas spills at 32 values a thread.
            most_threads = _MOST_THREADS if self.problem.target.chip.mma == "tcgen05" else _BLOCK_THREADS
            m = math.prod(x.shape[-2:-1])
            programs = result.scale.numel()
        else:
            width = min(next_power_of_2(group), _WIDEST_TILE)
            runs = max(_TILE // width, 1)
            most_threads = _MOST_THREADS
            m = len(rows)
            programs = ceil_div(m * ceil_div(k, group), runs)
        threads = min(runs * width // _VALUES_PER_THREAD, most_threads)
        return Launch(
            _quantize_fp8_kernel,
            (programs,),
            self.problem.target,
            {"x": None, "data": self._widened_to or torch.uint8, "scale": None, "static_scale": None},
            m=m,
            row_stride=rows.stride(0),
            K=k,
            UP=k if self.problem.gated else None,
            GATE=self.problem.activation,
            GROUP=group,
            RUNS=runs,
            WIDTH=width,
            EXTENT=self._extent,
            COLUMN_MAJOR=self._column_major,
            FNUZ=self.problem.result.dtype == FNUZ,
            PDL_TRIGGER=self._pdl_trigger,
            num_warps=max(threads // self.problem.target.warp_size, 1),
            enable_fp_fusion=False,
        )

    def bind_readable(self, x: torch.Tensor, static_scale: Part) -> BoundQuantizer:
        rows = as_rows(x)
        result = self._result(x, len(rows))
        quantize = self._launch(x, rows, result)
        allocate_data = allocator(result.data, self.problem.device)
        allocate_scale = allocator(result.scale, self.problem.device)
        needs_amax = static_scale is None and self._extent == "tensor"
        find_scale = bind_tensor_scale(rows, self.problem, (1,)) if needs_amax else None

        def run(x: torch.Tensor, static_scale: Part) -> tuple[torch.Tensor, torch.Tensor, None]:
            data = allocate_data()
            if find_scale is None:
                scale = allocate_scale()
                quantize(x, data, scale, static_scale)
            else:
                scale = find_scale(x)
                quantize(x, data, None, scale)
            return data, scale, None

        return BoundQuantizer(run, result)
