"""The `torch` backend's own call of cuBLASLt has the bits of torch's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from lowprec.platform import real_target
from tests.helpers.support import BF16, DEVICE, FP16, captured, gaussian, operands, uneven

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.nvidia,
    pytest.mark.skipif(
        DEVICE == "cpu" or real_target(torch.device(DEVICE, 0)).sm != 90, reason="needs a Hopper GPU"
    ),
]


def by_torch(a, w, bias):
    return torch._scaled_mm(a.data, w.data.t(), a.scale, w.scale.t(), bias, out_dtype=a.dtype)


@pytest.mark.parametrize(("dtype", "has_bias"), [(BF16, True), (BF16, False), (FP16, True)])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1025, 16, 16), (2049, 1040, 528), (2048, 128, 16384), (4096, 6144, 4096), (4500, 4096, 14336)],
)
def test_it_has_torchs_bits_for_one_weight_after_another(m, n, k, dtype, has_bias):
    for _ in range(2):
        x, weight = (torch.randn(rows, k, device=DEVICE, dtype=dtype) for rows in (m, n))
        (a, w), bias = operands("fp8_w8a8", x, weight), gaussian(n, dtype=dtype) if has_bias else None
        assert lowprec.explain(lowprec.scaled_mm, a, w, bias).backend == "torch"
        assert torch.equal(lowprec.scaled_mm(a, w, bias), by_torch(a, w, bias))


def test_it_runs_in_any_thread_and_in_a_graph_without_torchs_call(monkeypatch):
    a, w = operands("fp8_w8a8", uneven(4096, 512), uneven(4096, 512))
    expected = by_torch(a, w, None)
    assert torch.equal(lowprec.scaled_mm(a, w), expected)
    monkeypatch.delattr(torch, "_scaled_mm")
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(out, expected) for out in pool.map(lowprec.scaled_mm, [a] * 8, [w] * 8))
    graph, out = captured(lambda: lowprec.scaled_mm(a, w))
    graph.replay()
    assert torch.equal(out, expected)
