"""The `hopper` backend: when it is chosen, and that each of its tiles gives the product."""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from lowprec.backends.nvidia.hopper import tiles
from lowprec.backends.nvidia.hopper.dense import HopperMM
from lowprec.dispatch import is_fused
from lowprec.envconfig import state
from lowprec.ops import gemm_problems
from lowprec.platform import parse_target
from tests.helpers.support import (
    BF16,
    DEVICE,
    FN,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    captured,
    exact_product,
    gaussian,
    needs_nvrtc,
    operands,
    uneven,
)
from tests.nvidia.hopper_facts import H100, RECIPES, WEIGHT_ONLY, every_mx_value, on_hopper

pytestmark = [pytest.mark.nvidia, needs_nvrtc]


def choice(recipe, m, n=256, k=256, target="sm_90", dtype=BF16, **options):
    with lowprec.testing.pretend(target):
        a, w = operands(recipe, gaussian(m, k, dtype=dtype), gaussian(n, k), **options)
        return lowprec.explain(lowprec.scaled_mm, a, w)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("nvfp4_w4a16", ["triton", "triton", "hopper", "hopper", "hopper", "hopper"]),
        ("nvfp4_w4a4", ["triton", "triton", "hopper", "hopper", "hopper", "hopper"]),
        ("fp8_w8a8", ["triton", "hopper", "hopper", "hopper", "hopper", "hopper"]),
        ("fp8_w8a8_block", ["triton", "hopper", "hopper", "hopper", "hopper", "hopper"]),
        ("fp8_w8a8_tensor", ["triton", "hopper", "hopper", "hopper", "torch", "torch"]),
        ("fp8_w8a16", ["triton", "triton", "hopper", "hopper", "hopper", "triton"]),
        ("mxfp4_w4a16", ["triton", "triton", "hopper", "hopper", "hopper", "hopper"]),
        ("mxfp4_w4a8_token", ["triton", "triton", "hopper", "hopper", "hopper", "hopper"]),
        ("mxfp8_w8a16", ["triton", "triton", "hopper", "hopper", "hopper", "triton"]),
    ],
)
def test_it_is_chosen_at_the_row_counts_where_it_is_fastest(recipe, expected):
    assert [choice(recipe, m).backend for m in (4, 8, 32, 256, 512, 4096)] == expected


@pytest.mark.parametrize(
    ("rows", "n", "k", "yields"),
    [
        (256, 8192, 28672, True),
        (128, 16384, 28672, False),
        (256, 3584, 18944, False),
        (256, 8192, 8192, False),
        (4096, 4096, 28672, False),
    ],
)
def test_it_leaves_a_long_fp8_product_to_torch_if_that_fills_the_chip(rows, n, k, yields):
    a, w = operands("fp8_w8a8_block", gaussian(1, 128), gaussian(128, 128))
    problem = gemm_problems.mm_problem(parse_target("sm_90"), a, w, None, BF16)._replace(
        row_bucket=rows, n=n, k=k
    )
    assert bool(HopperMM().drawbacks(problem, lowprec.settings())) == yields


@pytest.mark.parametrize(
    ("n", "k", "gate", "yields"),
    [
        (4096, 4096, None, False),
        (28672, 4096, "silu", False),
        (1024, 4096, None, False),
        (6144, 4096, None, True),
        (37888, 3584, None, True),
        (4096, 1024, None, True),
        (8192, 4096, "silu", True),
    ],
)
def test_under_cuda_graphs_it_takes_one_row_of_a_4_bit_weight_where_it_keeps_more_sms_busy(
    n, k, gate, yields
):
    with lowprec.testing.pretend("sm_90") as target:
        a, w = operands("nvfp4_w4a16", gaussian(1, 128), gaussian(128, 128))
    problem = gemm_problems.mm_problem(target, a, w, None, BF16)._replace(n=n, k=k, gate=gate)
    with lowprec.override(lowprec_cuda_graphs=True) as settings:
        assert bool(HopperMM().drawbacks(problem, settings)) == yields
    assert HopperMM().drawbacks(problem, lowprec.settings())


def test_it_keeps_many_rows_that_torch_cannot_take():
    assert choice("fp8_w8a8_tensor", 512, n=136).backend == "hopper"
    with lowprec.override(lowprec_disabled_backends="torch"):
        assert choice("fp8_w8a8_tensor", 512).backend == "hopper"


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        ("fp8_w8a8", {"target": "sm_100"}, "not sm_100"),
        ("fp8_w8a8", {"n": 130}, "multiple of 4"),
        ("fp8_w8a8", {"k": 136}, "K of 16"),
        ("fp8_w8a8", {"fp8_dtype": FNUZ}, "codes must be"),
        ("fp8_w8a16", {"fp8_dtype": FNUZ}, "codes must be"),
        ("fp8_w8a16", {"dtype": FP32}, "a is float32"),
        ("fp8_w8a8", {"dtype": FP32}, "output is 16-bit"),
        ("nvfp4_w4a16", {"k": 80}, "not prepared"),
        ("nvfp4_w4a16", {"dtype": FP32}, "a is float32"),
        ("mxfp4_w4a16", {"k": 96}, "not prepared"),
        ("mxfp4_w4a16", {"dtype": FP16}, "a is float16"),
        ("mxfp8_w8a16", {"k": 320}, "K of 128"),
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
    request = gemm_problems.activation_request(x, w, "fp8_token", None, None)
    with lowprec.testing.pretend("sm_90") as target, lowprec.override(**flags):
        assert lowprec.explain(lowprec.linear, x, w, activations="fp8_token").backend == "hopper"
        problem = gemm_problems.linear_problem(target, x, request, w, None, BF16)
        assert is_fused(problem, "hopper", state.current()) == fused


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tile_never_needs_a_cluster_that_the_device_cannot_hold(recipe):
    a, w = operands(recipe, gaussian(1, 128), gaussian(128, 128))
    problem = gemm_problems.mm_problem(parse_target("sm_90"), a, w, None, BF16)
    for rows, n in itertools.product((1, 16, 64, 256, 4096), (16, 4096, 128256)):
        sized = problem._replace(row_bucket=rows, n=n, k=4096)
        assert tiles.choose_tile(sized, {1: 14, 2: 14, 3: 0, 4: 0}).cluster <= 2
    # One wave of 30 clusters of four beats two waves of 32.
    sized = problem._replace(row_bucket=256, n=4096, k=14336)
    assert (tile := tiles.choose_tile(sized, H100)).ctas(256, 4096) <= H100[tile.cluster]


def sampled_tiles(recipe):
    """Every shape of block and every kind of cluster, with each way out that it can have."""
    source, groups = WEIGHT_ONLY.get(recipe, tiles.Source.W8A8), defaultdict(list)
    for tile in sorted({tile for rows in (8, 16, 32, 512) for tile in tiles.candidates(source, rows, 256)}):
        groups[tile[:5], tile.persistent].append(tile)
        groups[tile[5:]].append(tile)
    return sorted({group[(turn + len(recipe)) % len(group)] for turn, group in enumerate(groups.values())})


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("recipe", "tile"), [(recipe, tile) for recipe in RECIPES for tile in sampled_tiles(recipe)], ids=str
)
def test_every_tile_gives_the_product_of_ragged_shapes(recipe, tile, monkeypatch):
    monkeypatch.setattr("lowprec.backends.nvidia.hopper.gemm.choose_tile", lambda *_: tile)
    # With room for two clusters, a block that persists takes several turns, and not all take as many.
    room = {tile.cluster: 2 * tile.cluster}
    monkeypatch.setattr("lowprec.backends.nvidia.hopper.gemm._resident_ctas", lambda *_: room)
    is_odd = tile.block_n % 64 or tile.warpgroups_n == 3
    dtype = FP16 if is_odd and not recipe.startswith("mx") else BF16
    # The first goes round the ring and crosses the bands of scales. The last leaves splits with no step.
    shapes = ((2 * tile.block_m + 3, 1040, 4160), (4 * tile.block_m, 272, 320), (600, 2064, 64), (1, 16, 64))
    for m, n, k in shapes:
        k += -k % 128 if recipe == "mxfp8_w8a16" else 0
        (a, w), bias = operands(recipe, uneven(m, k, dtype=dtype) / 8, uneven(n, k) / 8), gaussian(n)
        with lowprec.override(lowprec_backend="scaled_mm=hopper"):
            out = lowprec.scaled_mm(a, w, bias)
            assert torch.equal(out, lowprec.scaled_mm(a, w, bias))
        assert_rows_close(out, exact_product(a, w, bias))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_last_band_of_tokens_may_be_short(recipe):
    a, w = operands(recipe, uneven(4500, 512), uneven(1808, 512))
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("m", [1020, 1028, 1030])
@pytest.mark.parametrize(
    "tile",
    [
        tiles.Tile(128, 256, warpgroups_n=2, multicast_b=2, persistent=True),
        tiles.Tile(128, 256, warpgroups_n=2, multicast_a=2, persistent=True),
        tiles.Tile(128, 80, warpgroups_m=2, multicast_a=2, multicast_b=2),
        tiles.Tile(256, 96, warpgroups_m=2, split_k=2),
    ],
    ids=str,
)
def test_a_tall_tile_reads_group_scales_by_columns_whether_or_not_tma_can(m, tile, monkeypatch):
    monkeypatch.setattr("lowprec.backends.nvidia.hopper.gemm.choose_tile", lambda *_: tile)
    x, w, bias = uneven(m, 832), lowprec.quantize(uneven(4360, 832), "fp8_block"), gaussian(4360)
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        out = lowprec.linear(x, w, bias, activations="fp8_group")
    assert_rows_close(out, exact_product(lowprec.quantize(x, "fp8_group"), w, bias))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4_w4a16"])
@pytest.mark.parametrize(("block_m", "warpgroups"), [(8, 3), (16, 2), (64, 4)])
def test_a_persistent_tile_pairs_the_gate_with_up(recipe, block_m, warpgroups, monkeypatch):
    tile = tiles.Tile(block_m, 64 * warpgroups, warpgroups_n=warpgroups, persistent=True)
    monkeypatch.setattr("lowprec.backends.nvidia.hopper.gemm.choose_tile", lambda *_: tile)
    x, w = operands(recipe, uneven(block_m - 3, 2112), uneven(2 * 1040, 2112))
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        out = lowprec.gated_linear(x, w)
        gate, up = lowprec.linear(x, w).double().chunk(2, 1)
    assert_rows_close(out, torch.nn.functional.silu(gate) * up)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_fp8_code_of_a_weight_is_decoded_exactly(dtype):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(FN)
    is_nan = codes.float().isnan()
    # Each code comes to each column. The two NaNs get a row each, which they spoil.
    finite = codes.view(torch.uint8).masked_fill(is_nan, 0)
    data = torch.stack([finite.roll(row) for row in range(260)])
    data[-2:, 77] = codes.view(torch.uint8)[is_nan]
    w = lowprec.QuantizedTensor.from_parts(data.view(FN), torch.ones(1, device=DEVICE), "fp8_tensor")
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        out = lowprec.scaled_mm(torch.eye(256, device=DEVICE, dtype=dtype), w).T
    assert torch.equal(out[:-2], data[:-2].view(FN).to(dtype)) and out[-2:].isnan().all()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_every_mx_code_is_decoded_exactly_under_every_scale(format):
    x, w, expected = every_mx_value(format)
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        torch.testing.assert_close(lowprec.scaled_mm(x, w).T, expected, rtol=0, atol=0, equal_nan=True)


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
def test_a_graph_takes_it_only_once_it_has_passed_its_known_answer():
    a, w = operands("nvfp4_w4a16", uneven(24, 512), uneven(96, 512))
    lowprec.reload()
    graph = torch.cuda.CUDAGraph()
    with (
        pytest.warns(lowprec.LowprecWarning, match="hopper is not used.*CUDA graph"),
        torch.cuda.graph(graph),
    ):
        out = lowprec.scaled_mm(a, w)
    graph.replay()
    assert_rows_close(out, exact_product(a, w))
    with lowprec.override(lowprec_backend="scaled_mm=hopper"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            a.neg()
            with pytest.raises(lowprec.LowprecError, match="before you capture"):
                lowprec.scaled_mm(a, w)
        expected = lowprec.scaled_mm(a, w)
        graph, out = captured(lambda: lowprec.scaled_mm(a, w))
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
@on_hopper
def test_the_known_answer_runs_the_tile_that_the_call_will(monkeypatch):
    chosen = []

    def choose_tile(*arguments):
        chosen.append(tiles.choose_tile(*arguments))
        return chosen[-1]

    monkeypatch.setattr("lowprec.backends.nvidia.hopper.gemm.choose_tile", choose_tile)
    lowprec.reload()
    for m in (32, 1024):
        lowprec.scaled_mm(*operands("nvfp4_w4a16", uneven(m, 4096), uneven(4096, 4096)))
    assert chosen[0] == chosen[1] != chosen[2] == chosen[3]
