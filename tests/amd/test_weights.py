"""Padded and pre-shuffled weights, fn and fnuz, and what torch's product takes on ROCm."""

import copy
import pickle
from functools import partial

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from lowprec.errors import ArgumentError
from lowprec.formats.layouts import AITER_TILES
from lowprec.nn import Linear
from lowprec.testing import pretend
from tests.amd.support import FP8_OF, each_own_backend, prepared_on, quantized, with_poisoned_gaps
from tests.helpers import paged
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    assert_same_bytes,
    assert_same_values,
    every_byte,
    every_fp8_format,
    exact_product,
    float64,
    gaussian,
    needs_triton,
    operands,
    raw,
    row,
    uneven,
)

pytestmark = pytest.mark.amd
# Somewhere other than DEVICE. Without a GPU, a move shows its types and strides but not its values.
ELSEWHERE = "cpu" if DEVICE == "cuda" else "meta"
both_ways = pytest.mark.parametrize(("source", "chip"), [(FN, "gfx942"), (FNUZ, "gfx950")], ids=str)


def weight(*shape, format="fp8_token", fp8_dtype=FNUZ):
    return quantized(uneven(*shape), format, fp8_dtype=fp8_dtype)


def row_stride(layer):
    return layer.weight.data.stride(0)


@every_fp8_format
@pytest.mark.parametrize("shape", [(3, 512), (2, 3, 1024)], ids=str)
def test_padding_gives_the_same_bytes_in_new_storage_with_a_longer_stride(format, shape):
    w = weight(*shape, format=format)
    padded = prepared_on("gfx942", w)
    assert padded.data.stride()[-2:] == (shape[-1] + 256, 1) and padded.data.data_ptr() != w.data.data_ptr()
    assert_same_bytes(padded, w)
    assert prepared_on("gfx942", padded).data.data_ptr() == padded.data.data_ptr()


@pytest.mark.parametrize(
    ("chip", "k", "flag", "stride"),
    [
        ("gfx950", 512, True, 768),
        ("gfx90a", 512, True, 768),
        ("gfx1201", 512, True, 768),
        ("gfx942", 512, False, 512),
        ("gfx942", 256, True, 256),
        ("gfx942", 768, True, 768),
        ("sm_90", 512, True, 512),
    ],
)
def test_padding_needs_rocm_the_flag_and_a_stride_that_512_divides(chip, k, flag, stride):
    w = weight(4, k)
    ready = prepared_on(chip, w, vllm_rocm_fp8_padding=flag)
    assert ready.data.stride(0) == stride
    assert (ready.data.data_ptr() == w.data.data_ptr()) == (stride == k)


def test_nvfp4_is_not_padded():
    w = quantized(uneven(16, 1024), "nvfp4")
    assert prepared_on("gfx942", w).data.data_ptr() == w.data.data_ptr()


@pytest.mark.parametrize(
    ("format", "flags", "stride"),
    [
        ("fp8_token", {}, 512),
        ("fp8_tensor", {}, 512),
        ("fp8_block", {}, 768),
        ("fp8_token", {"vllm_rocm_use_aiter_linear": False}, 768),
        ("fp8_token", {"lowprec_disabled_backends": "aiter"}, 768),
    ],
)
def test_a_weight_stays_dense_only_if_aiters_dense_kernel_will_read_it(install, format, flags, stride):
    install()
    ready = prepared_on("gfx942", weight(48, 512, format=format), vllm_rocm_use_aiter=True, **flags)
    assert ready.data.stride(0) == stride


@pytest.mark.fault(kind="padded-stride")
@each_own_backend
@pytest.mark.parametrize("recipe", ["fp8_w8a16", "fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block"])
def test_nan_between_the_rows_changes_no_result(backend, recipe):
    a, w = operands(recipe, uneven(3, 512, dtype=FP16), uneven(64, 512), fp8_dtype=FNUZ)
    padded = with_poisoned_gaps(w, 768)
    with lowprec.override(lowprec_backend=backend):
        assert_rows_close(lowprec.scaled_mm(a, padded), exact_product(a, w))
        assert_same_values(padded.dequantize(), w.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8_w8a8", "fp8_w8a8_tensor"])
def test_nan_between_the_rows_changes_no_result_of_torch(recipe):
    a, w = operands(recipe, uneven(3, 512), uneven(64, 512))
    if lowprec.platform.target_of(w.device).fp8_mma_dtype is None:
        pytest.skip("needs an FP8 matrix unit")
    with lowprec.override(lowprec_backend="torch"):
        assert_rows_close(lowprec.scaled_mm(a, with_poisoned_gaps(w, 768)), exact_product(a, w))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.to(DEVICE),
        lambda layer: layer.half(),
        lambda layer: layer.to(ELSEWHERE).to_empty(device=DEVICE),
        lambda layer: layer.to_empty(device=DEVICE),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
    ],
    ids=["to", "half", "there and back", "to_empty", "deepcopy", "pickle"],
)
def test_a_layer_keeps_its_padding_and_loads_into_it(change):
    with pretend("gfx942"):
        layer, other = change(Linear(weight(8, 512))), Linear(weight(8, 512))
        address = layer.weight.data.data_ptr()
        layer.load_state_dict(other.state_dict())
    assert (row_stride(layer), layer.weight.data.data_ptr()) == (768, address)
    assert_same_bytes(layer.weight, other.weight)


def test_a_layer_is_padded_on_rocm_and_dense_once_it_leaves():
    with pretend("gfx942", device=ELSEWHERE), pretend("sm_90", device=DEVICE):
        layer = Linear(weight(8, 512))
        assert row_stride(layer) == 512
        assert row_stride(layer.to(ELSEWHERE)) == 768
        assert row_stride(layer.to_empty(device=DEVICE)) == 512


@pytest.mark.parametrize("use_aiter", [False, True])
def test_copies_and_state_dicts_of_a_prepared_layer_have_the_plain_bytes(install, use_aiter):
    install()
    w = weight(128, 512)
    with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=use_aiter):
        layer, fresh = Linear(w), Linear(weight(128, 512))
        state = layer.state_dict()
        fresh.load_state_dict(state)
        twin = copy.deepcopy(layer)
    assert state["qweight.data"].is_contiguous()
    codes, scales = state["qweight.data"].view(FNUZ), state["qweight.scale"].view(torch.float32)
    assert_same_bytes(QuantizedTensor.from_parts(codes, scales, w.format), w)
    for other in (fresh, twin):
        assert (other.weight.layout == AITER_TILES) == use_aiter
        assert_same_bytes(other.weight.with_layout("linear"), w)


@each_own_backend
@pytest.mark.parametrize(("m", "activations"), [(3, None), (3, "fp8_token"), (3, "fp8_group"), (257, None)])
def test_a_weight_prepared_for_aiter_runs_without_it(install, backend, m, activations):
    install()
    w, x = weight(256, 192), uneven(m, 192, dtype=BF16 if m > 256 else FP16)
    ready = prepared_on("gfx942", w, vllm_rocm_use_aiter=True)
    assert ready.layout == AITER_TILES and not torch.equal(raw(ready.data), raw(w.data))
    a = x if activations is None else quantized(x, activations, fp8_dtype=FNUZ)
    with lowprec.override(lowprec_backend=backend):
        assert_rows_close(lowprec.scaled_mm(a, ready), exact_product(a, w))
        assert_same_values(ready.dequantize(), w.dequantize())


@needs_triton
def test_once_aiter_is_off_its_weight_goes_to_triton_until_it_is_prepared_again(install):
    install()
    w, a = weight(128, 512), weight(4, 512)
    ready = prepared_on("gfx942", w, vllm_rocm_use_aiter=True)
    with pretend("gfx942"):
        choice, again = lowprec.explain(lowprec.scaled_mm, a, ready), lowprec.prepare(ready)
        assert choice.backend == "triton" and "prepared for AITER" in choice.rejected["torch"][0]
        assert lowprec.explain(lowprec.scaled_mm, a, again).backend == "torch"
    assert_same_bytes(again, w)


@pytest.mark.fault(kind="negative-zero")
@pytest.mark.parametrize(
    ("source", "other", "scale", "changes"),
    [(FN, FNUZ, 2, {0x7F: 0x80, 0x80: 0, 0xFF: 0x80}), (FNUZ, FN, 0.5, {0x7F: 0x77, 0x80: 0x7F, 0xFF: 0xF7})],
    ids=["to fnuz", "to fn"],
)
def test_converting_changes_only_the_bytes_that_mean_something_else(source, other, scale, changes):
    ones = torch.ones(256, 1, device=DEVICE)
    q = QuantizedTensor.from_parts(every_byte().view(source).view(256, 1), ones, "fp8_token")
    converted = q.to(fp8_dtype=other)
    assert raw(converted.data).flatten().tolist() == [changes.get(byte, byte) for byte in range(256)]
    assert (converted.data.dtype, converted.scale[1].item()) == (other, scale)
    assert_same_values(float64(converted), float64(q))


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_token", "fp8_group", "fp8_block"])
def test_fnuz_240_survives_a_move_to_fn_and_only_its_blocks_tiny_codes_round(format):
    codes = every_byte().repeat(130, 1)
    codes[1:] = codes[1:].clamp(max=0x7E)
    scale = lowprec.quantize(torch.ones(130, 256, device=DEVICE), format).scale.fill_(1)
    q = QuantizedTensor.from_parts(codes.view(FNUZ), scale, format)
    before, after = float64(q), float64(q.to(fp8_dtype=FN))
    assert after[0, [0x7F, 0xFF]].tolist() == [240, -240]
    tiny = before.abs() < 2**-6
    assert_same_values(after[~tiny], before[~tiny])
    assert_same_values(after[0][tiny[0]], before[0][tiny[0]].float().to(FN).double())
    assert format == "fp8_tensor" or after[-1].equal(before[-1])


@pytest.mark.fault(kind="negative-zero")
@pytest.mark.fault(kind="two-maxima")
@each_own_backend
def test_on_mi300_there_is_no_negative_zero_and_the_top_is_224(backend):
    with pretend("gfx942"), lowprec.override(lowprec_backend=backend):
        small = lowprec.quantize(row([-1e-6, 248, -1e4]), "fp8_tensor", scale=1.0)
        large = lowprec.quantize(row([448]), "fp8_tensor")
    assert small.data.dtype == FNUZ and raw(small.data)[:3].tolist() == [0, 0x7E, 0xFE]
    assert (large.scale.item(), raw(large.data)[0]) == (2, 0x7E)


@pytest.mark.fault(kind="fn-as-fnuz")
@each_own_backend
@pytest.mark.parametrize(
    ("a_dtype", "w_dtype", "expected"), [(FN, FNUZ, 32), (FNUZ, FN, 32), (FNUZ, FNUZ, 16)], ids=str
)
def test_byte_0x38_is_1_in_fn_and_a_half_in_fnuz(backend, a_dtype, w_dtype, expected):
    codes, one = torch.full((16, 64), 0x38, dtype=torch.uint8, device=DEVICE), torch.ones(1, device=DEVICE)
    a, w = (QuantizedTensor.from_parts(codes.view(dtype), one, "fp8_tensor") for dtype in (a_dtype, w_dtype))
    with lowprec.override(lowprec_backend=backend):
        assert (lowprec.scaled_mm(a, w, out_dtype=FP16) == expected).all()


@pytest.mark.fault(kind="fn-as-fnuz")
def test_bytes_of_no_stated_type_are_refused():
    case = paged.batch([5])
    with pytest.raises(ArgumentError, match="say which its bytes are"):
        case.run(key_cache=case.key_cache.view(torch.uint8), value_cache=case.value_cache.view(torch.uint8))
    with pytest.raises(ArgumentError, match=r"not torch\.uint8"):
        QuantizedTensor.from_parts(every_byte(), torch.ones(1, device=DEVICE), "fp8_tensor")


@both_ways
@every_fp8_format
def test_a_tensor_that_moves_takes_the_chips_type_and_keeps_its_values(source, chip, format):
    w = weight(5, 200, format=format, fp8_dtype=source)
    with pretend(chip):
        moved = w.to(DEVICE)
    assert moved.data.dtype == FP8_OF[chip] != source
    assert_same_values(float64(moved), float64(w))


def test_a_chip_without_an_fp8_unit_takes_either_type():
    with pretend("gfx90a"):
        assert [weight(2, 16, fp8_dtype=dtype).to(DEVICE).data.dtype for dtype in (FN, FNUZ)] == [FN, FNUZ]


def static_layer(fp8_dtype, input_scale=None):
    """Its input scale covers values up to 3.5, so that a wrong one clips them differently."""
    input_scale = input_scale or 2**-7 * (2 if fp8_dtype == FNUZ else 1)
    return Linear(weight(16, 64, fp8_dtype=fp8_dtype), None, "fp8_tensor", input_scale)


def output(layer, x):
    with lowprec.override(lowprec_backend="reference"):
        return layer(x.to(layer.weight.device))


@both_ways
def test_layers_that_move_convert_their_shared_weight_and_each_input_scale_once(source, chip):
    pair, x = torch.nn.ModuleList([static_layer(source), static_layer(source)]), 3 * gaussian(4, 64)
    pair[1].qweight = pair[0].qweight
    expected = output(pair[0], x)
    with pretend(chip, device=ELSEWHERE):
        pair.to(ELSEWHERE).half()
    assert pair[1].weight.data.dtype == FP8_OF[chip] and pair[1].qweight is pair[0].qweight
    for layer in pair if ELSEWHERE != "meta" else ():
        assert layer.input_scale.item() == static_layer(FP8_OF[chip]).input_scale.item()
        assert_rows_close(output(layer, x), expected)


@both_ways
def test_a_cast_converts_nothing(source, chip):
    layer = static_layer(source)
    scale = layer.input_scale.item()
    with pretend(chip):
        layer.half()
    assert (layer.weight.data.dtype, layer.input_scale.item()) == (source, scale)


@both_ways
@pytest.mark.parametrize("assign", [False, True])
def test_loading_converts_the_input_scale_with_the_weight(source, chip, assign):
    saved, layer, x = static_layer(source), static_layer(FP8_OF[chip], 1.0), 3 * gaussian(4, 64)
    state, expected = saved.state_dict(), output(saved, x)
    with pretend(chip):
        layer.load_state_dict(state, assign=assign)
    assert layer.weight.data.dtype == FP8_OF[chip]
    assert_same_values(output(layer, x), expected)
    assert_same_values(state["input_scale"], static_layer(source).input_scale)


@both_ways
@pytest.mark.parametrize("saved_as", [FN, FNUZ], ids=str)
def test_a_layer_from_the_meta_device_takes_the_type_of_the_chip_that_it_lands_on(source, chip, saved_as):
    saved, layer, x = static_layer(saved_as), static_layer(source).to("meta"), 3 * gaussian(4, 64)
    with pretend(chip, device=DEVICE):
        layer.load_state_dict(saved.state_dict(), assign=True)
    assert layer.half().weight.data.dtype == FP8_OF[chip]
    assert_same_values(output(layer, x), output(saved, x))


def by_state_dict(layer, assign=False):
    state = layer.state_dict()

    def arrive():
        new = Linear(layer.weight, None, "fp8_tensor", 1.0).to("meta" if assign else DEVICE)
        new.load_state_dict(state, assign=assign)
        return new

    return arrive


@pytest.mark.parametrize(
    "travel",
    [
        by_state_dict,
        partial(by_state_dict, assign=True),
        lambda layer: partial(pickle.loads, pickle.dumps(layer)),
        lambda layer: partial(layer.to, DEVICE),
    ],
    ids=["state dict", "assigned", "pickle", "move"],
)
@pytest.mark.parametrize("destination", ["gfx942", "gfx950"])
@pytest.mark.parametrize("origin", ["gfx942", "gfx950"])
def test_an_nvfp4_layers_static_fp8_scale_covers_the_same_inputs_on_another_chip(origin, destination, travel):
    scales, x = {"gfx942": 2**-6, "gfx950": 2**-7}, 3 * gaussian(4, 64)
    with pretend(origin):
        layer = Linear(quantized(gaussian(16, 64), "nvfp4"), None, "fp8_tensor", scales[origin])
        expected, arrive = output(layer, x), travel(layer)
        assert layer.input_scale == scales[origin]
    with pretend(destination):
        layer = arrive()
        assert layer.input_scale == layer.half().input_scale == scales[destination]
        assert_same_values(output(layer, x), expected)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_state_dict_that_does_not_name_its_scales_type_keeps_the_scale(chip):
    with pretend(chip):
        saved, new = (
            Linear(quantized(gaussian(16, 64), "nvfp4"), None, "fp8_tensor", s) for s in (0.25, 1.0)
        )
        new.load_state_dict({key: value for key, value in saved.state_dict().items() if "record" not in key})
        assert new.input_scale == 0.25


@needs_triton
@pytest.mark.parametrize(
    ("chip", "recipe", "shape", "options", "reason"),
    [
        ("gfx942", "fp8_w8a8", (16, 512), {}, None),
        ("gfx950", "fp8_w8a8", (16, 32), {"bias": BF16}, None),
        ("gfx1201", "fp8_w8a8_tensor", (16, 32), {"out_dtype": FP16}, None),
        ("gfx942", "fp8_w8a8_tensor", (16, 32), {"out_dtype": FP32}, None),
        ("gfx90a", "fp8_w8a8", (16, 32), {}, "no FP8 tensor cores"),
        ("gfx1100", "fp8_w8a8", (16, 32), {}, "no FP8 tensor cores"),
        ("gfx942", "fp8_w8a8", (16, 32), {"fp8_dtype": FN}, "multiplies only torch.float8_e4m3fnuz"),
        ("gfx950", "fp8_w8a8", (16, 32), {"fp8_dtype": FNUZ}, "multiplies only torch.float8_e4m3fn"),
        ("gfx942", "fp8_w8a8", (24, 32), {}, "multiple of 16"),
        ("gfx942", "fp8_w8a8", (16, 40), {}, "multiple of 16"),
        ("gfx942", "fp8_w8a8", (16, 32), {"out_dtype": FP16}, "need bfloat16 output"),
        ("gfx942", "fp8_w8a8_tensor", (16, 32), {"bias": FP16}, "bias must be"),
        ("gfx942", "fp8_w8a8_tensor", (16, 32), {"bias": FP32, "out_dtype": FP32}, "bias must be"),
        ("gfx950", "fp8_w8a8_block", (128, 128), {}, "block scales on sm_90 alone"),
        ("gfx950", "nvfp4_w4a4", (128, 128), {}, "gfx950"),
        ("gfx942", "fp8_w8a16", (16, 32), {}, "only FP8 by FP8"),
    ],
)
def test_torch_multiplies_within_its_rocm_limits_and_triton_outside(chip, recipe, shape, options, reason):
    fp8 = {} if "nvfp4" in recipe else {"fp8_dtype": options.get("fp8_dtype", FP8_OF.get(chip, FN))}
    a, w = operands(recipe, uneven(3, shape[1]), uneven(*shape), **fp8)
    bias = gaussian(shape[0], dtype=options["bias"]) if "bias" in options else None
    with pretend(chip):
        choice = lowprec.explain(lowprec.scaled_mm, a, lowprec.prepare(w), bias, options.get("out_dtype"))
    assert choice.backend == ("triton" if reason else "torch")
    assert not reason or reason in "; ".join(choice.rejected["torch"])
