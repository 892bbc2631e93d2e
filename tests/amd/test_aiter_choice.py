"""When AITER is used: its flags, the chip, the package and the known answer."""

import ctypes
import importlib
import itertools
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lowprec
from lowprec import compat
from lowprec.errors import UnsupportedError
from lowprec.testing import pretend
from tests.amd.support import BATCHED, FP8_OF, kernels, may_land_on_reference, quantized
from tests.helpers import paged
from tests.helpers.support import (
    assert_rows_close,
    assert_same_values,
    exact_product,
    float64,
    needs_triton,
    operands,
    uneven,
)

pytestmark = [pytest.mark.amd, may_land_on_reference]
SUB_FLAGS = [f"vllm_rocm_use_aiter_{part}" for part in ("linear", "fp8bmm", "mha")]
UNUSABLE = {
    "absent": "AITER is not installed",
    "unrelated": "not AMD's AITER",
    "too old": "AITER 0.1.4 is too old",
    "broken": "broken (RuntimeError: no rocminfo)",
    "unbuildable": "broken (SystemExit: no compiler)",
}
LOOKS_USABLE = ("present", "broken", "unbuildable")


def calls(fp8_dtype):
    """A call of each kind, by the flag that it needs besides the master switch."""
    x, batch = uneven(2, 4, 128), paged.batch([5], fp8_dtype=fp8_dtype)
    w, ws = (
        quantized(uneven(*shape), "fp8_tensor", fp8_dtype=fp8_dtype) for shape in ((16, 128), (2, 16, 128))
    )
    return {
        None: (lowprec.quantize, x, "fp8_token"),
        "vllm_rocm_use_aiter_linear": (lowprec.linear, x, w, None, "fp8_token"),
        "vllm_rocm_use_aiter_fp8bmm": (lowprec.linear, x, ws, None, "fp8_group"),
        "vllm_rocm_use_aiter_mha": (lowprec.paged_attention, *vars(batch).values()),
    }


@pytest.mark.fault(kind="partial-gate")
@pytest.mark.parametrize("package", ["present", *UNUSABLE])
@pytest.mark.parametrize("chip", FP8_OF)
def test_aiter_is_chosen_only_where_both_flags_the_chip_and_the_package_allow(install, chip, package):
    imports, fits, each = install(package), chip in ("gfx942", "gfx950"), calls(FP8_OF[chip])
    for master, off in itertools.product((False, True), (None, *SUB_FLAGS)):
        flags = {"vllm_rocm_use_aiter": master} | ({off: False} if off else {})
        with pretend(chip), lowprec.override(**flags):
            for flag, call in each.items():
                expected = [f"not {chip}"] * (not fits) + ["VLLM_ROCM_USE_AITER is off"] * (not master)
                expected += [f"{flag.upper()} is off"] if off and off == flag else []
                expected = expected or ([UNUSABLE[package]] if package in UNUSABLE else [])
                choice = lowprec.explain(*call)
                assert choice.backend is not None and (choice.backend == "aiter") == (not expected)
                reasons = choice.rejected.get("aiter", [])
                assert all(part in reason for part, reason in zip(expected, reasons, strict=True)), reasons
            found = fits and package in LOOKS_USABLE
            assert compat.is_aiter_found_and_supported() is found
            assert compat.is_fp8bmm_enabled() is (found and master and off != "vllm_rocm_use_aiter_fp8bmm")
        assert bool(imports()) == (master and found)


def test_aiter_is_never_imported_while_it_is_off(install):
    imports = install()
    with pretend("gfx942"):
        for operation, *arguments in calls(FP8_OF["gfx942"]).values():
            operation(*arguments)
        lowprec.nn.Linear(quantized(uneven(256, 512), "fp8_token"))
        with lowprec.override(lowprec_backend="aiter"), pytest.raises(UnsupportedError):
            lowprec.quantize(uneven(2, 128), "fp8_token")
    with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=True):
        assert compat.is_fp8bmm_enabled()
    assert imports() == 0


@pytest.mark.parametrize("package", UNUSABLE)
def test_an_unusable_aiter_is_an_error_only_when_forced(install, become, auto, package):
    imports = install(package)
    become("gfx942")
    for operation, *arguments in calls(FP8_OF["gfx942"]).values():
        expected = operation(*arguments)
        with auto():
            result = operation(*arguments)
        assert_same_values(float64(result), float64(expected))
        scope = "scaled_mm" if operation is lowprec.linear else operation.__name__
        with auto(lowprec_backend=f"{scope}=aiter"), pytest.raises(UnsupportedError) as error:
            operation(*arguments)
        assert UNUSABLE[package] in str(error.value)
    assert imports() <= 1


@pytest.mark.parametrize(
    ("version", "passes"),
    [
        ("0.1.6", False),
        ("0.1.7.post2.dev18", True),
        ("0.1.20", True),
        ("0.0.0", True),
        ("0.1.dev3+gabc", True),
        ("unknown", True),
    ],
)
@pytest.mark.parametrize("distribution", ["amd-aiter", "aiter"])
def test_only_a_version_known_to_be_old_is_refused(install, version, passes, distribution):
    install(version=version, distribution=distribution)
    with pretend("gfx950"):
        assert compat.is_aiter_found_and_supported() is passes


def test_its_block_gemm_which_may_sum_with_atomics_runs_only_if_forced(install):
    install()
    a, w = operands("fp8_w8a8_block", uneven(4, 128), uneven(128, 128), fp8_dtype=FP8_OF["gfx942"])
    with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=True):
        assert "atomics" in lowprec.explain(lowprec.scaled_mm, a, w).rejected["aiter"][0]
        with lowprec.override(lowprec_backend="scaled_mm=aiter"):
            assert lowprec.explain(lowprec.scaled_mm, a, w).backend == "aiter"


@pytest.mark.parametrize(("chip", "takes_float16"), [("gfx942", True), ("gfx950", False)])
def test_its_shuffled_gemm_has_no_float16_output_on_gfx950(install, chip, takes_float16):
    install()
    a, w = operands("fp8_w8a8", uneven(4, 512), uneven(128, 512), fp8_dtype=FP8_OF[chip])
    with pretend(chip), lowprec.override(vllm_rocm_use_aiter=True):
        w = lowprec.prepare(w)
        assert lowprec.explain(lowprec.scaled_mm, a, w).backend == "aiter"
        choice = lowprec.explain(lowprec.scaled_mm, a, w, out_dtype=torch.float16)
    assert (choice.backend == "aiter") == takes_float16


def test_an_aiter_that_lacks_one_kernel_still_runs_the_others(aiter, auto, monkeypatch):
    monkeypatch.delattr(aiter, "gemm_a8w8")
    each = calls(FP8_OF["gfx942"])
    with auto():
        (reason,) = lowprec.explain(*each["vllm_rocm_use_aiter_linear"]).rejected["aiter"]
        assert "no working gemm_a8w8" in reason
        assert lowprec.explain(*each[None]).backend == "aiter"


def test_a_reload_finds_an_aiter_that_has_been_installed_since(install):
    install("absent")
    with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=True):
        call = calls(FP8_OF["gfx942"])[None]
        assert lowprec.explain(*call).backend != "aiter"
        del sys.modules["aiter"]
        install()
        assert lowprec.explain(*call).backend == "aiter"


@pytest.mark.fault(kind="false-reason")
@needs_triton
def test_on_mi200_the_reason_is_the_chip_and_not_the_package(install):
    install("absent")
    with pretend("gfx90a"), lowprec.override(vllm_rocm_use_aiter=True):
        choice = lowprec.explain(lowprec.scaled_mm, *operands("fp8_w8a8", uneven(4, 64), uneven(16, 64)))
    assert choice.backend == "triton"
    assert choice.rejected["aiter"] == ["AITER's kernels are for gfx942, gfx950 and gfx1250, not gfx90a"]
    assert choice.rejected["torch"] == ["gfx90a has no FP8 tensor cores"]


@pytest.mark.fault(kind="false-reason")
@pytest.mark.parametrize("package", ["absent", "broken"])
def test_a_weight_that_was_padded_for_want_of_aiter_is_not_the_reason(install, package):
    install(package)
    a, w = operands("fp8_w8a8", uneven(4, 512), uneven(128, 512), fp8_dtype=FP8_OF["gfx942"])
    with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=True):
        w = lowprec.prepare(w)
        (reason,) = lowprec.explain(lowprec.scaled_mm, a, w).rejected["aiter"]
    assert not w.data.is_contiguous() and UNUSABLE[package] in reason


def test_gfx1250_gets_its_quantizers_and_portable_gemms_alone(install):
    install()
    with pretend("gfx1250"), lowprec.override(vllm_rocm_use_aiter=True):
        chosen = [lowprec.explain(*call).backend == "aiter" for call in calls(FP8_OF["gfx950"]).values()]
        w = lowprec.prepare(quantized(uneven(128, 512), "fp8_token"))
    assert chosen == [True, True, True, False] and w.layout == "linear"


def test_the_hip_runtime_that_torch_has_loaded_is_made_global_for_it(install, tmp_path):
    # Any library will do whose symbols are not global yet.
    pytest.importorskip("bz2")
    found = re.search(r"/\S+/libbz2\S+", Path("/proc/self/maps").read_text())
    if not found or hasattr(ctypes.CDLL(None), "BZ2_bzlibVersion"):
        pytest.skip("this Python has no local libbz2")
    ctypes.CDLL(shutil.copy(found[0], tmp_path / "libamdhip64.so.7"))
    install()
    with pretend("gfx942"), lowprec.override(vllm_rocm_use_aiter=True):
        assert lowprec.explain(*calls(FP8_OF["gfx942"])[None]).backend == "aiter"
    assert hasattr(ctypes.CDLL(None), "BZ2_bzlibVersion")


def doubled(kernel):
    def wrong(*arguments, **options):
        result = kernel(*arguments, **options)
        (result[1] if isinstance(result, tuple) else result).mul_(2)
        return result

    return wrong


def unbuildable(kernel):
    return lambda *arguments, **options: sys.exit("no compiler")


@pytest.mark.parametrize(
    ("damage", "finding"), [(doubled, "failed its known-answer check"), (unbuildable, "could not build")]
)
@pytest.mark.parametrize(
    ("flag", "kernel"),
    list(
        zip(
            [None, *SUB_FLAGS],
            ["per_token_quant_hip", "gemm_a8w8", BATCHED, "paged_attention_v1"],
            strict=True,
        )
    ),
    ids=["quantize", "product", "batched", "attention"],
)
def test_a_kernel_that_fails_its_known_answer_is_not_used(
    aiter, auto, monkeypatch, flag, kernel, damage, finding
):
    module = aiter if kernel != BATCHED else importlib.import_module(f"aiter.ops.triton.{BATCHED}")
    monkeypatch.setattr(module, kernel, damage(getattr(module, kernel)))
    operation, *arguments = call = calls(FP8_OF["gfx942"])[flag]
    with auto(lowprec_backend="reference,quantize=auto" if flag else "reference"):
        expected = operation(*arguments)
    with auto():
        assert lowprec.explain(*call).backend == "aiter"
        with pytest.warns(lowprec.LowprecWarning, match=f"aiter is not used.*{finding}"):
            result = operation(*arguments)
        assert finding in lowprec.explain(*call).rejected["aiter"][0]
    assert_same_values(float64(result), float64(expected))
    with pytest.raises(UnsupportedError, match=finding):
        operation(*arguments)


def test_the_known_answer_is_asked_for_once(aiter):
    a, w = operands("fp8_w8a8", uneven(3, 64), uneven(32, 64))
    for _ in range(3):
        assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
    assert kernels(aiter) == {"gemm_a8w8"} and len(aiter.calls) == 4
