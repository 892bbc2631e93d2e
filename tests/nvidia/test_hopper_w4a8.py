"""`mxfp4_w4a8_token` on Hopper's FP8 tensor cores, and its slower paths for what E4M3 cannot hold."""

from unittest import mock

import pytest
import torch

import lowprec
from lowprec.backends.common.operands import Activations
from lowprec.backends.nvidia.hopper import grouped_tiles
from lowprec.backends.nvidia.hopper.dense import HopperMM
from lowprec.backends.nvidia.hopper.tiles import Tile, choose_tile, decodes_to_fp8, recodes_weight
from lowprec.backends.questions import known_answer
from lowprec.ops.gemm_problems import mm_problem
from lowprec.platform import parse_target, real_target
from tests.helpers.paged import indices
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    assert_rows_close,
    exact_product,
    gaussian,
    needs_triton,
    prepared,
    uneven,
)
from tests.nvidia.hopper_facts import H100, on_hopper

pytestmark = [pytest.mark.nvidia, needs_triton]
N, K = 160, 320


def problem_of(a, w, bias=None, rows=1024):
    target = parse_target("sm_90") if DEVICE == "cpu" else real_target(a.device)
    return mm_problem(target, a, w, bias, a.dtype)._replace(row_bucket=rows)


def recoded(a, w, bias=None):
    w = prepared(w)
    return HopperMM().plan(problem_of(a, w, bias))(a, w, bias)


def dense_by(split_k):
    tile = Tile(256, 128, warpgroups_n=2, split_k=split_k, persistent=split_k == 1)

    def multiply(a, w, bias=None):
        problem = problem_of(a, w := prepared(w), bias, rows=512)
        assert decodes_to_fp8(problem, tile)
        return HopperMM().plan_with(problem, tile)(a, w, bias)

    return pytest.param(multiply, id=f"dense-{split_k}")


def grouped(a, w, bias=None):
    with lowprec.override(lowprec_backend="grouped_mm=hopper"):
        stack = lowprec.prepare(lowprec.stack([w]))
        return lowprec.grouped_mm(a, stack, indices([a.shape[0]]), bias=None if bias is None else bias[None])


def grouped_by(tile):
    def multiply(*operands):
        with mock.patch.object(grouped_tiles, "ranked_tiles", return_value=[tile]):
            return grouped(*operands)

    return pytest.param(multiply, id=str(tile))


# The shorter tile scales its sums, and the taller its weights.
every_kernel = pytest.mark.parametrize(
    "multiply",
    [
        recoded,
        dense_by(1),
        dense_by(4),
        grouped_by(grouped_tiles.Tile(32, 4)),
        grouped_by(grouped_tiles.Tile(96, 3)),
    ],
)


def with_scales(scale):
    """Every code in every block, in another order in each row."""
    codes = torch.stack([torch.randperm(32, device=DEVICE) % 16 for _ in range(N)]).repeat(1, K // 32)
    data = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return lowprec.QuantizedTensor.from_parts(data, scale.to(torch.uint8).view(torch.float8_e8m0fnu), "mxfp4")


def assert_exact(multiply, w):
    ones = torch.eye(K, device=DEVICE).to(FN)
    a = lowprec.QuantizedTensor.from_parts(ones, torch.ones(K, 1, device=DEVICE), "fp8_token")
    assert torch.equal(multiply(a, w).T, w.dequantize(BF16))


@pytest.mark.gpu
@on_hopper
@every_kernel
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(600, N, K, BF16), (1, 32, 64, BF16), (3, 96, 2880, FP16), (500, 9024, 832, BF16)],
)
def test_it_gives_the_product(multiply, m, n, k, dtype):
    a = lowprec.quantize(uneven(m, k, dtype=dtype) / 8, "fp8_token")
    weight = uneven(n, k) / 8
    weight[-1, -32:] *= 2.0**-20
    w = lowprec.quantize(weight, "mxfp4")
    bias = gaussian(n, dtype=dtype)
    assert_rows_close(multiply(a, w, bias), exact_product(a, w, bias), 5e-3)


@pytest.mark.gpu
@on_hopper
@every_kernel
@pytest.mark.parametrize("block", [0, 5, 9])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [*((120, odd) for odd in (0, 105, 106, 108, 109, 124, 131, 132, 240)), (2, 2), (5, 250), (250, 250)],
)
def test_each_weight_comes_out_exactly_whatever_its_row_spans(multiply, usual, odd, block):
    scale = torch.full((N, K // 32), usual, device=DEVICE)
    scale[70, block] = odd
    assert_exact(multiply, with_scales(scale))


@pytest.mark.gpu
@on_hopper
@every_kernel
@pytest.mark.parametrize("stride", [1, 3, 6])
def test_each_weight_comes_out_exactly_while_its_rows_scales_wander(multiply, stride):
    steps = torch.randint(-stride, stride + 1, (N, K // 32), device=DEVICE)
    assert_exact(multiply, with_scales(120 + steps.cumsum(1)))


@pytest.mark.gpu
@on_hopper
@every_kernel
@pytest.mark.parametrize("usual", [3, 120, 250])
def test_a_nan_scale_spoils_its_own_channel_alone(multiply, usual):
    scale = torch.full((N, K // 32), usual, device=DEVICE)
    scale[70, 9] = 255
    a = lowprec.QuantizedTensor.from_parts(
        torch.eye(5, K, device=DEVICE).to(FN), torch.ones(5, 1, device=DEVICE), "fp8_token"
    )
    out = multiply(a, with_scales(scale))
    assert out[:, 70].isnan().all() and out.isnan().sum() == 5


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("row", "span", "redone"), [(70, 14, []), (70, 15, range(64, 128)), (N - 1, 15, range(128, N))]
)
def test_only_the_tiles_of_a_wide_row_take_the_slower_path(row, span, redone, monkeypatch):
    zeros = lambda *tensors: tensors[-1].zero_()  # noqa: E731
    monkeypatch.setattr("lowprec.backends.nvidia.hopper.gemm.HopperKernel.bind", lambda *_: zeros)
    # Neighbouring rows lie far apart, so that one with another's scale would show.
    scale = (80 + torch.arange(N, device=DEVICE) * 23 % 96)[:, None].repeat(1, K // 32)
    scale[row, 9] -= span
    out = recoded(lowprec.quantize(gaussian(5, K), "fp8_token"), with_scales(scale))
    assert out.ne(0).any(0).nonzero().flatten().tolist() == list(redone)


def test_the_slower_path_overwrites_the_tiles_of_the_inexact_bands():
    from lowprec.backends.triton.gemm.redo import bind_redo

    a, bias = lowprec.quantize(uneven(130, K), "fp8_token"), gaussian(N)
    w = prepared(lowprec.quantize(uneven(N, K), "mxfp4"))
    out = torch.zeros(130, N, dtype=BF16, device=DEVICE)
    redo = bind_redo(mm_problem(real_target(a.device), a, w, bias, BF16), Activations(a.data, a.scale))
    redo(a.data, a.scale, w.data, w.scale, indices([0] * 9 + [1]), bias, out)
    assert not out[:, :128].any()
    assert_rows_close(out[:, 128:], exact_product(a, w, bias)[:, 128:])


@pytest.mark.parametrize("other", [{"rows": 512}, {"fp8": FNUZ}, {"linear": True}], ids=str)
def test_no_other_call_is_recoded_and_a_known_answer_takes_its_calls_path(other):
    def recodes(fp8=FN, linear=False, rows=1024):
        a = lowprec.quantize(gaussian(1, K), "fp8_token", fp8_dtype=fp8)
        w = lowprec.quantize(gaussian(N, K), "mxfp4")
        problem = problem_of(a, w if linear else prepared(w), rows=rows)
        return {recodes_weight(problem), recodes_weight(known_answer(HopperMM(), problem))}

    assert recodes() == {True} and recodes(**other) == {False}


@pytest.mark.parametrize(
    ("rows", "n", "fp8", "expected"),
    [(256, 28672, FN, True), (256, 28672, FNUZ, False), (128, 28672, FN, False), (256, 6144, FN, False)],
    ids=str,
)
def test_fewer_rows_take_the_fp8_tensor_cores_where_the_tallest_tile_pays(rows, n, fp8, expected):
    a = lowprec.quantize(gaussian(1, K), "fp8_token", fp8_dtype=fp8)
    w = prepared(lowprec.quantize(gaussian(N, K), "mxfp4"))
    problem = problem_of(a, w, rows=rows)._replace(n=n, k=4096)
    assert decodes_to_fp8(problem, choose_tile(problem, H100)) == expected


@pytest.mark.parametrize(("rows", "k"), [(3, K), (2, 16448), (40, K), (300, K)])
def test_a_fused_call_has_the_bits_of_its_two_steps(rows, k):
    x, w = uneven(rows, k), prepared(lowprec.quantize(uneven(32, k), "mxfp4"))
    x[-1, 5] = torch.nan
    with lowprec.override(lowprec_disabled_backends="reference"):
        apart = lowprec.scaled_mm(lowprec.quantize(x, "fp8_token"), w)
        fused = lowprec.linear(x, w, activations="fp8_token")
    torch.testing.assert_close(fused, apart, rtol=0, atol=0, equal_nan=True)
    assert fused[-1].isnan().all() and fused[:-1].isfinite().all()
