"""Which calls and which tiles are tried."""

import random

import pytest
import torch

import lowprec
from lowprec.backends import tuned
from lowprec.backends.triton import TritonMM
from lowprec.backends.triton.experts.backend import TritonMoE
from lowprec.formats.recipes import RECIPES
from lowprec.platform import real_target
from lowprec.testing.chips import can_run_kernels_of, default_device, with_kernels_of
from lowprec.tuning import calls, trials
from lowprec.tuning.calls import ExpertsCall, LinearCall
from lowprec.tuning.layers import layers_of
from tests.helpers.support import needs_triton
from tests.helpers.tiny_models import tiny_llama

FP8, NVFP4 = RECIPES["fp8_w8a8"], RECIPES["nvfp4_w4a16"]


def problem_of(call, device="meta"):
    operation, args, kwargs, _ = call.build(torch.device(device))
    return operation.describe(*args, **kwargs)


@pytest.mark.parametrize(
    ("ranks", "shapes"),
    [
        (1, {(64, 64), (128, 64), (64, 128), (192, 64), (256, 64)}),
        (2, {(32, 64), (64, 32), (64, 64), (96, 64), (128, 64)}),
    ],
)
def test_a_models_layers_are_tuned_alone_and_joined(tmp_path, ranks, shapes):
    tiny_llama().config.save_pretrained(tmp_path)
    assert {(call.n, call.k) for call in layers_of(tmp_path, [FP8], ranks)} == shapes


def test_a_checkpoint_is_tuned_in_its_own_recipes_and_for_its_layers_own_problems(tmp_path):
    model = lowprec.quantize_model(tiny_llama().bfloat16(), {"down_proj": "fp8_w8a8", "*": "nvfp4_w4a16"})
    lowprec.save(model, tmp_path / "saved")
    keys = {tuned.key_of(problem_of(call, "cpu")) for call in layers_of(tmp_path / "saved", [], 1)}
    layers = [
        each for each in lowprec.load(tmp_path / "saved").modules() if isinstance(each, lowprec.nn.Linear)
    ]
    assert len(layers) == 7
    for layer in layers:
        _, *args = layer.as_function_call(torch.ones(1, layer.in_features, dtype=torch.bfloat16))
        assert tuned.key_of(lowprec.ops.gemm.LINEAR_OPERATION.describe(*args)) in keys


def test_a_model_that_is_not_quantized_needs_a_recipe(fail, folder):
    assert "--recipe" in fail("tune", folder)
    assert "does not divide" in fail("tune", folder, "--recipe", "fp8_w8a8", "--tensor-parallel", "3")


def test_a_models_experts_are_tuned_as_a_layer(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_local_experts": 6}
    transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes).save_pretrained(
        tmp_path
    )
    (call,) = (each for each in layers_of(tmp_path, [NVFP4], 1) if isinstance(each, ExpertsCall))
    problem = problem_of(call, "cpu")
    assert (problem.gate_up.experts, problem.gate_up.n, problem.down.k, problem.top_k) == (6, 192, 96, 2)


def test_the_other_operations_are_tuned_on_their_examples_and_no_quantizer_is():
    names = {call.operation for call in calls.examples(["fp8_w8a8"])}
    assert "paged_attention" in names and not [name for name in names if "quantize" in name]


@needs_triton
@pytest.mark.parametrize("chip", ["H100", "B200", "RTX 5090", "MI300X", "MI355X", "R9700"])
@pytest.mark.parametrize("recipe", ["fp8_w8a8_block", "nvfp4_w4a4", "mxfp4_w4a4", "fp8_w8a16"])
def test_a_search_has_tiles_to_start_from_on_every_chip(chip, recipe):
    with lowprec.testing.pretend(chip):
        for rows in (1, 64, 4096):
            assert TritonMM().likely_tiles(problem_of(LinearCall(RECIPES[recipe], 4096, 4096, rows=rows)))


@needs_triton
def test_no_tile_sums_more_coarsely_or_crosses_a_group_of_scales():
    for chip, recipe in (("H100", "fp8_w8a8"), ("MI300X", "fp8_w8a8_block")):
        with lowprec.testing.pretend(chip):
            tiles = TritonMM().tiles(problem_of(LinearCall(RECIPES[recipe], 4096, 4096, rows=64)))
        assert max(tile.block_k for tile in tiles) == 128


@needs_triton
@pytest.mark.parametrize(
    ("chip", "call"),
    [
        pytest.param("sm_90", LinearCall(NVFP4, 48, 320, rows=3), marks=pytest.mark.slow),
        ("gfx942", LinearCall(RECIPES["fp8_w8a8_block"], 48, 320, rows=19)),
        ("gfx950", LinearCall(RECIPES["mxfp4_w4a4"], 48, 320, rows=40)),
        pytest.param("gfx942", ExpertsCall(FP8, 2, 64, 64, 2, rows=20), marks=pytest.mark.slow),
        pytest.param("sm_90", ExpertsCall(NVFP4, 3, 64, 64, 2, rows=1), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_real_tiles_reach_the_kernel_through_dispatch_and_pass_the_check(chip, call, monkeypatch):
    device = default_device()
    if real_target(device).arch != chip and not can_run_kernels_of(chip):
        pytest.skip(f"this machine cannot run the kernels of {chip}")
    kind, operation = (TritonMM, "scaled_mm") if isinstance(call, LinearCall) else (TritonMoE, "moe")
    planned, plan_with = [], kind.plan_with
    monkeypatch.setattr(kind, "plan_with", lambda *given: planned.append(given[2]) or plan_with(*given))
    with with_kernels_of(chip), lowprec.override(lowprec_backend=f"{operation}=triton,quantize=reference"):
        trials._built.cache_clear()
        survey = trials.survey(call, device)
        # Those with two stages fit any shared memory.
        small = [tile for tile in survey.tiles["triton"] if tile.stages == 2 and 32 <= tile.block_n <= 128]
        sample = random.Random(0).sample(small, 3)
        for tile in sample:
            assert not trials.check(call, survey.baseline, trials.Candidate("triton", tile), device).failed
    assert planned == sample


@pytest.mark.parametrize("call", [LinearCall(NVFP4, 64, 128), ExpertsCall(NVFP4, 3, 64, 64, 2)], ids=str)
def test_the_copies_that_are_timed_pose_the_problem_that_was_surveyed(call, monkeypatch):
    monkeypatch.setattr(trials, "copies_past_cache", lambda size: 2)
    monkeypatch.setattr(trials, "median_microseconds", lambda rivals: [run() for run in rivals["key"]])
    with lowprec.testing.pretend("sm_90"):
        operation, args, kwargs, _ = call.build(default_device())

        def key_of(*given):
            return tuned.key_of(operation.describe(*given, **kwargs))

        assert "prepared" in key_of(*args)
        assert trials.by_graph_replay({"key": key_of}, args) == [key_of(*args)] * 2
