"""Rearranging a quantized tensor of any shape and values changes no value. All of it runs on the CPU."""

import pickle

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from lowprec.testing import pretend
from lowprec.testing.cases.base import width_for
from tests.helpers import strategies as any_
from tests.helpers.strategies import for_all, st
from tests.helpers.support import (
    FN,
    FNUZ,
    FP8_FORMATS,
    FP32,
    assert_same_bytes,
    assert_same_values,
    cpu_reference,
    raw,
)

EXAMPLES = 60


@st.composite
def quantized(draw, shape, format, options=None):
    options = draw(any_.quantize_options(format)) if options is None else options
    return cpu_reference(draw(any_.tensors(shape, FP32)), format, **options)


def widths(format, most=320):
    step = width_for(1, lowprec.Format(format))
    return st.integers(1, most // step).map(lambda count: count * step)


def rebuilt(q):
    """Its parts pass the checks of a tensor made elsewhere."""
    facts = {name: getattr(q, name) for name in ("global_scale", "layout", "group_size", "shape")}
    return QuantizedTensor.from_parts(q.data, q.scale, q.format, **facts)


@for_all(EXAMPLES, data=st.data(), rows=any_.leading_sizes(300), path=st.lists(any_.layouts, max_size=4))
def test_any_path_through_the_layouts_leads_back_to_the_same_bytes(data, rows, path):
    q = start = data.draw(quantized((*rows, data.draw(widths("nvfp4"))), "nvfp4"))
    for layout in path:
        q = rebuilt(q.with_layout(layout))
        assert_same_values(q.dequantize(), start.dequantize())
    assert_same_bytes(q.with_layout(start.layout), start)


@pytest.mark.fault(kind="reload-under-graph")
@for_all(
    EXAMPLES,
    data=st.data(),
    format=any_.formats,
    shape=st.tuples(st.sampled_from([16, 48, 130]), st.sampled_from([64, 80, 512])),
    chips=st.lists(st.sampled_from(["sm_90", "sm_100", "gfx942", "cpu"]), min_size=1, max_size=3),
)
def test_preparing_for_any_chips_in_turn_is_lossless_and_twice_is_once(data, format, shape, chips):
    q = start = data.draw(quantized((shape[0], width_for(shape[1], lowprec.Format(format))), format))
    for chip in chips:
        with pretend(chip):
            q = lowprec.prepare(q)
            again = lowprec.prepare(q)
        assert_same_bytes(again, q)
        assert again.data.stride() == q.data.stride()
    assert_same_bytes(pickle.loads(pickle.dumps(q)).with_layout(start.layout), start)


@for_all(
    EXAMPLES,
    data=st.data(),
    format=any_.formats,
    rows=st.lists(st.just(128) | st.integers(1, 140), min_size=1, max_size=4),
)
def test_any_matrices_join_with_their_values(data, format, rows):
    k, options = data.draw(widths(format)), data.draw(any_.quantize_options(format))
    spec = lowprec.Format(format).spec
    own = st.fixed_dictionaries(
        {"fp8_dtype": any_.fp8_dtypes} if spec.follows_chip else {"layout": st.sampled_from(spec.layouts)}
    )
    parts = [data.draw(quantized((n, k), format, options | data.draw(own))) for n in rows]
    values = torch.cat([part.dequantize() for part in parts])
    assert_same_values(rebuilt(lowprec.concat(parts)).dequantize(), values)
    assert_same_values(lowprec.concat([lowprec.concat(parts[:1]), *parts[1:]]).dequantize(), values)


@for_all(EXAMPLES, data=st.data(), format=any_.formats, rows=any_.leading_sizes(), ranks=st.integers(1, 4))
def test_any_shards_have_the_values_of_their_part(data, format, rows, ranks):
    shape = [*rows, data.draw(widths(format, 160))]
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] *= ranks
    q = data.draw(quantized(tuple(shape), format))
    shards = [rebuilt(q.shard(dim, rank, ranks)) for rank in range(ranks)]
    assert_same_values(torch.cat([shard.dequantize() for shard in shards], dim), q.dequantize())
    if len(shape) == 2 and dim in (0, -2):
        assert_same_values(lowprec.concat(shards).dequantize(), q.dequantize())


@pytest.mark.amd
@pytest.mark.fault(kind="negative-zero")
@for_all(EXAMPLES, data=st.data(), format=st.sampled_from(FP8_FORMATS), rows=any_.leading_sizes())
def test_fn_and_fnuz_convert_to_what_quantize_gives_and_back(data, format, rows):
    x = data.draw(any_.tensors((*rows, data.draw(widths(format))), data.draw(any_.float_dtypes)))
    fn, fnuz = (cpu_reference(x, format, fp8_dtype=dtype) for dtype in (FN, FNUZ))
    converted, back = fn.to(fp8_dtype=FNUZ), fnuz.to(fp8_dtype=FN)
    assert_same_bytes(converted, fnuz)
    assert_same_values(converted.dequantize(), fn.dequantize())
    assert torch.equal(raw(back.data), raw(fn.data).masked_fill(raw(fn.data) == 0x80, 0))
    assert_same_bytes(back.to(fp8_dtype=FNUZ), fnuz)
