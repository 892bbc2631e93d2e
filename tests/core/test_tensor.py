import copy
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import lowprec
from lowprec import QuantizedTensor
from tests.helpers.support import (
    DEVICE,
    FN,
    FNUZ,
    assert_same_bytes,
    assert_same_values,
    every_byte,
    every_format,
    gaussian,
    prepared,
    raw,
    uneven,
)


def test_a_format_equals_its_name():
    q = lowprec.quantize(gaussian(4, 32), lowprec.Format("nvfp4"))
    assert q.format == "nvfp4" == f"{q.format}" == str(q.format)


@pytest.mark.parametrize(
    ("format", "data", "scale"),
    [
        ("nvfp4", (130, 136), (130, 17)),
        ("fp8_tensor", (130, 272), (1,)),
        ("fp8_token", (130, 272), (130, 1)),
        ("fp8_group", (130, 272), (130, 3)),
        ("fp8_block", (130, 272), (2, 3)),
    ],
)
def test_parts_have_the_documented_shapes(format, data, scale):
    q = lowprec.quantize(gaussian(130, 272).requires_grad_(), format)
    assert (q.shape, q.data.shape, q.scale.shape, q.layout) == ((130, 272), data, scale, "linear")
    assert not q.scale.requires_grad


@every_format
def test_from_parts_does_not_copy(format):
    q = lowprec.quantize(gaussian(4, 32), format)
    again = QuantizedTensor.from_parts(q.data, q.scale, format, global_scale=q.global_scale, shape=q.shape)
    assert (again.data.data_ptr(), again.scale.data_ptr()) == (q.data.data_ptr(), q.scale.data_ptr())
    assert_same_bytes(again, q)


def _every_fp8_byte(dtype):
    return QuantizedTensor.from_parts(every_byte().view(dtype), torch.ones(1, device=DEVICE), "fp8_tensor")


def _changed(q):
    return {byte: new for byte, new in enumerate(raw(q.data).tolist()) if new != byte}


@pytest.mark.amd
def test_fn_to_fnuz_changes_only_negative_zero_and_the_nans():
    fn = _every_fp8_byte(FN)
    fnuz = fn.to(fp8_dtype=FNUZ)
    assert _changed(fnuz) == {0x80: 0x00, 0x7F: 0x80, 0xFF: 0x80}
    assert _changed(fn) == {}
    assert_same_values(fnuz.dequantize(), fn.dequantize())


@pytest.mark.fault(kind="reload-under-graph")
@pytest.mark.nvidia
def test_prepare_is_lossless_and_no_larger_and_twice_is_once():
    w = lowprec.quantize(uneven(48, 192), "nvfp4")
    with lowprec.testing.pretend("sm_90"):
        once = lowprec.prepare(w)
        assert_same_bytes(lowprec.prepare(once), once)
    assert not torch.equal(once.data, w.data)
    assert (once.shape, once.nbytes) == (w.shape, w.nbytes)
    assert_same_bytes(once.with_layout("linear"), w)


@every_format
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
def test_a_copy_has_the_same_bytes_and_never_the_private_layout(format, duplicate):
    q = lowprec.quantize(uneven(16, 128, dtype=torch.float16), format)
    twin = duplicate(prepared(q))
    assert_same_bytes(twin, q)
    assert twin.dtype == torch.float16


@every_format
def test_it_is_a_pytree_of_tensors(format):
    q = lowprec.quantize(uneven(16, 128), format)
    assert all(torch.is_tensor(leaf) for leaf in pytree.tree_leaves(q))
    assert_same_bytes(pytree.tree_map(torch.clone, q), q)
