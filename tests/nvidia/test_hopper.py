"""The `hopper` backend: when it is chosen, and that each of its tiles gives the product."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from lowprec.backends.nvidia.hopper import tiles
from lowprec.backends.portable.replay import Replay
from lowprec.dispatch import is_fused
from lowprec.envconfig import state
from lowprec.ops import products
from lowprec.platform import parse_target, real_target
from tests.support import (
    BF16,
    DEVICE,
    FNUZ,
    FP16,
    FP32,
    Sevens,
    assert_rows_close,
    exact_product,
    gaussian,
    needs_nvrtc,
    operands,
    uneven,
)

pytestmark = [pytest.mark.nvidia, needs_nvrtc]
on_hopper = pytest.mark.skipif(
    DEVICE == "cpu" or real_target(torch.device(DEVICE, 0)).sm != 90, reason="needs a Hopper GPU"
)
RECIPES = ("fp8_w8a8", "fp8_w8a8_block", "nvfp4_w4a16")
H100 = {1: 132, 2: 132, 3: 117, 4: 120}


def choice(recipe, m, n=256, k=256, target="sm_90", dtype=BF16, **options):
    with lowprec.testing.pretend(target):
        a, w = operands(recipe, gaussian(m, k, dtype=dtype), gaussian(n, k), **options)
        return lowprec.explain(lowprec.scaled_mm, a, w)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("nvfp4_w4a16", ["triton", "triton", "hopper", "hopper", "hopper", "triton"]),
        ("nvfp4_w4a4", ["triton", "triton", "hopper", "hopper", "hopper", "hopper"]),
        ("fp8_w8a8", ["triton", "hopper", "hopper", "hopper", "hopper", "torch"]),
        ("fp8_w8a8_block", ["triton", "hopper", "hopper", "hopper", "torch", "torch"]),
        ("fp8_w8a8_tensor", ["triton", "hopper", "hopper", "hopper", "torch", "torch"]),
        ("fp8_w8a16", ["triton"] * 6),
    ],
)
def test_it_is_chosen_at_the_row_counts_where_it_is_fastest(recipe, expected):
    assert [choice(recipe, m).backend for m in (4, 8, 32, 256, 512, 4096)] == expected


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        ("fp8_w8a8", {"target": "sm_100"}, "not sm_100"),
        ("fp8_w8a8", {"n": 130}, "multiple of 4"),
        ("fp8_w8a8", {"k": 136}, "K of 16"),
        ("fp8_w8a8", {"fp8_dtype": FNUZ}, "must both be"),
        ("fp8_w8a8", {"dtype": FP32}, "output is 16-bit"),
        ("nvfp4_w4a16", {"k": 80}, "not prepared"),
        ("nvfp4_w4a16", {"dtype": FP32}, "a is float32"),
    ],
)
def test_it_says_what_it_cannot_run(recipe, options, reason):
    assert reason in choice(recipe, 64, **options).rejected["hopper"][0]


@pytest.mark.parametrize(
    ("flags", "fused"),
    [
        ({}, True),
        ({"lowprec_backend": "quantize=triton"}, True),
        ({"lowprec_backend": "quantize=reference"}, False),
        ({"lowprec_disabled_backends": "triton"}, False),
        ({"lowprec_disabled_backends": "triton", "lowprec_backend": "scaled_mm=hopper"}, False),
    ],
)
def test_it_takes_over_the_quantize_only_where_that_would_be_tritons(flags, fused):
    x, w = gaussian(64, 256), lowprec.quantize(gaussian(256, 256), "fp8_token")
    request = products.activation_request(x, w, None, "fp8_token", None, None)
    with lowprec.testing.pretend("sm_90") as target, lowprec.override(**flags):
        assert lowprec.explain(lowprec.linear, x, w, activations="fp8_token").backend == "hopper"
        problem = products.linear_problem(target, x, request, w, None, BF16)
        assert is_fused(problem, "hopper", state.current()) == fused


def test_a_program_may_still_name_its_own_backend_hopper():
    a, w = operands("nvfp4_w4a16", gaussian(64, 256), gaussian(256, 256))
    before, remove = choice("nvfp4_w4a16", 64), lowprec.register_backend("hopper", Sevens())
    try:
        assert lowprec.scaled_mm(a, w).eq(7).all()
        with pytest.raises(ValueError, match="already"):
            lowprec.register_backend("hopper", Sevens())
    finally:
        remove()
    assert str(choice("nvfp4_w4a16", 64)) == str(before)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tile_never_needs_a_cluster_that_the_device_cannot_hold(recipe):
    a, w = operands(recipe, gaussian(1, 128), gaussian(128, 128))
    problem = products.mm_problem(parse_target("sm_90"), a, w, None, BF16)
    for rows, n in itertools.product((1, 16, 64, 256, 4096), (16, 4096, 128256)):
        sized = problem._replace(row_bucket=rows, n=n, k=4096)
        assert tiles.choose_tile(sized, {1: 14, 2: 14, 3: 0, 4: 0}).cluster <= 2
    # One wave of 30 clusters of four beats two waves of 32.
    sized = problem._replace(row_bucket=256, n=4096, k=14336)
    assert (tile := tiles.choose_tile(sized, H100)).blocks(256, 4096) <= H100[tile.cluster]


def sampled_tiles(recipe):
    """Every shape of block, with the kinds of cluster in turn."""
    every = {tile for rows in (16, 32, 512) for tile in tiles.candidates(recipe == "nvfp4_w4a16", rows)}
    shapes = [list(group) for _, group in itertools.groupby(sorted(every), lambda tile: tile[:5])]
    return [group[(turn + len(recipe)) % len(group)] for turn, group in enumerate(shapes)]


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("recipe", "tile"), [(recipe, tile) for recipe in RECIPES for tile in sampled_tiles(recipe)], ids=str
)
def test_every_tile_gives_the_product_of_ragged_shapes(recipe, tile, monkeypatch):
    monkeypatch.setattr("lowprec.backends.nvidia.hopper.products.choose_tile", lambda *_: tile)
    dtype = FP16 if tile.channels % 64 else BF16
    # The first goes round the ring and crosses the bands of scales. The last leaves splits with no step.
    for m, n, k in ((2 * tile.tokens + 3, 1040, 4160), (4 * tile.tokens, 272, 320), (1, 16, 64)):
        (a, w), bias = operands(recipe, uneven(m, k, dtype=dtype) / 8, uneven(n, k) / 8), gaussian(n)
        with lowprec.override(lowprec_backend="scaled_mm=hopper"):
            out = lowprec.scaled_mm(a, w, bias)
            assert torch.equal(out, lowprec.scaled_mm(a, w, bias))
        assert_rows_close(out, exact_product(a, w, bias))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_last_band_of_tokens_may_be_short(recipe):
    a, w = operands(recipe, uneven(4500, 256), uneven(784, 256))
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("activations", ["fp8_token", "fp8_tensor", "fp8_group", "nvfp4"])
def test_a_fused_call_has_the_bits_of_its_two_steps(activations):
    x, weights = uneven(100, 1024), "fp8_block" if activations == "fp8_group" else activations
    w = lowprec.prepare(lowprec.quantize(uneven(384, 1024), weights))
    assert lowprec.explain(lowprec.linear, x, w, activations=activations).backend == "hopper"
    apart = lowprec.scaled_mm(lowprec.quantize(x, activations), w)
    assert torch.equal(lowprec.linear(x, w, activations=activations), apart)


@pytest.mark.gpu
@on_hopper
def test_a_thread_that_has_made_no_cuda_call_can_multiply():
    a, w = operands("fp8_w8a8", uneven(40, 256), uneven(64, 256))
    lowprec.scaled_mm(a, w)
    with ThreadPoolExecutor(1) as pool:
        assert_rows_close(pool.submit(lowprec.scaled_mm, a, w).result(), exact_product(a, w))


@pytest.mark.gpu
@on_hopper
def test_its_first_call_may_be_captured():
    a, w = operands("nvfp4_w4a16", uneven(24, 512, dtype=FP16), uneven(96, 512))
    bias, graph = gaussian(96, dtype=FP32), torch.cuda.CUDAGraph()
    with lowprec.override(lowprec_backend="scaled_mm=hopper"), torch.cuda.graph(graph):
        out = lowprec.scaled_mm(a, w, bias)
    graph.replay()
    assert_rows_close(out, exact_product(a, w, bias))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_replays_its_launches_even_if_its_first_call_was_captured(recipe):
    layer = lowprec.nn.Linear.from_linear(torch.nn.Linear(256, 128, device=DEVICE, dtype=BF16), recipe)
    inputs = [uneven(40, 256) for _ in range(4)]
    with torch.no_grad(), lowprec.override(lowprec_backend="scaled_mm=hopper"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(inputs[0])
        for x in inputs:
            assert torch.equal(layer(x), layer.checked_forward(x))
        assert any(isinstance(each, Replay) for each in state.current().replays.values())
