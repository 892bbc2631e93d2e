"""The batched FP8 GEMM, at the shapes of attention absorption. Our time includes quantizing x."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from lowprec import ops
from lowprec.bench.results import BF16, OURS, Comparison, checked_error, gaussian
from lowprec.bench.timing import copies_past_cache, median_microseconds

# (B, K, N) and M.
CASES = tuple(
    itertools.product(((16, 128, 512), (16, 512, 128), (128, 128, 512), (128, 512, 128)), (1, 4, 16, 64, 256))
)


def _compare(b: int, k: int, n: int, m: int) -> Comparison:
    floats = [gaussian(b, n, k) for _ in range(copies_past_cache(b * n * k))]
    weights = [ops.quantize(w, "fp8_tensor") for w in floats]
    x = gaussian(b, m, k)
    case = f"B={b} K={k} N={n} M={m}"
    rivals = {
        OURS: [partial(ops.linear, x, w, activations="fp8_group") for w in weights],
        BF16: [partial(torch.bmm, x, w.mT) for w in floats],
    }
    expected = ops.quantize(x, "fp8_group").dequantize().double() @ weights[0].dequantize().double().mT
    error = checked_error(OURS, case, rivals[OURS][0](), expected)
    checked_error(BF16, case, rivals[BF16][0](), x.double() @ floats[0].double().mT)
    groups = ("batched", "batched, B=128, M to 16") if b == 128 and m <= 16 else ("batched",)
    backend = ops.explain(ops.linear, x, weights[0], activations="fp8_group").backend
    return Comparison(case, groups, backend, median_microseconds(rivals), error)


def comparisons() -> Iterator[Comparison]:
    return (_compare(*shape, m) for shape, m in CASES)
