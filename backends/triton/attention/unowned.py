"""The results of the tokens that belong to no sequence, and so to no tile."""

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.attention.launches import KernelCall
from lowprec.backends.triton.launch import wait_for_previous_kernel
from lowprec.platform import Target

_BLOCK = tl.constexpr(1024)


@triton.jit
def _fill(values: tl.tensor, start: tl.tensor, end: tl.tensor, VALUE: tl.constexpr) -> None:
    first = start + tl.program_id(0) * _BLOCK
    while first < end:
        places = first + tl.arange(0, _BLOCK)
        tl.store(values + places, VALUE, mask=places < end)
        first += tl.num_programs(0) * _BLOCK


@triton.jit(do_not_specialize=["sequences", "tokens"])
def _clear_kernel(
    starts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """The programs clear the tokens before the first sequence and past the last.

    Starts that descend can leave a token to no tile anywhere, so then they clear all.
    """
    wait_for_previous_kernel(SM)
    descents = tl.zeros((_BLOCK,), tl.int32)
    done = 0
    while done < sequences:
        index = tl.minimum(done + tl.arange(0, _BLOCK), sequences - 1)
        descents |= (tl.load(starts + index + 1) < tl.load(starts + index)).to(tl.int32)
        done += _BLOCK
    tokens = tokens.to(tl.int64)
    first = tl.minimum(tl.maximum(tl.load(starts), 0), tokens)
    last = tl.minimum(tl.maximum(tl.load(starts + sequences), 0), tokens)
    last = tl.where(tl.max(descents) > 0, first, last)
    _fill(out, 0 * first, first * (HEADS * VALUE_SIZE), 0.0)
    _fill(out, last * (HEADS * VALUE_SIZE), tokens * (HEADS * VALUE_SIZE), 0.0)
    if lse is not None:
        _fill(lse, 0 * first, first * HEADS, float("-inf"))
        _fill(lse, last * HEADS, tokens * HEADS, float("-inf"))


def clearing(target: Target, starts: torch.Tensor, out: torch.Tensor, lse: torch.Tensor | None) -> KernelCall:
    tokens, heads, value_size = out.shape
    return KernelCall(
        _clear_kernel,
        (min(tokens, target.num_sms),),
        starts=starts,
        out=out,
        lse=lse,
        sequences=len(starts) - 1,
        tokens=tokens,
        HEADS=heads,
        VALUE_SIZE=value_size,
    )
