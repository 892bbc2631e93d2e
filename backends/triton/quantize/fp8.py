"""Quantizing to the FP8 formats."""

import math

import torch
import triton
import triton.language as tl

from lowprec.backends.common.contiguity import as_rows
from lowprec.backends.triton.codecs.numerics import (
    divide_by_shared,
    encode_e4m3,
    encode_with_scale,
    finite_magnitude,
    fp8_scale,
    load_input,
    usable_or_nan,
    widen,
)
from lowprec.backends.triton.launch import launch, tile_columns, wait_for_previous_kernel
from lowprec.backends.triton.quantize.amax import tensor_scale
from lowprec.formats import FNUZ, FP8_BLOCK, Format, ceil_div, next_power_of_2, scale_shape
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import QuantizePlan, QuantizeProblem
from lowprec.tensor import QuantizedTensor

_TILE = 2048
_WIDEST_TILE = 16384
_MOST_THREADS = 512
_VALUES_PER_THREAD = 16
# A block is read in halves, the second twice. Holding it whole leaves too few programs on a processor.
_BLOCK_WIDTH, _BLOCK_THREADS = 64, 256


@triton.jit(do_not_specialize=["m"])
def _quantize_fp8_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    given: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    K: tl.constexpr,
    UP: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXTENT: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    FNUZ: tl.constexpr,
    RELEASES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program quantizes RUNS runs of GROUP values, WIDTH columns at a time.

    EXTENT says what shares a scale. "run": each run has its own. "tensor": all have the given one.
    "block": the program's runs lie one above the other in a matrix of m rows, and have one.
    """
    wait_for_previous_kernel(SM)
    if RELEASES and SM:
        tl.extra.cuda.gdc_launch_dependents()
    ACROSS: tl.constexpr = (K + GROUP - 1) // GROUP
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS)[:, None]
    if EXTENT == "block":
        # In 32 bits: the loads wait for these divisions.
        band, bands = tl.program_id(0) // ACROSS, tl.cdiv(m, RUNS).to(tl.int32)
        row = (band % bands).to(tl.int64) * RUNS + lanes
        real, row, group = row < m, (band // bands).to(tl.int64) * m + row, tl.program_id(0) % ACROSS
        slot, leads = program + 0 * lanes, lanes == 0
    else:
        # Dividing the program's first run in 64 bits leaves 32 for each thread.
        ahead = (program * RUNS % ACROSS).to(tl.int32) + lanes
        row, group = program * RUNS // ACROSS + ahead // ACROSS, ahead % ACROSS
        real = row < m
        slot, leads = program * RUNS + lanes, real
        if EXTENT == "tensor":
            slot, leads = 0 * lanes, slot == 0
    within = tl.arange(0, WIDTH)[None, :]
    columns = group * GROUP + within
    source, destination = x + row * row_stride + columns, data + row * K + columns
    inside = real & (within < GROUP) & (columns < K)
    values = load_input(source, inside, UP, SM)

    if given is None:
        magnitudes = finite_magnitude(values, SM)
        for start in range(WIDTH, GROUP, WIDTH):
            more = load_input(source + start, real & (within + start < GROUP) & (columns + start < K), UP, SM)
            magnitudes = tl.maximum(magnitudes, finite_magnitude(more, SM))
        amax = tl.max(magnitudes) if EXTENT == "block" else tl.max(magnitudes, 1, keep_dims=True)
        s = fp8_scale(amax, FNUZ)
    elif EXTENT == "tensor":
        s = usable_or_nan(tl.load(given))
    else:
        s = usable_or_nan(tl.load(given + slot, mask=real, other=1.0))
    if scale is not None:
        tl.store(scale + (group.to(tl.int64) * m + row if COLUMN_MAJOR else slot), s, mask=leads)

    tl.store(destination, _encode(values, s, given is None, FNUZ, SM), mask=inside)
    for start in range(WIDTH, GROUP, WIDTH):
        rest = real & (within + start < GROUP) & (columns + start < K)
        more = load_input(source + start, rest, UP, SM)
        tl.store(destination + start, _encode(more, s, given is None, FNUZ, SM), mask=rest)


@triton.jit
def _encode(
    values: tl.tensor, s: tl.tensor, DIVIDE: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr
) -> tl.tensor:
    if DIVIDE:
        codes = encode_e4m3(divide_by_shared(widen(values), s), FNUZ, SM)
    else:
        codes = encode_with_scale(values, s, FNUZ, SM)
    return codes


def plan(problem: QuantizeProblem, releases: bool = False) -> QuantizePlan:
    """With `releases`, on Hopper, the next kernel gets ready while this one runs."""
    k, target, (format, dtype, _, group_size) = problem.k, problem.target, problem.result
    assert format is not None
    extent = {Format.FP8_TENSOR: "tensor", Format.FP8_BLOCK: "block"}.get(format, "run")
    group = tile_columns(k, _TILE) if extent == "tensor" else min(group_size or k, k)
    widest, threads = (_BLOCK_WIDTH, _BLOCK_THREADS) if extent == "block" else (_WIDEST_TILE, _MOST_THREADS)
    width = min(next_power_of_2(group), widest)
    runs = FP8_BLOCK if extent == "block" else max(_TILE // width, 1)
    warps = max(min(runs * width // _VALUES_PER_THREAD, threads) // target.warp_size, 1)
    column_major = problem.prefers_column_major and format is Format.FP8_GROUP

    def run(x: torch.Tensor, given: torch.Tensor | None) -> QuantizedTensor:
        rows, shape = as_rows(x), (*x.shape[:-1], k)
        data = x.new_empty(shape, dtype=torch.uint8)
        if given is None and extent == "tensor":
            scale = given = tensor_scale(rows, problem)
            written = None
        else:
            scale = written = x.new_empty(scale_shape(format, shape, group_size), dtype=torch.float32)
        if extent == "block":
            m, programs = math.prod(x.shape[-2:-1]), scale.numel()
        else:
            m, programs = len(rows), ceil_div(len(rows) * ceil_div(k, group), runs)
        launch(
            _quantize_fp8_kernel,
            (programs,),
            target,
            *(rows, data, written, None if given is None else given.contiguous(), m, rows.stride(0)),
            *(k, k if problem.gated else None, group, runs, width, extent, column_major, dtype == FNUZ),
            RELEASES=releases,
            num_warps=warps,
            enable_fp_fusion=False,
        )
        if column_major:
            scale = scale.view(-1, len(rows)).t().view(scale.shape)
        return QuantizedTensor(data.view(dtype), scale, None, format, LINEAR, group_size, x.dtype)

    return run
