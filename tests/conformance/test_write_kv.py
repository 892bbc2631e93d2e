"""Calls of write_kv that must write nothing."""

import contextlib

import pytest
import torch

import lowprec
from tests.helpers.paged import UNTOUCHED, caches, indices
from tests.helpers.support import (
    gaussian,
    raw,
)

pytestmark = pytest.mark.usefixtures("kv_writer")


@pytest.mark.parametrize("slot", [8, 2**32 + 1, -2, -(2**32) + 1])
def test_a_slot_out_of_range_writes_nowhere(slot):
    guarded, x = caches(4, 4, 1, 64), gaussian(1, 1, 64)
    with contextlib.suppress(ValueError):
        lowprec.write_kv(x, x, guarded[0, 1:3], guarded[1, 1:3], indices([slot], torch.int64))
    assert (raw(guarded) == UNTOUCHED).all()


@pytest.mark.fault(kind="empty-batch")
def test_no_tokens_change_nothing():
    pair, x = caches(1, 4, 1, 64), gaussian(0, 1, 64)
    lowprec.write_kv(x, x, *pair, indices([]))
    assert (raw(pair) == UNTOUCHED).all()
