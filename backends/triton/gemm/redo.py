"""Computing again the results of the MXFP4 weights that `hopper` could not recode as FP8 exactly."""

import torch
import triton
import triton.language as tl

from lowprec.backends.common.operands import Activations, row_stride
from lowprec.backends.triton.codecs.fp4_decode import load_fp4
from lowprec.backends.triton.codecs.numerics import decode_e4m3, narrow
from lowprec.backends.triton.gemm import mainloop
from lowprec.backends.triton.launch import Launch, wait_for_previous_kernel
from lowprec.formats import ceil_div
from lowprec.formats.layouts import FRAGMENT_COLUMNS, FRAGMENT_ROWS
from lowprec.interfaces import MMProblem

_BAND = tl.constexpr(FRAGMENT_ROWS)
_BLOCK_M = 128
_BLOCK_N = 64
# Most calls have nothing to redo, and then each program costs a little.
_PROGRAMS_PER_SM = 2


@triton.jit(do_not_specialize=["m"])
def _redo_inexact_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    inexact: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    a_stride: tl.tensor,
    a_scale_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """If any of BLOCK_N channels is in an `inexact` band, their programs share out the tokens."""
    across = tl.cdiv(n, BLOCK_N)
    channel_tile = tl.program_id(0) % across
    bands = channel_tile * (BLOCK_N // _BAND) + tl.arange(0, BLOCK_N // _BAND)
    wait_for_previous_kernel(SM)
    if tl.max(tl.load(inexact + bands, mask=bands < n // _BAND, other=0)) == 0:
        return

    first = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M
    while first < m:
        tokens = first + tl.arange(0, BLOCK_M)
        channels = channel_tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
        sums = mainloop.zero_sums(1, BLOCK_N, BLOCK_M)
        for step in range(K // BLOCK_K):
            weights = load_fp4(
                data,
                scale,
                channel_tile,
                step,
                n,
                K,
                BLOCK_N,
                BLOCK_K,
                1,
                False,
                "prepared",
                False,
                True,
                tl.bfloat16,
                SM,
            )
            inputs = decode_e4m3(
                mainloop.load_rows(a + tokens * a_stride, tokens < m, step, BLOCK_K, K, False), False, SM
            )
            sums = mainloop.add_dot(weights, narrow(inputs.to(tl.float32), tl.bfloat16).T, sums)
            mainloop.finish_step(1, SM)
        a_outer = mainloop.outer_scale(a_scale, tokens, m, a_scale_stride, False)
        w_outer = mainloop.outer_scale(None, channels, n, 0, False)
        result = mainloop.scaled_sums(sums, a_outer, w_outer, bias, channels, n)
        mainloop.store_result(result, out, n, tokens, channels, m, n)
        first += tl.num_programs(0) // across * BLOCK_M


def bind_redo(problem: MMProblem, a: Activations) -> Launch:
    """A call takes a's codes and scale, the weight's codes and scales, `inexact`, the bias and `out`."""
    across = ceil_div(problem.n, _BLOCK_N)
    return Launch(
        _redo_inexact_kernel,
        (across * max(_PROGRAMS_PER_SM * problem.target.num_sms // across, 1),),
        problem.target,
        {
            "a": torch.uint8,
            "a_scale": torch.float32,
            "data": torch.uint8,
            "scale": torch.uint8,
            **dict.fromkeys(("inexact", "bias", "out")),
        },
        a_stride=a.values.stride(0),
        a_scale_stride=row_stride(a.scale),
        m=len(a.values),
        n=problem.n,
        K=problem.k,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=FRAGMENT_COLUMNS,
    )
