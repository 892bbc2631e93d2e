"""`hopper`'s grouped GEMM: when it is chosen, and that each of its tiles gives the product."""

import itertools

import pytest
import torch

import lowprec
from lowprec.backends.nvidia.hopper import grouped_tiles
from lowprec.formats.recipes import RECIPES
from tests.helpers.paged import indices
from tests.helpers.support import (
    BF16,
    DEVICE,
    FNUZ,
    FP16,
    FP32,
    assert_rows_close,
    gaussian,
    needs_nvrtc,
    uneven,
)
from tests.nvidia.hopper_facts import EXPERTS_RECIPES, experts_problem, on_hopper, stack_of

pytestmark = [pytest.mark.nvidia, needs_nvrtc]


def choice(recipe, tokens=16, inner=128, target="sm_90", dtype=BF16, **options):
    with lowprec.testing.pretend(target):
        stacks = (stack_of(recipe, 2, *shape, **options) for shape in ((2 * inner, 128), (128, inner)))
        routing = (torch.zeros(tokens, 2, dtype=torch.int32, device=DEVICE), gaussian(tokens, 2))
        x = gaussian(tokens, 128, dtype=dtype)
        return lowprec.explain(lowprec.moe, x, *stacks, *routing, activations=RECIPES[recipe].activations)


@pytest.mark.parametrize("recipe", EXPERTS_RECIPES)
def test_it_takes_all_but_a_few_tokens(recipe):
    assert [choice(recipe, tokens).backend for tokens in (1, 4, 8, 4096)] == ["triton"] * 2 + ["hopper"] * 2


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        ("nvfp4_w4a16", {"target": "sm_89"}, "not sm_89"),
        ("nvfp4_w4a16", {"inner": 48}, "prepared for Hopper"),
        ("nvfp4_w4a16", {"dtype": FP32}, "a is float32"),
        ("mxfp4_w4a16", {"dtype": FP16}, "a is float16"),
        ("mxfp8_w8a16", {}, "4-bit"),
        ("fp8_w8a8", {"inner": 20}, "multiples of 16"),
        ("fp8_w8a8", {"fp8_dtype": FNUZ}, "codes must be"),
    ],
)
def test_it_says_what_it_cannot_run(recipe, options, reason):
    assert reason in choice(recipe, **options).rejected["hopper"][0]


def sampled_tiles(recipe):
    """Each count of warpgroups, with its shortest and its tallest tile."""
    tiles = grouped_tiles.candidates(experts_problem(recipe))
    by_count = (list(group) for _, group in itertools.groupby(tiles, lambda tile: tile.warpgroups))
    return [tile for group in by_count for tile in (group[0], group[-1])]


@pytest.fixture
def forced(tile, monkeypatch):
    monkeypatch.setattr(grouped_tiles, "ranked_tiles", lambda problem: [tile])
    with lowprec.override(lowprec_backend="grouped_mm=hopper,moe=hopper"):
        yield


def on_reference(function, *arguments, **options):
    with lowprec.override(lowprec_backend="reference"):
        return function(*arguments, **options).double().cpu()


@pytest.mark.gpu
@on_hopper
@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("recipe", "tile"), [(name, tile) for name in EXPERTS_RECIPES for tile in sampled_tiles(name)], ids=str
)
def test_every_tile_gives_the_product_at_each_of_its_widths(recipe, tile):
    # Over 32 groups, and more tiles than SMs. No tile divides N, and no step K.
    sizes = [*range(0, tile.block_m + 2, 7), 3 * tile.block_m + 5, *[1, 0] * 20]
    w, bias = stack_of(recipe, len(sizes), 1056, 320), gaussian(len(sizes), 1056)
    arguments = (uneven(sum(sizes) + 3, 320), w, indices(list(itertools.accumulate(sizes))))
    options = {"bias": bias, "activations": RECIPES[recipe].activations}
    out = lowprec.grouped_mm(*arguments, **options)
    assert torch.equal(out, lowprec.grouped_mm(*arguments, **options))
    assert_rows_close(out, on_reference(lowprec.grouped_mm, *arguments, **options, out_dtype=FP32))


@pytest.mark.gpu
@on_hopper
@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("tile", [grouped_tiles.Tile(32, count) for count in (2, 3, 4)], ids=str)
@pytest.mark.parametrize(
    ("recipe", "act_fn", "dtype"),
    [
        ("nvfp4_w4a16", "gelu", FP16),
        ("mxfp4_w4a16", lowprec.SwiGLU(1.702, 1.5, 1.0), BF16),
        ("fp8_w8a16", "gelu_tanh", FP16),
        ("fp8_w8a16", "relu2", BF16),
    ],
)
def test_the_epilogue_pairs_gate_and_up_in_every_tile(recipe, act_fn, dtype):
    rows = 320 if act_fn == "relu2" else 640
    ids = torch.randint(-1, 6, (70, 2), device=DEVICE)
    stacks = (stack_of(recipe, 5, rows, 192), stack_of(recipe, 5, 192, 320))
    arguments = (gaussian(70, 192, dtype=dtype), *stacks, ids, gaussian(70, 2).abs())
    options = {"act_fn": act_fn, "gate_up_bias": gaussian(5, rows, dtype=dtype)}
    assert_rows_close(
        lowprec.moe(*arguments, **options), on_reference(lowprec.moe, *arguments, **options), 1e-2
    )
