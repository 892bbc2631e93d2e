"""Hypothesis strategies. A run is derandomized; MORE_EXAMPLES=50 makes it a hunt, fifty times as long."""

import math
import os

import pytest
import torch

import lowprec
from lowprec.formats.layouts import PUBLIC_LAYOUTS
from lowprec.formats.mx import SCALE_RULES
from lowprec.testing.cases.base import width_for
from tests.helpers.support import BF16, DEVICE, FN, FNUZ, FORMATS, FP16, FP32, uneven

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

formats, layouts = st.sampled_from(FORMATS), st.sampled_from(PUBLIC_LAYOUTS)
float_dtypes, fp8_dtypes = st.sampled_from([BF16, FP16, FP32]), st.sampled_from([FN, FNUZ])
scales = st.floats(2.0**-126, 2.0**126, width=32) | st.floats(2.0**-10, 2.0**10, width=32)


def for_all(count, **strategies):
    """A fixture lasts for all of a test's examples."""
    settings = hypothesis.settings(
        max_examples=count * int(os.environ.get("MORE_EXAMPLES", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: settings(hypothesis.given(**strategies)(test))


def unless_named(name, function, *arguments):
    """The result, or None if it raised a ValueError of ours that has `name` in it."""
    try:
        return function(*arguments)
    except lowprec.LowprecError as error:
        if isinstance(error, ValueError) and name in str(error):
            return None
        raise


def widths(*formats):
    """A GPU compiles kernels for each new one."""
    step = width_for(1, *(format and lowprec.Format(format) for format in formats))
    if DEVICE == "cuda":
        return st.sampled_from([width for width in (256, 16, 208, 1, 131) if width % step == 0])
    return st.integers(1, 320 // step).map(lambda count: count * step)


@st.composite
def leading_sizes(draw, most=140):
    sizes = []
    for _ in range(draw(st.sampled_from([1, 1, 2, 0, 3]))):
        sizes.append(draw(st.integers(1, most // math.prod(sizes))))
    return draw(st.permutations(sizes))


@st.composite
def strided(draw, tensor):
    """The same values, in any order of dimensions, with gaps and at any offset. The gaps hold NaN or -1."""
    strides, extent = [0] * tensor.ndim, draw(st.sampled_from([1, 1, 2]))
    for dim in draw(st.permutations(range(tensor.ndim)[::-1])):
        strides[dim], extent = extent, extent * tensor.shape[dim] + draw(st.sampled_from([0, 0, 1, 16]))
    offset = draw(st.sampled_from([0, 1, 16]))
    nan = 0x80 if tensor.dtype == FNUZ else 0xFF
    memory = torch.full(((offset + extent) * tensor.itemsize,), nan, dtype=torch.uint8, device=tensor.device)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return (
        memory.view(bits)
        .as_strided(tensor.shape, strides, offset)
        .copy_(tensor.view(bits))
        .view(tensor.dtype)
    )


@st.composite
def tensors(draw, shape, dtype, exponents=(-140, 125), planted=None):
    """Uneven values of a drawn magnitude, with a few drawn ones planted among them."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    exponent = draw(st.just(0) | st.integers(*exponents))
    x = (uneven(*shape, dtype=FP32).cpu().double() * 2.0**exponent).flatten()
    values = st.floats(width=32) if planted is None else planted
    for place, run, value in draw(
        st.lists(st.tuples(st.integers(0, len(x) - 1), st.sampled_from([1, 16, 128]), values), max_size=4)
    ):
        x[place : place + run] = value
    return x.view(shape).to(dtype).to(DEVICE)


@st.composite
def quantize_options(draw, format):
    """All but a given scale."""
    spec = lowprec.Format(format).spec
    if not spec.follows_chip:
        rules = st.sampled_from(SCALE_RULES) if spec.scale_rule else st.none()
        return {"layout": draw(st.sampled_from(spec.layouts)), "scale_rule": draw(rules)}
    groups = st.sampled_from([None, 32, 24]) if DEVICE == "cuda" else st.none() | st.integers(1, 400)
    return {"fp8_dtype": draw(fp8_dtypes), "group_size": draw(groups) if format == "fp8_group" else None}
