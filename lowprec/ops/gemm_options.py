"""The arguments of the GEMM operator: its options, as one string, and seven tensors.

Beside a float `a`, its two scales are the static ones that quantize it.
"""

import ast
import functools
import operator
from typing import Any, NamedTuple

import torch

from lowprec.formats import Format, parse_format
from lowprec.ops import calls
from lowprec.packing import Packing, as_literal, from_literal


class Options(NamedTuple):
    w: Packing
    a: Packing | None = None  # None: floats
    activations: Format | str | None = None  # what to quantize those to
    out_dtype: torch.dtype | None = None  # None: a's
    group_size: int | None = None  # of the activations; None: w's
    gate: str | None = None  # the activation of `gated_linear`


class Tensors(NamedTuple):
    a: Any
    a_scale: Any
    a_global: Any
    w: Any
    w_scale: Any
    w_global: Any
    bias: Any


def encoded(options: Options) -> str:
    """One string, because each argument of an operator costs host time."""
    activations = None if options.activations is None else parse_format(options.activations).value
    out_dtype = None if options.out_dtype is None else str(options.out_dtype)
    group_size = None if options.group_size is None else operator.index(options.group_size)
    return str(
        (as_literal(options.w), as_literal(options.a), activations, out_dtype, group_size, options.gate)
    )


@functools.lru_cache(calls.MOST_CALLS)
def decoded(text: str) -> Options:
    w, a, activations, out_dtype, group_size, gate = ast.literal_eval(text)
    return Options(
        from_literal(w),
        a and from_literal(a),
        activations and parse_format(activations),
        out_dtype and getattr(torch, out_dtype.removeprefix("torch.")),
        group_size,
        gate,
    )
