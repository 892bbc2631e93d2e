"""Fixtures that run a test on each of our complete backends, for what the shared cases cannot show."""

from contextlib import nullcontext

import pytest
import torch

import lowprec
from lowprec.platform import real_target
from lowprec.testing.chips import with_kernels_of
from tests.conformance.backends import COMPLETE
from tests.helpers.support import DEVICE


def _fixture(operation, backends=COMPLETE, also=()):
    @pytest.fixture(params=backends)
    def backend(request):
        name, _, chip = request.param.partition("-as-")
        kernels = with_kernels_of(chip) if chip else nullcontext()
        forced = ",".join(f"{each}={name}" for each in (operation, *also))
        with kernels, lowprec.override(lowprec_backend=f"reference,{forced}"):
            yield name

    return backend


quantizer = _fixture("quantize")
fused_quantizer = _fixture("silu_mul_quantize")
dequantizer = _fixture("dequantize")
# On a GPU, auto brings in the backends that take only some calls, wherever a user would get them.
_WITH_AUTO = [*COMPLETE, "auto"] if DEVICE == "cuda" else COMPLETE
multiplier = _fixture("scaled_mm", _WITH_AUTO)
experts = _fixture("moe", _WITH_AUTO, also=["grouped_mm"])
kv_writer = _fixture("write_kv")
attention = _fixture("paged_attention", _WITH_AUTO)


@pytest.fixture
def long_sums(multiplier):
    if multiplier == "flashinfer" and real_target(torch.device(DEVICE)).fp8_sums_are_coarse:
        pytest.skip("its bmm_fp8 sums coarsely on this chip, so auto never takes it")
