"""`mxfp4_w4a8_token` on Hopper's FP8 tensor cores, and its slower path for the rows that E4M3 cannot hold."""

import pytest
import torch

import lowprec
from lowprec.backends import known_answers
from lowprec.backends.questions import known_answer
from lowprec.backends.triton import TritonMM
from lowprec.backends.triton.support import recodes_weight
from lowprec.ops.gemm_problems import mm_problem
from lowprec.platform import parse_target
from tests.helpers.support import (
    BF16,
    DEVICE,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    exact_product,
    gaussian,
    needs_row_scales_in_torch,
    needs_triton,
    prepared,
    uneven,
)
from tests.nvidia.test_hopper import on_hopper

pytestmark = [
    pytest.mark.nvidia,
    needs_triton,
    needs_row_scales_in_torch,
    *([] if DEVICE == "cpu" else [on_hopper]),
]
N, K = 144, 320


def problem_of(a, w, bias=None, dtype=BF16, target="sm_90", rows=2048):
    return mm_problem(parse_target(target), a, w, bias, dtype)._replace(row_bucket=rows)


def multiply(a, w, bias=None):
    return TritonMM().plan(problem_of(a, w, bias))(a, w, bias)


def with_scales(scale):
    """Every code in every block."""
    codes = (torch.arange(K // 2, device=DEVICE) % 16 * 17).to(torch.uint8).repeat(N, 1)
    scale = scale.to(torch.uint8).view(torch.float8_e8m0fnu)
    return prepared(lowprec.QuantizedTensor.from_parts(codes, scale, "mxfp4"))


@pytest.fixture
def zeros_from_torch(monkeypatch):
    """Then only the tiles that were computed again have other values."""
    monkeypatch.setattr(torch, "_scaled_mm", lambda a, w, *_: a.new_zeros(len(a), w.shape[1], dtype=BF16))


@pytest.mark.parametrize(("m", "n", "k"), [(130, N, K), (1, 16, 64), (3, 80, 2880)])
def test_it_gives_the_product(m, n, k):
    a = lowprec.quantize(uneven(m, k), "fp8_token")
    weight = uneven(n, k)
    weight[-1, -32:] *= 2.0**-20
    w = prepared(lowprec.quantize(weight, "mxfp4"))
    bias = gaussian(n)
    assert_rows_close(multiply(a, w, bias), exact_product(a, w, bias))


@pytest.mark.slow
@pytest.mark.parametrize(("usual", "odd"), [(120, 106), (120, 105), (120, 0), (120, 240), (2, 2), (250, 250)])
def test_each_weight_comes_out_exactly_whatever_its_row_spans(usual, odd):
    scale = torch.full((N, K // 32), usual, device=DEVICE)
    scale[70, 9] = odd
    w = with_scales(scale)
    ones = torch.eye(K, device=DEVICE).to(torch.float8_e4m3fn)
    a = lowprec.QuantizedTensor.from_parts(ones, torch.ones(K, 1, device=DEVICE), "fp8_token")
    assert torch.equal(multiply(a, w).T, w.dequantize(BF16))


def test_a_nan_scale_spoils_its_own_channel_alone():
    scale = torch.full((N, K // 32), 120, device=DEVICE)
    scale[70, 9] = 255
    out = multiply(lowprec.quantize(gaussian(5, K), "fp8_token"), with_scales(scale))
    assert out[:, 70].isnan().all() and out.isnan().sum() == 5


@pytest.mark.usefixtures("zeros_from_torch")
@pytest.mark.parametrize(
    ("row", "span", "redone"), [(70, 14, []), (70, 15, range(64, 128)), (143, 15, range(128, N))]
)
def test_only_the_tiles_of_a_wide_row_take_the_slower_path(row, span, redone):
    # Neighbouring rows lie far apart, so that one with another's scale would show.
    scale = (80 + torch.arange(N, device=DEVICE) * 23 % 96)[:, None].repeat(1, K // 32)
    scale[row, 9] -= span
    out = multiply(lowprec.quantize(gaussian(5, K), "fp8_token"), with_scales(scale))
    assert out.ne(0).any(0).nonzero().flatten().tolist() == list(redone)


@pytest.mark.slow
def test_its_known_answer_takes_the_same_path():
    a = lowprec.quantize(gaussian(1, K), "fp8_token")
    problem = problem_of(a, prepared(lowprec.quantize(gaussian(N, K), "mxfp4")))
    small = known_answer(TritonMM(), problem)
    assert TritonMM().needs_known_answer(problem) and recodes_weight(small)
    assert known_answers.failure(TritonMM(), small) is None


@pytest.mark.parametrize(
    "other",
    [{"rows": 1024}, {"target": "sm_89"}, {"dtype": FP16}, {"bias": FP32}, {"fp8": FNUZ}, {"linear": True}],
    ids=str,
)
def test_any_other_call_is_emulated(other):
    def recodes(bias=BF16, fp8=None, linear=False, **options):
        a = lowprec.quantize(gaussian(1, K), "fp8_token", fp8_dtype=fp8)
        w = lowprec.quantize(gaussian(N, K), "mxfp4")
        return recodes_weight(problem_of(a, w if linear else prepared(w), gaussian(N, dtype=bias), **options))

    assert recodes() and not recodes(**other)
