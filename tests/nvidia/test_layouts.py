"""The tiled layouts against their published offsets."""

import pickle

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from tests.helpers import oracle
from tests.helpers.support import assert_same_bytes, cpu_reference, every_tiled_layout, gaussian, uneven
from tests.nvidia.stand_ins import offsets, up

pytestmark = pytest.mark.nvidia


@pytest.mark.fault(kind="scale-padding")
@every_tiled_layout
@pytest.mark.parametrize(("m", "k"), [(90, 48), (150, 80), (64, 7152), (255, 2064), (256, 128)])
def test_each_scale_lies_at_its_offset_and_the_rest_is_zero(layout, m, k):
    linear = cpu_reference(uneven(m, k), "nvfp4")
    q, shuffled = linear.with_layout(layout), layout == "128x4_shuffled"
    all_rows, rows = up(m, 8 if layout == "8x4" else 128), torch.arange(m)
    rows = oracle.shuffled_row(rows) if shuffled else rows
    scale, data = (
        torch.zeros(all_rows, up(k // 16, 4), dtype=torch.uint8),
        linear.data.new_zeros(all_rows if shuffled else m, k // 2),
    )
    scale.view(-1)[offsets(layout, all_rows, k // 16, "cpu")[rows]] = linear.scale.view(torch.uint8)
    data[rows] = linear.data
    assert q.shape == (m, k)
    assert torch.equal(q.scale.view(torch.uint8), scale)
    assert torch.equal(q.data, data)
    assert_same_bytes(q.with_layout("linear"), linear)


@every_tiled_layout
@pytest.mark.parametrize(
    "form", [lambda s: s, lambda s: s.view(torch.uint8).flatten(), lambda s: s.view(torch.int32)]
)
def test_other_libraries_buffers_are_wrapped_without_a_copy(layout, form):
    q = lowprec.quantize(gaussian(3, 30, 48), "nvfp4", layout=layout)
    options = {"global_scale": q.global_scale, "layout": layout, "shape": q.shape}
    again = QuantizedTensor.from_parts(q.data, form(q.scale), "nvfp4", **options)
    assert again.scale.data_ptr() == q.scale.data_ptr()
    assert_same_bytes(again, q)
    assert_same_bytes(pickle.loads(pickle.dumps(q.to("cpu"))), q)


@every_tiled_layout
@pytest.mark.parametrize("target", ["sm_100", "sm_121"])
def test_prepare_leaves_any_layout_for_the_chips_own(layout, target):
    w = lowprec.quantize(gaussian(48, 64), "nvfp4")
    with lowprec.testing.pretend(target):
        assert_same_bytes(lowprec.prepare(w.with_layout(layout)), w.with_layout("128x4"))
