"""The gate of `gated_linear` as a kernel of its own, after a GEMM that has no epilogue for it."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import load_input
from lowprec.backends.triton.launch import (
    Launch,
    tile_columns,
    wait_for_previous_kernel,
)
from lowprec.binding import BindableGemm, BoundGemm, GemmOperands, Part, bind_gemm, meta
from lowprec.formats import ceil_div
from lowprec.formats.layouts import FRAGMENT_ROWS, PREPARED
from lowprec.interfaces import MMProblem
from lowprec.torch_shims import allocator

_WIDEST_TILE = 1024


def can_pair_rows(problem: MMProblem) -> bool:
    """Whether a tile can take whole bands from the gate and from up, and so end in the gate."""
    return problem.w.layout == PREPARED and problem.out_columns % FRAGMENT_ROWS == 0


@triton.jit
def _gate_kernel(
    x: tl.tensor, out: tl.tensor, N: tl.constexpr, COLUMNS: tl.constexpr, GATE: tl.constexpr, SM: tl.constexpr
) -> None:
    """One program makes COLUMNS results of one row."""
    wait_for_previous_kernel(SM)
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    values = load_input(x + 2 * row * N + columns, columns < N, N, SM, GATE)
    tl.store(out + row * N + columns, values, mask=columns < N)


class ThenGate(BindableGemm):
    def __init__(self, problem: MMProblem, gemm: Any) -> None:
        """`gemm` is the plan of the problem without its gate."""
        self._problem = problem
        self._gemm = gemm

    def readable(self, operands: GemmOperands) -> GemmOperands:
        return operands

    def bind_readable(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm:
        problem = self._problem
        n = problem.out_columns
        multiply = bind_gemm(self._gemm, operands, (*shape[:-1], problem.n))
        allocate = allocator(meta((*shape[:-1], n), problem.out_dtype), problem.device)
        columns = tile_columns(n, _WIDEST_TILE)
        gate = Launch(
            _gate_kernel,
            (operands.a.shape[0] * ceil_div(n, columns),),
            problem.target,
            dict.fromkeys(("x", "out")),
            N=n,
            COLUMNS=columns,
            GATE=problem.gate,
        )

        def run(*tensors: Part) -> torch.Tensor:
            out = allocate()
            gate(multiply(*tensors), out)
            return out

        return run
