"""`stack`, and what else takes a stack: each expert keeps its own values."""

import pickle

import pytest
import torch

import lowprec
from lowprec.formats import layouts
from lowprec.tensor import rearranged
from tests.helpers.support import (
    DEVICE,
    FN,
    FNUZ,
    assert_rows_close,
    assert_same_bytes,
    assert_same_values,
    every_format,
    exact_product,
    uneven,
)


def experts(format, count=3, shape=(64, 256)):
    return [lowprec.quantize(uneven(*shape) * 30**index, format) for index in range(count)]


def values(parts):
    return torch.stack([part.dequantize() for part in parts])


@every_format
def test_a_stack_has_the_values_of_its_experts_however_it_is_stored(format):
    parts = experts(format)
    w = lowprec.stack(parts)
    assert (w.format, w.shape) == (format, (3, 64, 256))
    rebuilt = lowprec.QuantizedTensor.from_parts(w.data, w.scale, format, global_scale=w.global_scale)
    for stored in (w, lowprec.prepare(w), pickle.loads(pickle.dumps(w)), rebuilt):
        assert_same_values(stored.dequantize(), values(parts))
    for layout in w.format.spec.layouts:
        assert_same_values(w.with_layout(layout).dequantize(), values(parts))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("format", "name"), [("nvfp4", "global_scale"), ("fp8_tensor", "scale")])
def test_a_tensor_scale_becomes_one_for_each_expert_or_row(format, name, count):
    parts = experts(format, count)
    w = lowprec.stack(parts)
    rebuilt = lowprec.QuantizedTensor.from_parts(w.data, w.scale, format, global_scale=w.global_scale)
    assert getattr(w, name).shape == getattr(rebuilt, name).shape == (count, 1, 1)
    parts.append(lowprec.concat(experts(format, 2, (32, 256))))
    w = lowprec.stack(parts)
    assert getattr(w, name).shape == (count + 1, 64, 1)
    assert_same_values(w.dequantize(), values(parts))


@every_format
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_shards_of_a_stack_make_it_up(format, dim):
    w = lowprec.stack(experts(format, 4))
    shards = [w.shard(dim, rank, 2).dequantize() for rank in range(2)]
    assert_same_values(torch.cat(shards, dim), w.dequantize())


@every_format
def test_a_stack_is_a_batched_operand(format):
    w = lowprec.prepare(lowprec.stack(experts(format)))
    a = lowprec.stack(experts(format, shape=(5, 256)))
    assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))


def test_a_released_backend_never_sees_a_tensor_scale_for_each_expert(register):
    class OneScale(lowprec.ScaledMM):
        formats = ("fp8_tensor",)

        def why_not(self, problem, settings):
            return []

        def plan(self, problem):
            return lambda a, w, bias: (a.float() @ w.data.float().mT * w.scale.flatten()[0]).to(a.dtype)

    register("one-scale", OneScale())
    x, w = uneven(3, 5, 256), lowprec.stack(experts("fp8_tensor"))
    assert_rows_close(lowprec.scaled_mm(x, w), exact_product(x, w))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_stack_is_prepared_in_parts_as_its_experts_would_be(format, monkeypatch):
    monkeypatch.setattr(layouts, "_PERMUTED_BYTES", 2 * 64 * 128)
    parts = experts(format)
    w = lowprec.stack(parts)
    prepared = rearranged(w, layouts.PREPARED)
    assert torch.equal(prepared.data, torch.stack([rearranged(q, layouts.PREPARED).data for q in parts]))
    assert_same_bytes(rearranged(prepared, layouts.LINEAR), w)


def test_one_experts_240_rounds_no_other_expert():
    codes = torch.tensor([[[0x7F, 0x40]], [[0x01, 0x40]]], dtype=torch.uint8, device=DEVICE).view(FNUZ)
    w = lowprec.QuantizedTensor.from_parts(codes, torch.ones(2, 1, 1, device=DEVICE), "fp8_tensor")
    assert_same_values(w.to(fp8_dtype=FN).dequantize(), w.dequantize())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (list, "stack takes a list"),
        (lambda: [uneven(4, 32)], "stack takes a list.*Tensor"),
        (lambda: experts("nvfp4", 1) + experts("mxfp4", 1), "part 1 is .*mxfp4"),
        (lambda: experts("nvfp4", 1) + experts("nvfp4", 1, (32, 256)), r"one shape.*\(32, 256\)"),
        (lambda: [lowprec.stack(experts("nvfp4"))], "matrices"),
    ],
)
def test_what_does_not_stack_is_named(parts, message):
    with pytest.raises(lowprec.LowprecError, match=message):
        lowprec.stack(parts())
