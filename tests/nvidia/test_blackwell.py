"""Native FP4 products: which is chosen, and each adapter against its stand-in."""

import sys

import pytest
import torch

import lowprec
from lowprec.backends.torch_mm import TorchMM
from lowprec.backends.triton import TritonMM
from lowprec.ops.gemm_problems import mm_problem
from lowprec.platform import parse_target, real_target
from lowprec.testing import pretend
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_rows_close,
    exact_product,
    gaussian,
    needs_triton,
    operands,
    prepared,
    triton_version,
    uneven,
)
from tests.nvidia import stand_ins

pytestmark = pytest.mark.nvidia
W = lowprec.quantize(torch.empty(256, 256, dtype=BF16, device="meta"), "nvfp4")
every_layout = pytest.mark.parametrize(
    "layout", ["linear", "128x4", "8x4", "128x4_shuffled", "sm103", "prepared"]
)
# A vendor may round before it adds the bias.
TWO_ROUNDINGS = 8e-3


def ranking(target, **flags):
    """The backends that auto would take one after another, were the better ones disabled."""
    names = []
    with pretend(target):
        while "reference" not in names:
            with lowprec.override(lowprec_disabled_backends=names, **flags):
                names.append(lowprec.explain(lowprec.scaled_mm, W, W).backend)
    return names[:-1]


@pytest.mark.fault(kind="chip-family")
@needs_triton
@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("target", ["sm_100", "sm_103", "sm_120"])
@pytest.mark.usefixtures("mended_torch")
def test_blackwell_takes_flashinfer_then_torch_then_triton(target):
    assert ranking(target) == ["flashinfer", "torch", "triton"]


@needs_triton
@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize(
    ("triton", "expected"),
    [("3.8.0", ["torch", "triton", "flashinfer"]), ("3.7.1", ["torch", "flashinfer", "triton"])],
)
@pytest.mark.usefixtures("mended_torch")
def test_spark_ranks_flashinfer_last_among_the_native_kernels(monkeypatch, triton, expected):
    monkeypatch.setattr("triton.__version__", triton)
    assert ranking("sm_121") == expected
    assert ranking("sm_121", lowprec_spark_fence="off")[0] == "flashinfer"
    with pretend("sm_121"):
        assert "completion fence" in lowprec.explain(lowprec.scaled_mm, W, W).rejected["flashinfer"][0]


@pytest.mark.fault(kind="false-reason")
@pytest.mark.fault(kind="chip-family")
@needs_triton
@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_130"])
def test_other_chips_emulate_and_the_reason_is_the_chip(target):
    assert ranking(target) == ["triton"]
    with pretend(target):
        assert lowprec.explain(lowprec.scaled_mm, W, W).rejected["flashinfer"] == [
            f"{target} has no FP4 tensor cores"
        ]


@pytest.mark.fault(kind="false-reason")
def test_a_missing_or_broken_package_is_the_reason(install, monkeypatch, tmp_path):
    def reason():
        with pretend("sm_120"):
            (only,) = lowprec.explain(lowprec.scaled_mm, W, W).rejected["flashinfer"]
        return only

    install(None)
    assert "not installed" in reason()
    install(sys)
    assert "has no mm_fp4" in reason()
    (tmp_path / "flashinfer.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer")
    assert "broken (ModuleNotFoundError: No module named 'its_missing_dependency')" in reason()


@pytest.mark.fault(kind="first-device")
@pytest.mark.usefixtures("flashinfer")
@pytest.mark.usefixtures("mended_torch")
def test_each_device_is_judged_by_its_own_chip():
    w = lowprec.quantize(torch.ones(256, 256, dtype=BF16), "nvfp4")
    with pretend("sm_100", device="meta"), pretend("sm_121", device="cpu"):
        assert [lowprec.explain(lowprec.scaled_mm, q, q).backend for q in (W, w)] == ["flashinfer", "torch"]


@pytest.mark.usefixtures("flashinfer")
@needs_triton
@pytest.mark.parametrize(("target", "backend"), [("sm_90", "triton"), ("sm_100", "flashinfer")])
def test_auto_takes_bmm_fp8_only_where_its_sums_are_accurate(target, backend):
    q = lowprec.quantize(torch.empty(2, 16, 512, dtype=BF16, device="meta"), "fp8_tensor")
    with pretend(target):
        assert lowprec.explain(lowprec.scaled_mm, q, q).backend == backend


def in_layout(q, layout):
    return prepared(q) if layout == "prepared" else q.with_layout(layout)


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("backend", ["flashinfer", "torch"])
@every_layout
@pytest.mark.parametrize(("shape", "n", "dtype"), [((1, 96), 32, BF16), ((2, 80, 192), 160, FP16)], ids=str)
@pytest.mark.usefixtures("mended_torch")
def test_a_vendor_gets_128x4_whatever_the_layout(become, monkeypatch, backend, layout, shape, n, dtype):
    become("sm_100")
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", stand_ins.torch_scaled_mm)
    a, w = (lowprec.quantize(uneven(*size, dtype=dtype), "nvfp4") for size in (shape, (n, shape[-1])))
    a, w, bias = (
        a.with_layout(layout.replace("prepared", "linear")),
        in_layout(w, layout),
        9 * gaussian(n, dtype=dtype),
    )
    with lowprec.override(lowprec_backend=backend):
        assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
        assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias), TWO_ROUNDINGS)


@pytest.mark.parametrize("recipe", ["mxfp4_w4a4", "mxfp8_w8a8"])
@pytest.mark.parametrize("layout", ["linear", "128x4"])
def test_torch_gets_mx_scales_in_128x4(become, monkeypatch, recipe, layout):
    become("sm_100")
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", stand_ins.torch_mx_scaled_mm)
    a, w = operands(recipe, uneven(2, 80, 96), uneven(160, 96), layout=layout)
    bias = 9 * gaussian(160)
    with lowprec.override(lowprec_backend="torch"):
        assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias))


@pytest.mark.parametrize("recipe", ["mxfp4_w4a4", "mxfp8_w8a8"])
@pytest.mark.parametrize("layout", ["linear", "128x4"])
def test_flashinfer_gets_mx_scales_in_128x4(become, flashinfer, recipe, layout):
    become("sm_120")
    a, w = operands(recipe, uneven(2, 80, 160), uneven(160, 160), layout=layout)
    bias = 9 * gaussian(160)
    with lowprec.override(lowprec_backend="flashinfer"):
        assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
        assert_rows_close(lowprec.scaled_mm(a, w, bias), exact_product(a, w, bias), TWO_ROUNDINGS)


@pytest.mark.parametrize(
    ("target", "recipe", "n", "reason"),
    [
        ("sm_90", "mxfp8_w8a8", 128, "need Blackwell"),
        ("sm_100", "mxfp8_w8a8", 96, "at least 128"),
        ("sm_100", "mxfp4_w4a8", 128, "one format on both sides"),
        ("sm_100", "mxfp4_w4a16", 128, "one format on both sides"),
    ],
)
def test_flashinfer_refuses_the_mx_gemms_that_it_lacks(become, flashinfer, target, recipe, n, reason):
    become(target)
    a, w = operands(recipe, uneven(4, 128), uneven(n, 128))
    with lowprec.override(lowprec_backend="flashinfer"), pytest.raises(lowprec.LowprecError, match=reason):
        lowprec.scaled_mm(a, w)
    assert not flashinfer.calls


@needs_triton
@pytest.mark.parametrize(
    ("target", "format", "mended_in"), [("sm_100", "nvfp4", (2, 14)), ("sm_89", "fp8_token", (2, 12))]
)
def test_torch_is_passed_over_in_the_versions_where_it_races(monkeypatch, target, format, mended_in):
    w = lowprec.quantize(torch.empty(256, 256, dtype=BF16, device="meta"), format)
    with pretend(target), lowprec.override(lowprec_disabled_backends="flashinfer"):
        monkeypatch.setattr("lowprec.backends.torch_mm._TORCH", mended_in)
        assert lowprec.explain(lowprec.scaled_mm, w, w).backend == "torch"
        monkeypatch.setattr("lowprec.backends.torch_mm._TORCH", (2, mended_in[1] - 1))
        choice = lowprec.explain(lowprec.scaled_mm, w, w)
    assert choice.backend == "triton" and f"before 2.{mended_in[1]}" in choice.rejected["torch"][0]


def test_torch_itself_accepts_the_call():
    """Its meta kernel makes the checks of shapes, strides and dtypes."""
    a, bias = (
        lowprec.quantize(torch.empty(90, 256, dtype=BF16, device="meta"), "nvfp4"),
        torch.empty(256, dtype=BF16, device="meta"),
    )
    plan = TorchMM().plan(mm_problem(parse_target("sm_100"), a, W, bias, BF16))
    try:
        out = plan(a, W, bias)
    except NotImplementedError:
        pytest.skip("this torch has no meta kernel for scaled_mm")
    assert (out.shape, out.dtype) == ((90, 256), BF16)


@needs_triton
@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize(
    ("cause", "w", "dtype"),
    [
        ("multiple", lowprec.quantize(torch.empty(40, 256, device="meta"), "nvfp4"), BF16),
        ("16-bit output", W, FP32),
        (
            "each row",
            lowprec.QuantizedTensor.from_parts(
                W.data, W.scale, "nvfp4", global_scale=torch.empty(256, 1, device="meta")
            ),
            BF16,
        ),
    ],
)
def test_what_the_vendors_cannot_do_goes_to_triton(cause, w, dtype):
    with pretend("sm_100"):
        choice = lowprec.explain(lowprec.scaled_mm, W, w, out_dtype=dtype)
    assert choice.backend == "triton"
    assert all(cause in choice.rejected[vendor][0] for vendor in ("flashinfer", "torch"))


@needs_triton
@pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
@every_layout
@pytest.mark.parametrize(("m", "n", "k"), [(1, 48, 1152), (150, 130, 80)])
def test_the_dot_scaled_kernel_in_the_interpreter(monkeypatch, layout, m, n, k):
    if triton_version() < (3, 8):
        pytest.skip("this interpreter cannot run dot_scaled")
    monkeypatch.setattr(
        "triton.runtime.interpreter.InterpreterBuilder.create_dot_scaled", stand_ins.interpreted_dot_scaled
    )
    a, w = (in_layout(lowprec.quantize(uneven(rows, k), "nvfp4"), layout) for rows in (m, n))
    bias = gaussian(n)
    plan = TritonMM().plan(mm_problem(parse_target("sm_100"), a, w, bias, FP32))
    assert plan.__module__.endswith("block_scaled")
    assert_rows_close(plan(a, w, bias), exact_product(a, w, bias), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flashinfer", "torch", "triton"])
@pytest.mark.parametrize("m", [1, 90, 1000])
def test_native_products_on_blackwell(backend, m):
    if not real_target(torch.device(DEVICE)).has_fp4_mma:
        pytest.skip("needs a Blackwell GPU")
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    a, w = operands("nvfp4_w4a4", uneven(m, 2080), uneven(288, 2080))
    with lowprec.override(lowprec_backend=backend):
        assert_rows_close(lowprec.scaled_mm(a, lowprec.prepare(w)), exact_product(a, w))
