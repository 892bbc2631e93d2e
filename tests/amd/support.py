"""What the AMD tests share."""

import pytest
import torch

import lowprec
from lowprec.testing import pretend
from tests.helpers.support import FN, FNUZ, needs_triton

BATCHED = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
FP8_OF = {"gfx942": FNUZ, "gfx950": FN, "gfx1201": FN, "gfx90a": FN, "sm_90": FN}
# Where a kernel takes no bias, its result is rounded before and after that is added.
TWO_ROUNDINGS = 8e-3

each_own_backend = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=needs_triton)]
)
may_land_on_reference = pytest.mark.filterwarnings("ignore:.*slow reference backend")


def quantized(x, format, **options):
    with lowprec.override(lowprec_backend="reference"):
        return lowprec.quantize(x, format, **options)


def prepared_on(chip, w, **flags):
    with pretend(chip), lowprec.override(**flags):
        return lowprec.prepare(w)


def with_poisoned_gaps(w, stride):
    """The same weight with that row stride, and NaN between its rows."""
    wide = torch.full((*w.shape[:-1], stride), torch.nan).to(w.data.dtype).to(w.device)
    return lowprec.QuantizedTensor.from_parts(wide[..., : w.shape[-1]].copy_(w.data), w.scale, w.format)


def kernels(aiter):
    return {call.name for call in aiter.calls}
