"""Fixtures that run a test once on each backend that this machine has."""

import pytest
import torch

import lowprec
from lowprec.backends import BACKENDS
from lowprec.errors import UnsupportedError
from lowprec.interfaces import Implementation
from lowprec.platform import parse_target, real_target
from tests.helpers.paged import batch
from tests.helpers.support import DEVICE, FORMATS, gaussian

# These run every case. Any other backend may refuse one, and the test is skipped with its reason.
COMPLETE = ("reference", "triton")


class PlannedFor(Implementation):
    """Our kernels with another chip's instructions and tiles, where this device can run those too."""

    def __init__(self, implementation, arch):
        self.implementation, self.target = implementation, parse_target(arch)
        self.operation, self.searches = implementation.operation, getattr(implementation, "searches", False)

    def why_not(self, problem, settings):
        return self.implementation.why_not(problem._replace(target=self.target), settings)

    def plan(self, problem):
        return self.implementation.plan(problem._replace(target=self.target))


def _small_call(operation, format):
    x, paged = gaussian(16, 128), batch([3])
    with lowprec.override(lowprec_backend="reference"):
        q = lowprec.quantize(x, format)
    token, caches = paged.query[:, :2], (paged.key_cache, paged.value_cache)
    return {
        "dequantize": (q.dequantize,),
        "scaled_mm": (lowprec.scaled_mm, q, q),
        "write_kv": (lowprec.write_kv, token, token, *caches, paged.kv_lens),
        "paged_attention": (lowprec.paged_attention, *vars(paged).values()),
    }.get(operation) or (getattr(lowprec, operation), x, q.format)


def _backends(operation):
    def runs(name):
        with lowprec.override(lowprec_backend=f"{operation}={name}"):
            return any(lowprec.explain(*call).backend == name for call in calls)

    calls = [_small_call(operation, format) for format in FORMATS]
    names = [name for name in BACKENDS if runs(name)]
    if "triton" in names:
        names.append(pytest.param("triton-as-gfx90a", marks=pytest.mark.amd))
        if real_target(torch.device(DEVICE)).sm > 80:
            names.append(pytest.param("triton-as-sm_80", marks=pytest.mark.nvidia))
    return names


def _fixture(operation):
    @pytest.fixture(params=_backends(operation))
    def backend(request, register):
        name = request.param
        base, _, arch = name.partition("-as-")
        if arch:
            register(name, PlannedFor(BACKENDS[base].find(operation), arch))
        request.node.may_refuse = base not in COMPLETE
        with lowprec.override(lowprec_backend=f"reference,{operation}={name}"):
            yield name

    return backend


quantizer, dequantizer, multiplier = _fixture("quantize"), _fixture("dequantize"), _fixture("scaled_mm")
fused_quantizer = _fixture("silu_mul_quantize")
kv_writer, attention = _fixture("write_kv"), _fixture("paged_attention")


@pytest.fixture
def long_sums(multiplier):
    if multiplier == "flashinfer" and real_target(torch.device(DEVICE)).fp8_sums_are_coarse:
        pytest.skip("its bmm_fp8 sums coarsely on this chip, so auto never takes it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except UnsupportedError as refusal:
        if not getattr(item, "may_refuse", False):
            raise
        pytest.skip(str(refusal).partition(": ")[2].partition(". Unset")[0])
