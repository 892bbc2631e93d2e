"""The cases pass what is right, and catch what is planted."""

import fnmatch
import re
import shlex
import sys

import pytest
import torch

import lowprec
from lowprec.platform import parse_target
from lowprec.testing.cases import cases_for
from tests.check import planted
from tests.helpers.support import DEVICE
from tests.nvidia.stand_ins import FlashInfer

LARGE = 10**6


def failures(found):
    return {name: outcome for name, outcome in found.items() if outcome.failed}


def is_small(case):
    return case.size < LARGE


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_each_case_has_a_name_of_its_own_that_a_shell_leaves_alone(arch):
    names = [case.name for case in cases_for(parse_target(arch))]
    assert len(set(names)) == len(names)
    assert all(shlex.quote(name) == name for name in names)


def test_each_operation_has_cases():
    operations = {case.operation for case in cases_for(parse_target("sm_90"))}
    assert operations == {operation.name for operation in lowprec.ops.OPERATIONS}


def test_each_format_has_cases_of_each_operation_that_takes_one():
    names = [case.name for case in cases_for(parse_target("sm_90"))]
    for format in lowprec.Format:
        for pattern in ("quantize/{}-*", "silu_mul_quantize/{}-*", "dequantize/{}-*", "scaled_mm/*-by-{}-*"):
            assert fnmatch.filter(names, pattern.format(format))


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it is compared with its results on the CPU")
def test_the_reference_is_not_compared_with_itself(outcomes):
    assert not outcomes("reference", patterns=["quantize/*ties", "dequantize/fp8_token-*-fp32"])


@pytest.mark.slow
def test_a_registered_backend_with_no_fault_passes_every_case(register, outcomes):
    operations = lowprec.interfaces.OPERATIONS
    register("sound", *(planted.Planted(name, lambda right, *rest: right(*rest)) for name in operations))
    found = outcomes("sound")
    assert not failures(found)
    assert {name.partition("/")[0] for name in found} == {*operations, "linear", "gated_linear"}


@pytest.mark.parametrize(
    ("operation", "fault", "case", "reason"),
    [
        ("quantize", planted.swapped_nibbles, "nvfp4-1x256", "elements of data differ"),
        (
            "quantize",
            planted.unwritten_padding,
            "128x4-static-1x80",
            "padding in scale differ.* 0xff, not 0x00",
        ),
        ("quantize", planted.rounds_twice, "e4m3_ties", "elements of data differ"),
        ("quantize", planted.assumes_dense_rows, "padded", "differ"),
        ("quantize", planted.lets_nan_spread, "bad_rows", "differ"),
        ("silu_mul_quantize", planted.flushes_small_gates, "far_gates", "rows are wrong"),
        ("dequantize", planted.decodes_fn_as_fnuz, "fp8_token-fn-", "values differ"),
        (
            "scaled_mm",
            planted.multiplies_fn_as_fnuz,
            "by-fp8_token-fn-*x48x256",
            "rows are wrong|on one side alone",
        ),
        ("scaled_mm", planted.dropped_scale, "7x35x464", "rows are wrong"),
        ("scaled_mm", planted.dropped_bias, "7x35*bias", "rows are wrong"),
        ("scaled_mm", planted.unwritten_last_row, "7x35x464", "on one side alone"),
        ("scaled_mm", planted.ignores_the_row_stride, "padded", "on one side alone|rows are wrong"),
        (
            "scaled_mm",
            planted.varies_between_calls,
            "by-nvfp4-prepared-40x256x1152",
            "a second call's result differ",
        ),
        ("write_kv", planted.writes_padding_slots, "", "key_cache differ"),
        ("paged_attention", planted.dropped_kv_scale, "prefill", "rows are wrong"),
        ("paged_attention", planted.reads_stale_slots, "decode*x128-group2-bf16", "on one side alone"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught(register, outcomes, operation, fault, case, reason):
    register("faulty", planted.Planted(operation, fault))
    caught = failures(outcomes("faulty", [operation], [f"*{case}*"], is_small)).values()
    assert {outcome.status for outcome in caught} == {"wrong"}
    assert any(re.search(reason, outcome.reasons[0]) for outcome in caught)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (lambda right, *rest: right(*rest).double(), "wrong", "torch.float64"),
        (lambda right, *rest: right(*rest)[:1], "wrong", r"\(1, 35\), not"),
        (lambda right, *rest: right(*rest).to("meta"), "wrong", "is on meta"),
        (lambda right, *rest: 1 / 0, "raised", "ZeroDivisionError"),
    ],
)
def test_a_result_of_the_wrong_kind_or_an_error_fails(register, outcomes, fault, status, reason):
    register("faulty", planted.Planted("scaled_mm", fault))
    (outcome,) = outcomes("faulty", patterns=["scaled_mm/bf16-by-nvfp4-7x35x464"]).values()
    assert outcome.status == status and re.search(reason, outcome.reasons[0])


def test_a_faulty_quantizer_is_not_blamed_on_anothers_gemm(register, outcomes):
    register("faulty", planted.Planted("quantize", planted.swapped_nibbles))
    found = outcomes("reference", ["linear"], ["*nvfp4*128x4*"])
    assert found and not failures(found)


@pytest.mark.amd
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*slow reference backend")
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_aiter_keeps_its_budgets(aiter, become, outcomes, chip):
    become(chip)
    with lowprec.override(lowprec_disabled_backends="triton"):
        found = outcomes("aiter", keep=is_small)
    assert not failures(found)
    assert {name.partition("/")[0] for name in found} == {
        "quantize",
        "scaled_mm",
        "linear",
        "paged_attention",
    }


@pytest.fixture
def flashinfer(monkeypatch, become):
    monkeypatch.setitem(sys.modules, "flashinfer", FlashInfer())
    become("sm_100")
    return sys.modules["flashinfer"]


def spoil(library, fault):
    right = library.nvfp4_quantize
    library.nvfp4_quantize = lambda x, *rest, **options: fault(x, *right(x, *rest, **options))


@pytest.mark.nvidia
def test_flashinfer_keeps_its_budgets(flashinfer, outcomes):
    found = outcomes("flashinfer", ["quantize", "scaled_mm"], keep=is_small)
    assert not failures(found)
    assert {name.partition("/")[0] for name in found} == {"quantize", "scaled_mm"}


@pytest.mark.nvidia
def test_a_vendors_budget_catches_a_fault_that_the_known_answer_missed(flashinfer, outcomes):
    spoil(flashinfer, lambda x, data, scale: (data << 4 | data >> 4 if x.shape[1] == 464 else data, scale))
    ((name, outcome),) = failures(outcomes("flashinfer", ["quantize"])).items()
    assert "x464" in name and "rows are wrong" in outcome.reasons[0]


@pytest.mark.nvidia
def test_a_kernel_that_fails_its_known_answer_fails_each_case_that_would_use_it(flashinfer, outcomes):
    spoil(flashinfer, lambda x, data, scale: (torch.empty_like(data), scale))
    found = outcomes("flashinfer", patterns=["quantize/nvfp4-130x256-bf16*"])
    assert len(found) > 1 and {outcome.status for outcome in found.values()} == {"rejected"}
    assert all("known-answer check" in outcome.reasons[0] for outcome in found.values())
