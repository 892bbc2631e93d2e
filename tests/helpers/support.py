"""Inputs and comparisons shared by the tests."""

import importlib.util
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import lowprec
from lowprec.accuracy import bounds
from lowprec.accuracy import values as v
from lowprec.formats.layouts import PREPARED
from lowprec.formats.recipes import RECIPES
from lowprec.tensor import rearranged

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = [format.value for format in lowprec.Format]
FP8_FORMATS = [format for format in FORMATS if lowprec.Format(format).spec.family == "fp8"]
# The other MX recipes run the kernels of these two, on an input that was widened in another way.
RECIPES_BY_KERNEL = [*(name for name in RECIPES if not name.startswith("mx")), "mxfp4_w4a8", "mxfp8_w8a16"]
ROW_ERROR = bounds.GEMM_ERROR
NAN, INF = float("nan"), float("inf")

needs_row_scales_in_torch = pytest.mark.skipif(
    DEVICE == "cpu" and torch.__version__ < "2.14", reason="this torch has no row-scaled GEMM for a CPU"
)
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_nvrtc = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("triton", "cuda"))), reason="torch was not built for CUDA"
)
every_format = pytest.mark.parametrize("format", FORMATS)
every_fp8_format = pytest.mark.parametrize("format", FP8_FORMATS)
every_tiled_layout = pytest.mark.parametrize("layout", ["128x4", "8x4", "128x4_shuffled", "sm103"])
every_recipe = pytest.mark.parametrize("recipe", list(RECIPES))


def gaussian(*shape, dtype=BF16):
    return torch.randn(shape).to(DEVICE, dtype)


def uneven(*shape, dtype=BF16):
    """Gaussian, with a magnitude of its own for each row and each 16 columns, so that scales differ."""
    return v.uneven(shape).to(DEVICE, dtype)


def row(values, width=16, dtype=FP32):
    return torch.tensor([values + [0] * (width - len(values))], dtype=dtype, device=DEVICE)


def every_byte():
    return v.every_byte((256,)).to(DEVICE)


def raw(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def prepared(w):
    """As `lowprec.prepare` leaves a weight on an NVIDIA GPU, wherever it is."""
    rows = {2: 16, 3: 32}.get(len(w.shape))
    fits = w.format in ("nvfp4", "mxfp4") and rows and w.shape[-2] % rows == 0 and w.shape[-1] % 64 == 0
    return rearranged(w, PREPARED) if fits else w


def operands(recipe, x, weight, **options):
    """Quantized by the reference backend, so that a test of a product tests only that."""
    weights, activations = RECIPES[recipe]
    with lowprec.override(lowprec_backend="reference"):
        a = x if activations is None else lowprec.quantize(x, activations, **options)
        return a, prepared(lowprec.quantize(weight, weights, **options))


def cpu_reference(x, format, **options):
    options = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
    if lowprec.Format(format).spec.follows_chip:
        options.setdefault("fp8_dtype", lowprec.platform.target_of(x.device).fp8_dtype)
    with lowprec.override(lowprec_backend="reference"):
        return lowprec.quantize(x.cpu().contiguous(), format, **options)


def float64(value):
    if torch.is_tensor(value):
        return value.detach().cpu().double()
    with lowprec.override(lowprec_backend="reference"):
        return value.to("cpu").dequantize().double()


def exact_product(a, w, bias=None):
    product = float64(a) @ float64(w).mT
    return product if bias is None else product + float64(bias)


def assert_same_bytes(actual, expected):
    assert (actual.format, actual.layout, actual.shape) == (expected.format, expected.layout, expected.shape)
    for name in ("global_scale", "scale", "data"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        if theirs is None:
            assert ours is None
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        wrong = (raw(ours) != raw(theirs)).nonzero().flatten()
        assert len(wrong) == 0, f"{len(wrong)} bytes of {name} differ, first at {wrong[:5].tolist()}"


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_rows_close(actual, expected, bound=None):
    assert float64(expected).isfinite().all()
    lowprec.testing.assert_rows_close(float64(actual), float64(expected), bound or ROW_ERROR[actual.dtype])


class Sevens(lowprec.ScaledMM):
    """A backend that is known by its result."""

    plans = 0

    def why_not(self, problem, settings):
        return [] if problem.format == "nvfp4" else ["only nvfp4"]

    def plan(self, problem):
        self.plans += 1
        return lambda a, w, bias: w.data.new_full((a.shape[0], problem.n), 7, dtype=problem.out_dtype)


def triton_version():
    return tuple(int(part) for part in importlib.import_module("triton").__version__.split(".")[:2])


def assert_a_thousand_queued_calls_equal_synchronised_ones(call, width):
    """On a side stream, with two inputs in turn."""
    inputs, side = [uneven(16, width), 50 * uneven(16, width)], torch.cuda.Stream()
    expected = [call(x).cpu() for x in inputs]
    with torch.cuda.stream(side):
        # The host queues far ahead while this runs.
        torch.cuda._sleep(500_000_000)
        results = [call(inputs[index % 2]) for index in range(1000)]
    side.synchronize()
    assert torch.equal(torch.stack(results).cpu(), torch.stack(expected * 500))


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@contextmanager
def thread_counts_at(owner, name):
    """torch's, at each call of that function. The block has two threads, and must leave them so."""
    counts, before, function = set(), torch.get_num_threads(), getattr(owner, name)

    def noted(*arguments):
        counts.add(torch.get_num_threads())
        return function(*arguments)

    torch.set_num_threads(2)
    try:
        with mock.patch.object(owner, name, noted):
            yield counts
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
