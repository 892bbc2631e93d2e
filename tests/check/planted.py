"""Backends that are the reference but for one fault each."""

import ctypes
import itertools
import os
import time
from dataclasses import replace
from functools import partial

import torch

import lowprec
from lowprec.backends import BACKENDS
from lowprec.formats.layouts import PRIVATE_LAYOUTS
from lowprec.interfaces import Implementation
from lowprec.tensor import rearranged
from tests.helpers.support import FN, FNUZ

_calls = itertools.count()


class Planted(Implementation):
    """Calls `fault(the reference's plan, *arguments)`."""

    searches = True

    def __init__(self, operation, fault):
        self.operation, self.fault = operation, fault

    def why_not(self, problem, settings):
        return []

    def plan(self, problem):
        right = BACKENDS["reference"].find(self.operation).plan(problem)
        return lambda *arguments, **extras: self.fault(partial(right, **extras), *arguments)


def swapped_nibbles(right, x, scale):
    q = right(x, scale)
    return replace(q, data=q.data << 4 | q.data >> 4) if q.format == "nvfp4" else q


def unwritten_padding(right, x, scale):
    q = right(x, scale)
    if q.format != "nvfp4":
        return q
    linear, scales = q.with_layout("linear"), q.scale.view(torch.uint8)
    is_real = (
        replace(linear, scale=torch.ones_like(linear.scale.view(torch.uint8))).with_layout(q.layout).scale
    )
    return replace(
        q, scale=torch.where(is_real.view(torch.uint8) > 0, scales, torch.empty_like(scales)).view(FN)
    )


def rounds_twice(right, x, scale):
    return right(x.half().float() if x.dtype == torch.float32 and scale is not None else x, scale)


def assumes_dense_rows(right, x, scale):
    return right(x.as_strided(x.shape, (x.shape[1], 1)) if x.ndim == 2 and x.stride(0) else x, scale)


def lets_nan_spread(right, x, scale):
    return right(x + 0 * x.amax(), scale)


def flushes_small_gates(right, x, scale):
    gate, up = x.chunk(2, -1)
    return right(torch.cat([gate.masked_fill(gate == -10, 0), up], -1), scale)


def _as_fnuz(q):
    return replace(q, data=q.data.view(FNUZ)) if q.data.dtype == FN else q


def decodes_fn_as_fnuz(right, q):
    return right(_as_fnuz(q))


def multiplies_fn_as_fnuz(right, a, w, bias):
    return right(a, _as_fnuz(w), bias)


def dropped_scale(right, a, w, bias):
    name = "global_scale" if w.format == "nvfp4" else "scale"
    return right(a, replace(w, **{name: torch.ones_like(getattr(w, name))}), bias)


def dropped_bias(right, a, w, bias):
    return right(a, w, None)


def unwritten_last_row(right, a, w, bias):
    out = right(a, w, bias)
    out[..., -1, :] = torch.empty_like(out[..., -1, :])
    return out


def ignores_the_row_stride(right, a, w, bias):
    w = rearranged(w, "linear") if w.layout in PRIVATE_LAYOUTS else w
    return right(a, replace(w, data=w.data.as_strided(w.data.shape, w.data.contiguous().stride())), bias)


def varies_between_calls(right, a, w, bias):
    """In the last bit of one value."""
    out = right(a, w, bias)
    out.view(torch.uint8)[0, 0] ^= next(_calls) % 2
    return out


def writes_padding_slots(right, key, value, cache, slots):
    return right(key, value, cache, slots.abs())


def dropped_kv_scale(right, query, cache, *rest):
    return right(query, cache._replace(v_scale=cache.v_scale[:1].expand_as(cache.v_scale)), *rest)


def reads_stale_slots(right, query, cache, sequences, scale):
    page = cache.keys.shape[1]
    whole_pages = sequences._replace(kv_lens=(sequences.kv_lens + page - 1) // page * page)
    return right(query, cache, sequences, scale) + 0 * right(query, cache, whole_pages, scale)


def _crash():
    print("about to crash")
    ctypes.string_at(0)


def _lose_the_device():
    """As after an illegal access: this call fails, and so does every later one in the process."""

    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.ones = torch.Tensor.cpu = fail
    fail()


def _on_fnuz(disaster):
    return lambda right, q: disaster() if q.data.dtype == FNUZ else right(q)


def register_disasters():
    """Each fails one case of dequantize, and none of those after it."""
    disasters = {
        "crashes": _crash,
        "exits": lambda: os._exit(0),
        "hangs": lambda: time.sleep(1000),
        "poisons": _lose_the_device,
    }
    for name, disaster in disasters.items():
        lowprec.register_backend(name, Planted("dequantize", _on_fnuz(disaster)))
    lowprec.register_backend("stalls", Planted("dequantize", lambda right, q: time.sleep(1000)))
    lowprec.register_backend("swaps", Planted("quantize", swapped_nibbles))
