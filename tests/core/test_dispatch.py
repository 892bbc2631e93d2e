import sys

import pytest
import torch

import lowprec
from lowprec.testing import pretend
from tests.helpers.paged import batch
from tests.helpers.support import DEVICE, FN, FNUZ, Sevens, every_format, gaussian, needs_nvrtc, needs_triton

X = torch.randn(256, 128, dtype=torch.bfloat16)
W = lowprec.quantize(X, "nvfp4")


def runs_on_sevens():
    return bool((lowprec.scaled_mm(X, W) == 7).all())


def test_a_registered_backend_goes_first_where_it_fits_and_plans_once(register):
    assert not runs_on_sevens()
    backend = Sevens()
    register("sevens", backend)
    assert runs_on_sevens()
    assert (lowprec.scaled_mm(X[:200], W) == 7).all()
    assert backend.plans == 1
    choice = lowprec.explain(lowprec.scaled_mm, X, lowprec.quantize(X, "fp8_token"))
    assert (choice.backend, choice.rejected["sevens"]) == ("reference", ["only nvfp4"])


def test_explain_runs_nothing_and_gives_a_reason_for_every_other_backend(register):
    backend = Sevens()
    register("sevens", backend)
    choice = lowprec.explain(lowprec.linear, X, W, activations="nvfp4")
    assert (choice.backend, backend.plans) == ("sevens", 0)
    assert set(choice.rejected) == set(lowprec.backends.BACKENDS)
    assert all(choice.rejected.values())


@pytest.mark.parametrize(
    "arguments",
    [("triton", Sevens()), ("My GEMM", Sevens()), ("a",), ("a", Sevens), ("a", Sevens(), Sevens())],
)
def test_a_bad_registration_is_refused(arguments):
    with pytest.raises(lowprec.LowprecError, match=arguments[0]):
        lowprec.register_backend(*arguments)


@pytest.mark.parametrize(
    ("flag", "sevens"),
    [
        ("reference", False),
        ("nvfp4=reference", False),
        ("fp8_token=reference", True),
        ("quantize=reference", True),
        ("nvfp4=reference,scaled_mm=sevens", True),
        ("reference,nvfp4=auto", True),
    ],
)
def test_the_narrowest_part_of_the_backend_flag_wins(register, flag, sevens):
    register("sevens", Sevens())
    with lowprec.override(lowprec_backend=flag):
        assert runs_on_sevens() == sevens


def test_a_reload_makes_calls_choose_again(register, environment):
    register("sevens", Sevens())
    assert runs_on_sevens()
    environment("LOWPREC_DISABLED_BACKENDS", "sevens")
    lowprec.reload()
    assert not runs_on_sevens()


def test_a_forced_backend_that_cannot_run_raises_with_its_reason():
    with lowprec.override(lowprec_backend="torch"):
        assert lowprec.explain(lowprec.scaled_mm, X, W).backend is None
        with pytest.raises(lowprec.LowprecError, match=r"LOWPREC_BACKEND forces torch.*FP8"):
            lowprec.scaled_mm(X, W)
        with pytest.raises(lowprec.LowprecError, match="does not implement quantize"):
            lowprec.quantize(X, "fp8_token")
        assert W.dequantize().shape == X.shape


def test_explain_says_when_the_quantize_inside_linear_cannot_run():
    with lowprec.override(lowprec_backend="quantize=torch"):
        choice = lowprec.explain(lowprec.linear, X, W, activations="nvfp4")
    assert (choice.backend, choice.rejected["torch"]) == (None, ["it does not implement quantize"])


def test_an_unknown_backend_warns_at_once_and_raises_if_it_is_still_forced_at_a_call():
    warning = pytest.warns(lowprec.LowprecWarning, match=r"'tritn'.*did you mean 'triton'")
    with warning, lowprec.override(lowprec_backend="tritn"), pytest.raises(ValueError, match="'tritn'"):
        lowprec.scaled_mm(X, W)
    with (
        pytest.warns(lowprec.LowprecWarning, match="troch"),
        lowprec.override(lowprec_disabled_backends="troch"),
    ):
        lowprec.scaled_mm(X, W)


@pytest.mark.fault(kind="empty-batch")
@every_format
def test_an_empty_batch_needs_no_backend(format):
    w, weights = (lowprec.quantize(gaussian(*shape), format) for shape in ((16, 128), (0, 16, 128)))
    x, paged, layer = gaussian(0, 128), batch([4], [0]), lowprec.nn.Linear(w, None, format)
    key, slots = paged.query[:, :2], paged.kv_lens[:0]
    with lowprec.override(lowprec_disabled_backends=list(lowprec.backends.BACKENDS)):
        q = lowprec.quantize(x, format)
        assert q.shape == q.dequantize().shape == lowprec.prepare(q).shape == (0, 128)
        assert lowprec.silu_mul_quantize(x, format).shape == (0, 64)
        assert lowprec.scaled_mm(q, w).shape == layer(x).shape == (0, 16)
        assert lowprec.linear(gaussian(0, 3, 128), weights, activations=format).shape == (0, 3, 16)
        lowprec.write_kv(key, key, paged.key_cache, paged.value_cache, slots)
        assert paged.run().shape == (0, 4, 64)


def test_a_backend_is_never_asked_about_a_format_that_it_does_not_declare(register):
    class Fp8Only(Sevens):
        formats = ("fp8_token",)

        def why_not(self, problem, settings):
            return []

    register("fp8-only", Fp8Only())
    w = lowprec.quantize(X, "fp8_token")
    assert lowprec.explain(lowprec.scaled_mm, w, w).backend == "fp8-only"
    for a, weight in ((X, W), (W, w)):
        choice = lowprec.explain(lowprec.scaled_mm, a, weight)
        assert choice.rejected["fp8-only"] == ["it does not declare the format nvfp4"]


def test_a_backend_that_declares_nothing_gets_the_first_five_formats():
    assert sorted(Sevens().formats) == ["fp8_block", "fp8_group", "fp8_tensor", "fp8_token", "nvfp4"]


def test_a_why_not_that_returns_a_string_is_named_as_the_mistake(register):
    class Careless(Sevens):
        def why_not(self, problem, settings):
            return "too small"

    register("careless", Careless())
    with pytest.raises(lowprec.LowprecError, match=r"'careless' returned the string 'too small'.*list"):
        lowprec.scaled_mm(X, W)


@pytest.mark.parametrize(("formats", "cause"), [("nvfp4", "not as one string"), (("nvpf4",), "did you mean")])
def test_formats_that_are_misdeclared_are_refused(formats, cause):
    with pytest.raises(lowprec.LowprecError, match=cause):
        lowprec.register_backend("careless", type("Careless", (Sevens,), {"formats": formats})())


def test_unmet_refuses_a_list_of_pairs_in_place_of_finding_no_reason():
    assert lowprec.unmet((False, "a"), (True, "b")) == ["a"]
    with pytest.raises(lowprec.LowprecError, match="each as an argument"):
        lowprec.unmet([(False, "a"), (False, "b")])


def test_prepare_asks_the_backends_in_their_order(register):
    class Tiled(Sevens):
        def prepared_weight(self, w, target, would_win):
            return w.with_layout("8x4") if w.format == "nvfp4" and would_win("8x4") else None

    register("tiled", Tiled())
    with pretend("sm_100"):
        assert lowprec.prepare(W).layout == "8x4"
        with lowprec.override(lowprec_disabled_backends="tiled"):
            assert lowprec.prepare(W).layout == "128x4"


def test_a_capture_passes_over_a_kernel_whose_known_answer_is_due(register, monkeypatch):
    class Vendor(Sevens):
        def needs_known_answer(self, problem):
            return True

    register("vendor", Vendor())
    with monkeypatch.context() as patch:
        for module in (lowprec.dispatch, lowprec.ops.calls):
            patch.setattr(module, "is_capturing", lambda device: True)
        with pytest.warns(lowprec.LowprecWarning, match="vendor is not used.*CUDA graph"):
            assert not runs_on_sevens()
        with (
            lowprec.override(lowprec_backend="vendor"),
            pytest.raises(RuntimeError, match="before you capture"),
        ):
            runs_on_sevens()
    with pytest.warns(lowprec.LowprecWarning, match="failed its known-answer check"):
        assert not runs_on_sevens()


def test_no_backend_left_is_an_error():
    with (
        lowprec.override(lowprec_disabled_backends="reference,triton"),
        pytest.raises(lowprec.LowprecError, match="No backend"),
    ):
        lowprec.scaled_mm(X, W)


def test_a_kernel_error_is_not_retried_elsewhere(register):
    class Broken(Sevens):
        def plan(self, problem):
            return lambda *_: 1 / 0

    register("broken", Broken())
    with pytest.raises(ZeroDivisionError):
        lowprec.scaled_mm(X, W)


@pytest.mark.fault(kind="false-reason")
def test_without_triton_the_reason_is_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pretend("sm_90"):
        choice = lowprec.explain(lowprec.scaled_mm, X, W)
    assert choice.backend == "reference"
    assert "Triton cannot be imported" in choice.rejected["triton"][0]


@pytest.mark.fault(kind="chip-family")
@needs_triton
@pytest.mark.parametrize(
    ("target", "fp8_backend"),
    [
        *(
            pytest.param(t, "torch", marks=pytest.mark.nvidia)
            for t in ("sm_89", "sm_100", "sm_103", "sm_120", "sm_121")
        ),
        pytest.param("sm_90", "hopper", marks=[pytest.mark.nvidia, needs_nvrtc]),
        *(pytest.param(t, "triton", marks=pytest.mark.nvidia) for t in ("sm_80", "sm_86", "sm_130")),
        *(pytest.param(t, "torch", marks=pytest.mark.amd) for t in ("gfx942", "gfx950", "gfx1201")),
        pytest.param("gfx90a", "triton", marks=pytest.mark.amd),
    ],
)
@pytest.mark.usefixtures("mended_torch")
def test_each_chip_gets_a_kernel_that_fits(target, fp8_backend):
    with pretend(target):
        w = lowprec.quantize(X, "fp8_token")
        assert w.data.dtype == (FNUZ if target == "gfx942" else FN)
        assert lowprec.explain(lowprec.scaled_mm, w, w).backend == fp8_backend
        assert lowprec.explain(lowprec.quantize, X, "nvfp4").backend == "triton"
        assert lowprec.explain(lowprec.scaled_mm, X, W).backend == "triton"
        block = lowprec.explain(lowprec.linear, X, lowprec.quantize(X, "fp8_block"), activations="fp8_group")
        assert block.backend == ("hopper" if target == "sm_90" else "triton")
        assert lowprec.scaled_mm(w, w).isfinite().all()


@needs_triton
@pytest.mark.nvidia
def test_hopper_prefers_ours_for_few_rows_and_torch_to_reference():
    w = lowprec.quantize(X, "fp8_token")
    with pretend("sm_90"):
        choice = lowprec.explain(lowprec.linear, X[:4], w, activations="fp8_token")
        assert (choice.backend, choice.rejected["torch"]) == ("triton", ["triton is faster at so few rows"])
        with lowprec.override(lowprec_disabled_backends=["triton", "hopper"]):
            assert lowprec.explain(lowprec.linear, X[:4], w, activations="fp8_token").backend == "torch"


@pytest.mark.fault(kind="chip-family")
@pytest.mark.amd
def test_rocm_is_not_judged_by_the_capability_that_it_reports(monkeypatch):
    class Mi350:
        major, minor, gcnArchName, multi_processor_count = 9, 5, "gfx950:sramecc+:xnack-", 256

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mi350)
    monkeypatch.setattr(lowprec.platform, "detected", {})
    target = lowprec.platform.real_target(torch.device("cuda", 1))
    assert (target.arch, target.vendor, target.sm) == ("gfx950", "amd", 0)


def test_a_pretence_covers_only_its_device_and_its_block():
    with pretend("gfx942", device="meta"):
        assert lowprec.quantize(X.to("meta"), "fp8_token").data.dtype == FNUZ
        assert lowprec.quantize(X, "fp8_token").data.dtype == FN
    assert lowprec.quantize(X.to("meta"), "fp8_token").data.dtype == FN


@pytest.mark.gpu
def test_a_gpu_call_on_reference_warns_once():
    with lowprec.override(lowprec_disabled_backends="triton"):
        with pytest.warns(lowprec.LowprecWarning, match="reference.*LOWPREC_DISABLED_BACKENDS"):
            lowprec.quantize(gaussian(4, 64), "nvfp4")
        assert lowprec.quantize(gaussian(4, 32), "nvfp4").device.type == DEVICE
