"""Sharing rows out between the programs of a grouped GEMM, on the device.

A schedule has a line for each tile of rows: its expert, its first row and its row count. Rows of no expert
make group E, and get zeros. Group g takes the lines from start // BLOCK_M + g, which needs no sum over the
groups before it, and leaves at most one of its lines empty.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.launch import Launch, let_next_kernel_start, wait_for_previous_kernel
from lowprec.binding import Part, meta
from lowprec.formats import next_power_of_2
from lowprec.interfaces import GroupedProblem
from lowprec.torch_shims import allocator

_LINE = tl.constexpr(4)
_LINES_AT_ONCE = tl.constexpr(128)
_SMALLEST_CHUNK = 128
_LARGEST_CHUNK = 4096
_IDS_PER_THREAD = 16
# As an expert: the offsets are bad, and the rows get NaN.
SPOILT = tl.constexpr(-1)
# As BLOCK_M: more than any group has, so that each has one line.
WHOLE_GROUPS = 2**31 - 1


@triton.jit
def expert_of(ids: tl.tensor, experts: tl.tensor) -> tl.tensor:
    return tl.where((ids >= 0) & (ids < experts), ids, experts).to(tl.int32)


@triton.jit
def rows_of_tile(
    lines: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    tile: tl.tensor,
    experts: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its row count and its rows. With no `lines`, it is the one slot of that number."""
    lanes = tl.arange(0, BLOCK_M)
    if lines is None:
        expert = expert_of(tl.load(ids + tile), experts)
        count = tl.full((), 1, tl.int32)
        rows = tile + 0 * lanes
    else:
        line = lines + tile.to(tl.int64) * _LINE
        expert = tl.load(line)
        rows = tl.load(line + 1) + lanes
        count = tl.load(line + 2)
        if order is not None:
            rows = tl.load(order + rows, mask=lanes < count, other=0)
    return expert, count, tl.where(lanes < count, rows, 0).to(tl.int64)


@triton.jit
def _write_lines(
    lines: tl.tensor, expert: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    owned = end // BLOCK_M - start // BLOCK_M + 1
    lines += (start // BLOCK_M + tl.program_id(0)).to(tl.int64) * _LINE
    done = 0
    while done < owned:
        index = done + tl.arange(0, _LINES_AT_ONCE)
        line = lines + index.to(tl.int64) * _LINE
        first = start + index * BLOCK_M
        tl.store(line, expert + 0 * index, mask=index < owned)
        tl.store(line + 1, first, mask=index < owned)
        tl.store(line + 2, tl.minimum(tl.maximum(end - first, 0), BLOCK_M), mask=index < owned)
        done += _LINES_AT_ONCE


@triton.jit(do_not_specialize=["m", "experts"])
def _schedule_offsets_kernel(
    offsets: tl.tensor,
    lines: tl.tensor,
    m: tl.tensor,
    experts: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program writes one group's lines. Each checks all the offsets, so that they agree."""
    wait_for_previous_kernel(SM)
    groups = tl.arange(0, GROUPS)
    ends = tl.load(offsets + groups, mask=groups < experts, other=m)
    starts = tl.load(offsets + groups - 1, mask=(groups > 0) & (groups <= experts), other=0)
    is_sound = tl.max((ends < starts).to(tl.int32)) == 0
    group = tl.program_id(0)
    start = tl.sum(tl.where(groups == group, starts, 0)).to(tl.int32)
    end = tl.sum(tl.where(groups == group, ends, 0)).to(tl.int32)
    start = tl.where(is_sound, start, 0)
    end = tl.where(is_sound, end, tl.where(group == experts, m, 0))
    _write_lines(lines, tl.where(is_sound, group, SPOILT), start, end, BLOCK_M)


@triton.jit
def _experts_at(ids: tl.tensor, slots: tl.tensor, m: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Past the last slot there is a group that no program has."""
    return tl.where(slots < m, expert_of(tl.load(ids + slots, mask=slots < m, other=0), experts), experts + 1)


@triton.jit(do_not_specialize=["m", "experts"])
def _sort_slots_kernel(
    ids: tl.tensor,
    lines: tl.tensor,
    order: tl.tensor,
    m: tl.tensor,
    experts: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PDL_TRIGGER: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program finds one group's place in a stable sort, and writes its lines and its part of `order`."""
    wait_for_previous_kernel(SM)
    if PDL_TRIGGER:
        let_next_kernel_start(SM)
    group = tl.program_id(0)
    before = tl.zeros((CHUNK,), tl.int32)
    first = 0
    while first < m:
        before += (_experts_at(ids, first + tl.arange(0, CHUNK), m, experts) < group).to(tl.int32)
        first += CHUNK
    start = tl.sum(before)
    end = start
    first = 0
    while first < m:
        slots = first + tl.arange(0, CHUNK)
        own = (_experts_at(ids, slots, m, experts) == group).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, slots, mask=own > 0)
        end += tl.sum(own)
        first += CHUNK
    _write_lines(lines, group, start, end, BLOCK_M)


class Schedule(NamedTuple):
    """What `rows_of_tile` reads."""

    lines: Part = None
    order: Part = None  # the slot of each sorted row. None: the rows are sorted
    ids: Part = None


class BoundSchedule(NamedTuple):
    tiles: int
    make: Callable[[torch.Tensor], Schedule]  # from contiguous offsets or ids


def _lines(problem: GroupedProblem, rows: int, block_m: int) -> tuple[int, Callable[[], torch.Tensor]]:
    tiles = rows // block_m + problem.experts + 1
    return tiles, allocator(meta((tiles, _LINE.value), torch.int32), problem.device)


def bind_offsets(problem: GroupedProblem, rows: int, block_m: int) -> BoundSchedule:
    tiles, allocate = _lines(problem, rows, block_m)
    launch = Launch(
        _schedule_offsets_kernel,
        (problem.experts + 1,),
        problem.target,
        dict.fromkeys(("offsets", "lines")),
        m=rows,
        experts=problem.experts,
        GROUPS=max(next_power_of_2(problem.experts + 1), _SMALLEST_CHUNK),
        BLOCK_M=block_m,
    )

    def make(offsets: torch.Tensor) -> Schedule:
        lines = allocate()
        launch(offsets, lines)
        return Schedule(lines)

    return BoundSchedule(tiles, make)


def bind_sort(problem: GroupedProblem, slots: int, block_m: int, pdl_trigger: bool) -> BoundSchedule:
    tiles, allocate_lines = _lines(problem, slots, block_m)
    allocate_order = allocator(meta((slots,), torch.int32), problem.device)
    chunk = min(max(problem.row_bucket, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    launch = Launch(
        _sort_slots_kernel,
        (problem.experts + 1,),
        problem.target,
        dict.fromkeys(("ids", "lines", "order")),
        m=slots,
        experts=problem.experts,
        CHUNK=chunk,
        BLOCK_M=block_m,
        PDL_TRIGGER=pdl_trigger,
        num_warps=max(chunk // _IDS_PER_THREAD // problem.target.warp_size, 1),
    )

    def make(ids: torch.Tensor) -> Schedule:
        lines = allocate_lines()
        order = allocate_order()
        launch(ids, lines, order)
        return Schedule(lines, order)

    return BoundSchedule(tiles, make)


def by_slots(slots: int) -> BoundSchedule:
    return BoundSchedule(slots, lambda ids: Schedule(ids=ids))
