"""vLLM's FP8 and ROCm functions."""

import pytest
import torch

import lowprec
from lowprec import compat
from lowprec.errors import ArgumentError, FlagError
from lowprec.testing import assert_within_budget, pretend
from tests.amd.support import FP8_OF, each_own_backend, quantized
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    NAN,
    assert_rows_close,
    assert_same_values,
    every_byte,
    exact_product,
    float64,
    gaussian,
    raw,
    uneven,
)

pytestmark = pytest.mark.amd
TOP = {FN: 448, FNUZ: 224}


@pytest.fixture(params=["gfx942", "gfx950"])
def fp8(request):
    with pretend(request.param):
        yield FP8_OF[request.param]


def floats(values):
    return torch.tensor(values, dtype=FP32, device=DEVICE)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def assert_same_codes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(raw(actual), raw(expected))


def codes_at(x, scale, fp8):
    """For scales that are powers of two, by which dividing is exact."""
    return (x.float() / scale).clamp(-TOP[fp8], TOP[fp8]).cpu().to(fp8)


@pytest.mark.parametrize("chip", FP8_OF)
def test_the_fp8_type_follows_the_chip(chip):
    with pretend(chip):
        assert compat.fp8_dtype() == FP8_OF[chip]


def test_flags_are_read_again_only_on_refresh(install, environment):
    install()
    with pretend("gfx942"):
        environment("VLLM_ROCM_USE_AITER", "True")
        assert compat.is_fp8bmm_enabled() is False
        compat.refresh_env_variables()
        assert compat.is_fp8bmm_enabled() is True
        environment("VLLM_ROCM_USE_AITER_FP8BMM", "maybe")
        with pytest.raises(FlagError, match="VLLM_ROCM_USE_AITER_FP8BMM"):
            compat.refresh_env_variables()
        assert compat.is_fp8bmm_enabled() is True
        environment("VLLM_ROCM_USE_AITER_FP8BMM", "0")
        compat.refresh_env_variables()
        assert compat.is_fp8bmm_enabled() is False


@pytest.mark.parametrize(
    ("per_token", "format", "shape"), [(False, "fp8_tensor", (1,)), (True, "fp8_token", (3, 1))]
)
def test_a_dynamic_scale_is_for_the_tensor_or_each_token(fp8, per_token, format, shape):
    x = uneven(3, 40)
    codes, scale = compat.scaled_fp8_quant(input=x, use_per_token_if_dynamic=per_token)
    assert_same_codes(codes, quantized(x, format, fp8_dtype=fp8).data)
    assert_within_budget(scale, float64(x).view(shape[0], -1).abs().amax(1).view(shape) / TOP[fp8], rtol=1e-7)


@pytest.mark.parametrize(
    ("shape", "group_shape", "spans"),
    [
        ((), None, (4, 32)),
        ((1,), (-1, -1), (4, 32)),
        ((4,), (1, -1), (1, 32)),
        ((32,), (-1, 1), (4, 1)),
        ((4, 1), None, (1, 32)),
        ((2, 2), None, (2, 16)),
        ((4, 2), (1, 16), (1, 16)),
    ],
    ids=str,
)
def test_a_static_scale_covers_its_group_and_comes_back(fp8, shape, group_shape, spans):
    x, scale = uneven(4, 32), (2.0 ** torch.randint(-9, -2, shape)).to(DEVICE)
    codes, returned = compat.scaled_fp8_quant(x, scale, group_shape=group_shape)
    spread = scale.view(4 // spans[0], -1).repeat_interleave(spans[0], 0).repeat_interleave(spans[1], 1)
    assert returned is scale
    assert_same_codes(codes, codes_at(x, spread, fp8))


def test_the_upper_bound_caps_a_tokens_amax(fp8):
    x = floats([[100, -7, 1, NAN], [3.5, 1, -0.5, 0]]).to(BF16)
    codes, scale = compat.scaled_fp8_quant(x, scale_ub=floats([7]), use_per_token_if_dynamic=True)
    assert_same_values(scale, floats([[7 / TOP[fp8]], [3.5 / TOP[fp8]]]))
    assert_same_values(codes.float() * scale, floats([[7, -7, 1, NAN], [3.5, 1, -0.5, 0]]))


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("options", [{}, {"use_per_token_if_dynamic": True}, {"scale": 0.5}], ids=str)
def test_token_padding_is_a_least_row_count_and_adds_zeros(options):
    x = uneven(3, 32)
    plain, _ = compat.scaled_fp8_quant(x, **options)
    codes, scale = compat.scaled_fp8_quant(x, num_token_padding=17, **options)
    assert len(codes) == 17 and not raw(codes[3:]).any() and (torch.as_tensor(scale) > 0).all()
    assert "use_per_token_if_dynamic" not in options or scale.shape == (17, 1)
    assert_same_codes(codes[:3], plain)
    assert_same_codes(compat.scaled_fp8_quant(x, num_token_padding=2, **options)[0], plain)


def test_codes_go_into_the_callers_buffer(fp8):
    x, first, second = uneven(3, 64), empty(3, 64, dtype=fp8), empty(3, 64, dtype=fp8)
    assert compat.scaled_fp8_quant(x, output=first)[0] is first
    assert compat.per_token_group_quant_fp8(x, 32, out_q=second)[0] is second
    assert_same_codes(first, quantized(x, "fp8_tensor").data)
    assert_same_codes(second, quantized(x, "fp8_group", group_size=32).data)


def test_no_tokens_give_empty_results(fp8):
    x = gaussian(0, 128)
    for codes, scale in (
        compat.scaled_fp8_quant(x, use_per_token_if_dynamic=True),
        compat.group_fp8_quant(x, 128, True),
    ):
        assert (codes.shape, codes.dtype, scale.shape) == ((0, 128), fp8, (0, 1))


@pytest.mark.parametrize(
    ("options", "strides"),
    [
        ({}, (6, 2, 1)),
        ({"column_major_scales": True}, (6, 1, 3)),
        ({"column_major_scales": True, "tma_aligned_scales": True}, (8, 1, 4)),
    ],
    ids=str,
)
def test_group_scales_have_the_strides_that_were_asked_for(fp8, options, strides):
    x = uneven(2, 3, 128)
    codes, scale = compat.per_token_group_quant_fp8(x, 64, **options)
    expected = quantized(x, "fp8_group", group_size=64, fp8_dtype=fp8)
    assert scale.stride() == strides
    assert_same_values(scale, expected.scale)
    assert_same_codes(codes, expected.data)


def test_the_maximum_follows_the_type_that_was_asked_for(fp8):
    other = FN if fp8 == FNUZ else FNUZ
    codes, scale = compat.per_token_group_quant_fp8(floats([[448, 1]]), 2, dtype=other)
    assert (codes.dtype, scale.item()) == (other, 448 / TOP[other])


def test_eps_is_the_least_amax(fp8):
    _, scale = compat.per_token_group_quant_fp8(floats([[0, 1, 28, 1]]), 2, eps=7.0)
    assert_same_values(scale, floats([[7 / TOP[fp8], 28 / TOP[fp8]]]))


def test_ue8m0_rounds_scales_up_to_powers_of_two(fp8):
    x = floats([[448, 1, 449, 3, 10, -2]])
    codes, scale = compat.per_token_group_quant_fp8(x, 2, use_ue8m0=True)
    assert_same_values(scale, floats([[1, 2, 2**-5]]) * (448 / TOP[fp8]))
    assert_same_codes(codes, codes_at(x, scale.repeat_interleave(2, 1), fp8))


def test_transposed_scales_lie_column_by_column_behind_row_major_strides(fp8):
    x = uneven(3, 256)
    expected, (codes, scale) = quantized(x, "fp8_group", fp8_dtype=fp8), compat.group_fp8_quant(input_2d=x)
    assert_same_codes(codes, expected.data)
    assert_same_values(scale, expected.scale)
    _, transposed = compat.group_fp8_quant(x, transpose_scale=True)
    assert (transposed.shape, transposed.stride()) == ((3, 2), (2, 1))
    assert_same_values(transposed.view(2, 3), scale.t())


@each_own_backend
@pytest.mark.parametrize("token_first", [False, True])
def test_the_batched_product_is_that_of_the_input_quantized_by_groups(fp8, backend, token_first):
    x, w, bias = uneven(2, 3, 160), quantized(uneven(2, 24, 160), "fp8_tensor"), 30 * gaussian(2, 1, 24)
    given = x.transpose(0, 1).contiguous() if token_first else x
    with lowprec.override(lowprec_backend=f"scaled_mm={backend}"):
        out = compat.triton_fp8_bmm(
            given, w.data, w.scale[0], 64, bias, FP16, transpose_bm=token_first, transpose_bm_in=token_first
        )
    assert out.is_contiguous() and (out.dtype, w.data.dtype) == (FP16, fp8)
    expected = exact_product(quantized(x, "fp8_group", group_size=64), w, bias)
    assert_rows_close(out.transpose(0, 1) if token_first else out, expected)


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("shape", [(2,), (2, 1, 1)], ids=str)
def test_each_batch_may_have_its_own_weight_scale(shape):
    x, codes, scales = (
        uneven(2, 3, 128),
        quantized(uneven(2, 16, 128), "fp8_tensor").data,
        floats([0.01, 0.3]),
    )
    out = compat.triton_fp8_bmm(x, codes, scales.view(shape))
    weights = float64(codes) * float64(scales).view(2, 1, 1)
    assert out.dtype == BF16
    assert_rows_close(out, exact_product(quantized(x, "fp8_group"), weights))


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_given_output_is_filled_in_its_own_type_and_nothing_around_it(dtype):
    x, w = uneven(2, 3, 128, dtype=dtype), quantized(uneven(2, 16, 128), "fp8_tensor")
    whole = empty(3, 2, 32, dtype=dtype).fill_(7)
    out = whole[..., :16]
    assert compat.triton_fp8_bmm(x, w.data, w.scale, transpose_bm=True, YQ=out) is out
    assert_rows_close(out.transpose(0, 1), exact_product(quantized(x, "fp8_group"), w))
    assert (whole[..., 16:] == 7).all()


def test_normalizing_keeps_every_value_and_leaves_its_arguments_alone():
    weight, scale = every_byte().view(FN), floats([3])
    codes, weight_scale, input_scale = compat.normalize_e4m3fn_to_e4m3fnuz(weight, scale, floats([5]))
    assert (codes.dtype, input_scale.item()) == (FNUZ, 10)
    assert_same_values(codes.float() * weight_scale, weight.float() * 3)
    assert raw(weight).tolist() == list(range(256)) and scale.item() == 3
    assert compat.normalize_e4m3fn_to_e4m3fnuz(weight, scale)[2] is None


@pytest.mark.parametrize(("dtype", "width", "stride"), [(FNUZ, 512, 768), (BF16, 256, 384)], ids=str)
def test_padding_adds_256_bytes_where_it_is_due_and_otherwise_returns_its_input(dtype, width, stride):
    weight = gaussian(4, width).to(dtype)
    with pretend("gfx942"):
        padded = compat.maybe_pad_fp8_weight(weight)
        for other in (padded, weight.t(), weight[0], weight[:0]):
            assert compat.maybe_pad_fp8_weight(other) is other
        with lowprec.override(vllm_rocm_fp8_padding=False):
            assert compat.maybe_pad_fp8_weight(weight) is weight
    with pretend("sm_90"):
        assert compat.maybe_pad_fp8_weight(weight) is weight
    assert padded.stride() == (stride, 1)
    assert_same_codes(padded, weight)


def bmm(**changes):
    arguments = {"X": gaussian(2, 3, 128), "WQ": empty(2, 16, 128, dtype=FN), "w_scale": floats(1)}
    return compat.triton_fp8_bmm(**arguments | changes)


BAD_CALLS = {
    r"input must have shape \[M, K\]": lambda x: compat.scaled_fp8_quant(x[None]),
    "input's dtype": lambda x: compat.scaled_fp8_quant(x.int()),
    "say what it spans": lambda x: compat.scaled_fp8_quant(x, floats([1] * 4)),
    "does not cover": lambda x: compat.scaled_fp8_quant(x, floats([[1]] * 3)),
    r"in groups of \(1, 64\)": lambda x: compat.scaled_fp8_quant(x, floats([1] * 4), group_shape=(1, 64)),
    "group_shape must be two sizes": lambda x: compat.scaled_fp8_quant(x, floats([1] * 4), group_shape=(1,)),
    "scale must be positive": lambda x: compat.scaled_fp8_quant(x, torch.zeros(1)),
    "scale_ub must be one value": lambda x: compat.scaled_fp8_quant(x, None, None, floats([1, 2]), True),
    "output is torch.float8_e4m3fn of": lambda x: compat.scaled_fp8_quant(x, output=empty(4, 128, dtype=FN)),
    "x has 128 columns": lambda x: compat.per_token_group_quant_fp8(x, 48),
    "group_size must be a positive": lambda x: compat.per_token_group_quant_fp8(x, 0),
    "eps must be positive": lambda x: compat.per_token_group_quant_fp8(x, 64, eps=-1.0),
    "not torch.int8": lambda x: compat.per_token_group_quant_fp8(x, 64, dtype=torch.int8),
    "out_q is .* of shape": lambda x: compat.per_token_group_quant_fp8(
        x, 64, out_q=empty(3, 128, dtype=FNUZ)
    ),
    "input_2d must have shape": lambda x: compat.group_fp8_quant(x[0]),
    "input_2d has 100 columns": lambda x: compat.group_fp8_quant(x[:, :100]),
    "X must have shape": lambda x: bmm(X=x),
    "X has shape": lambda x: bmm(X=x[None]),
    "WQ must have shape": lambda x: bmm(WQ=x.to(FN)),
    "not torch.uint8": lambda x: bmm(WQ=empty(2, 16, 128, dtype=torch.uint8)),
    "w_scale must be one value": lambda x: bmm(w_scale=floats([1, 2, 3])),
    "bias has shape": lambda x: bmm(bias=x),
    "splitK must be None": lambda x: bmm(splitK=2),
    "YQ is .* of shape": lambda x: bmm(YQ=empty(3, 2, 16)),
    "YQ's dtype": lambda x: bmm(YQ=empty(2, 3, 16, dtype=torch.int8)),
    "YQ is an expanded view": lambda x: bmm(YQ=empty(1, 3, 16).expand(2, -1, -1)),
    "weight must be torch.float8_e4m3fn,": lambda x: compat.normalize_e4m3fn_to_e4m3fnuz(
        x.to(FNUZ), floats(1)
    ),
    "weight_scale must be a torch.Tensor": lambda x: compat.normalize_e4m3fn_to_e4m3fnuz(x.to(FN), None),
    "weight must be a torch.Tensor": lambda x: compat.maybe_pad_fp8_weight([1]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(message):
    with pretend("gfx942"), pytest.raises(ArgumentError, match=message):
        BAD_CALLS[message](gaussian(4, 128))


TRACEABLE = {
    "dynamic": lambda x, w, s: compat.scaled_fp8_quant(x, num_token_padding=5),
    "static": lambda x, w, s: compat.scaled_fp8_quant(x, s, num_token_padding=5),
    "static by rows": lambda x, w, s: compat.scaled_fp8_quant(x, s.expand(4), group_shape=(1, -1)),
    "bounded": lambda x, w, s: compat.scaled_fp8_quant(x, scale_ub=s, use_per_token_if_dynamic=True),
    "into a buffer": lambda x, w, s: compat.scaled_fp8_quant(
        x, output=torch.empty_like(x, dtype=compat.fp8_dtype())
    ),
    "groups": lambda x, w, s: compat.per_token_group_quant_fp8(x[:3], 64, 1e-3, None, True, True, None, True),
    "transposed": lambda x, w, s: compat.group_fp8_quant(x, 64, True),
    "bmm": lambda x, w, s: [compat.triton_fp8_bmm(x.view(2, 2, 128), w, s, transpose_bm=True)],
    "normalize": lambda x, w, s: compat.normalize_e4m3fn_to_e4m3fnuz(w, s, s),
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_one_graph_gives_eagers_bytes_and_strides(name):
    torch.compiler.reset()
    arguments = uneven(4, 128), gaussian(2, 16, 128).to(FN), floats([0.25])
    compiled = torch.compile(TRACEABLE[name], backend="aot_eager", fullgraph=True)
    with pretend("gfx942"):
        for actual, expected in zip(compiled(*arguments), TRACEABLE[name](*arguments), strict=True):
            assert actual.stride() == expected.stride()
            assert_same_codes(actual, expected)


def test_a_compiled_function_follows_a_change_of_pretence():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: (compat.scaled_fp8_quant(x)[0].dtype, compat.fp8_dtype()),
        backend="aot_eager",
        fullgraph=True,
    )
    assert compiled(gaussian(2, 32)) == (compat.fp8_dtype(),) * 2
    for chip in ("gfx942", "gfx950"):
        with pretend(chip):
            assert compiled(gaussian(2, 32)) == (FP8_OF[chip],) * 2


def test_what_reads_flags_or_files_follows_them_in_compiled_code(install):
    def ask(weight):
        compat.refresh_env_variables()
        return (
            compat.maybe_pad_fp8_weight(weight),
            compat.is_aiter_found_and_supported(),
            compat.is_fp8bmm_enabled(),
        )

    install()
    torch.compiler.reset()
    compiled, weight = torch.compile(ask, backend="aot_eager"), gaussian(4, 512).to(FNUZ)
    for on in (True, False):
        with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=on, vllm_rocm_fp8_padding=on):
            padded, found, enabled = compiled(weight)
        assert (padded.stride(0), found, enabled) == (768 if on else 512, True, on)
        assert_same_codes(padded, weight)
