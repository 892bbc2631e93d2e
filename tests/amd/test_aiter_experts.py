"""AITER's fused experts against the stand-in, and the padding of a stack."""

import importlib

import pytest
import torch

import lowprec
from lowprec.errors import UnsupportedError
from lowprec.testing.budgets import budget_of
from tests.amd.support import FP8_OF, may_land_on_reference, prepared_on, quantized
from tests.helpers.fused_experts import VARIANTS, assert_is_the_references, layer
from tests.helpers.support import FP16, assert_same_values, float64, uneven

pytestmark = [pytest.mark.amd, may_land_on_reference]


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("recipe", ["fp8_w8a8", "fp8_w8a8_block"])
def test_it_gives_the_references_layer_with_no_copy_of_the_experts(aiter, chip, recipe, changes):
    arguments = layer(recipe, **changes)
    assert_is_the_references(lowprec.moe(**arguments), arguments, budget_of("aiter").experts_error)
    given = aiter.calls[-1].arguments
    assert [given[name].data_ptr() for name in ("w1", "w2")] == [
        arguments[name].data.data_ptr() for name in ("gate_up", "down")
    ]


def test_it_runs_only_on_request_and_under_its_flag(aiter, auto):
    arguments = layer("fp8_w8a8")
    with lowprec.override(vllm_rocm_use_aiter_moe=False):
        assert lowprec.explain(lowprec.moe, **arguments).rejected["aiter"] == [
            "VLLM_ROCM_USE_AITER_MOE is off"
        ]
    with auto():
        assert "atomics" in lowprec.explain(lowprec.moe, **arguments).rejected["aiter"][0]
        unprepared = layer("fp8_w8a8")
    assert unprepared["down"].layout == "linear"
    with pytest.raises(UnsupportedError, match="prepare them again"):
        lowprec.moe(**unprepared)


@pytest.mark.parametrize(
    ("recipe", "changes", "reason"),
    [
        ("fp8_w8a16", {}, "fp8_w8a8 and fp8_w8a8_block alone"),
        ("mxfp4_w4a4", {}, "fp8_w8a8 and fp8_w8a8_block alone"),
        ("fp8_w8a8", {"act_fn": lowprec.SwiGLU(limit=7.0)}, "silu alone"),
        ("fp8_w8a8", {"bias": True}, "no bias"),
        ("fp8_w8a8", {"weights_on_input": True}, "does not weigh"),
        ("fp8_w8a8", {"static": True}, "scales itself"),
        ("fp8_w8a8", {"dtype": FP16}, "bfloat16 alone"),
        ("fp8_w8a8", {"shape": (2, 1, 2, 256, 64)}, "I of 128"),
    ],
)
def test_it_refuses_other_arithmetic(aiter, recipe, changes, reason):
    assert reason in lowprec.explain(lowprec.moe, **layer(recipe, **changes)).rejected["aiter"][0]


def test_a_kernel_that_swaps_gate_and_up_fails_its_known_answer(aiter, monkeypatch):
    module = importlib.import_module("aiter.fused_moe")
    weights = module._weights
    swapped = lambda w, *rest: weights(w, *rest).roll(256 * (w.shape[1] == 512), 1)  # noqa: E731
    monkeypatch.setattr(module, "_weights", swapped)
    with pytest.raises(UnsupportedError, match="failed its known-answer check"):
        lowprec.moe(**layer("fp8_w8a8"))


@pytest.mark.parametrize("format", ["fp8_token", "fp8_block"])
def test_a_shuffled_stack_keeps_its_values_for_every_other_reader(aiter, format):
    w = quantized(uneven(2, 128, 128), format)
    ready = lowprec.prepare(w)
    assert ready.layout == "prepared_for_aiter"
    assert_same_values(float64(ready), float64(w))
    layer_of_experts = lowprec.nn.Linear(ready)
    assert torch.equal(
        layer_of_experts.state_dict()["qweight.data"].view(torch.uint8), w.data.view(torch.uint8)
    )


@pytest.mark.parametrize(
    ("flags", "stride"),
    [({}, 768), ({"vllm_rocm_moe_padding": False}, 512), ({"vllm_rocm_fp8_padding": False}, 512)],
)
def test_a_stack_is_padded_unless_either_flag_is_off(flags, stride):
    w = quantized(uneven(2, 16, 512), "fp8_token", fp8_dtype=FP8_OF["gfx942"])
    assert prepared_on("gfx942", w, **flags).data.stride(1) == stride
