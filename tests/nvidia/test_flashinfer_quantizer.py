"""FlashInfer's quantizer, its DGX Spark fence and its known-answer check, against the stand-in."""

import warnings

import pytest
import torch

import lowprec
from lowprec import compat
from lowprec.backends.nvidia.flashinfer import FlashInferQuantizer
from lowprec.ops.quantization import checked_request, quantize_problem
from lowprec.platform import real_target
from lowprec.testing import pretend
from tests.helpers.support import (
    BF16,
    DEVICE,
    assert_rows_close,
    assert_same_bytes,
    cpu_reference,
    exact_product,
    gaussian,
    operands,
    uneven,
)
from tests.nvidia.stand_ins import FlashInfer

pytestmark = pytest.mark.nvidia
every_layout = pytest.mark.parametrize("layout", ["linear", "128x4", "8x4", "128x4_shuffled", "sm103"])


@pytest.fixture
def asked_for(become):
    become("sm_100")
    with lowprec.override(lowprec_backend="reference,nvfp4=flashinfer"):
        yield become


def warmed(function, *records):
    """Past the known-answer check, which makes a call of its own."""
    function()
    for record in records:
        record.clear()
    return function


@pytest.mark.usefixtures("flashinfer")
def test_it_runs_only_when_named_and_never_below_blackwell():
    x = torch.ones(4, 64, dtype=BF16)
    with pretend("sm_100"), lowprec.override(lowprec_disabled_backends="triton"):
        assert lowprec.explain(lowprec.quantize, x, "nvfp4").backend == "reference"
    with lowprec.override(lowprec_backend="quantize=flashinfer"):
        with pretend("sm_100"):
            assert lowprec.explain(lowprec.quantize, x, "nvfp4").backend == "flashinfer"
        with pretend("sm_90"):
            assert (
                "needs Blackwell" in lowprec.explain(lowprec.quantize, x, "nvfp4").rejected["flashinfer"][0]
            )
        with pytest.raises(lowprec.LowprecError, match="needs Blackwell"):
            lowprec.quantize(x, "nvfp4")


@pytest.mark.fault(kind="scale-padding")
@pytest.mark.usefixtures("asked_for")
@every_layout
@pytest.mark.parametrize("version", ["0.6.7", "0.7.2"])
@pytest.mark.parametrize("shape", [(90, 48), (2, 75, 80), (1, 64), (48,)], ids=str)
def test_any_shape_in_any_layout(install, version, layout, shape):
    install(FlashInfer(version))
    x = uneven(*shape[:-1], 2 * shape[-1])[..., ::2]
    for options in ({}, {"global_scale": 37.0}):
        assert_same_bytes(
            lowprec.quantize(x, "nvfp4", layout=layout, **options),
            cpu_reference(x, "nvfp4", layout=layout, **options),
        )


@pytest.mark.usefixtures("asked_for")
def test_a_current_flashinfer_gets_the_input_itself(flashinfer):
    x = uneven(255, 2064)
    warmed(lambda: lowprec.quantize(x, "nvfp4", layout="128x4"), flashinfer.calls)()
    assert [arguments[0].data_ptr() for _, arguments, _ in flashinfer.calls] == [x.data_ptr()]


@pytest.mark.usefixtures("asked_for")
@pytest.mark.parametrize("shape", [(90, 48), (255, 2064)], ids=str)
def test_an_old_flashinfer_warns_once_and_gets_padded_rows_from_then_on(install, shape):
    old, x = install(FlashInfer(pads_rows=False)), uneven(*shape)
    # Planned directly, or the known-answer check would meet the fault first, on an easier shape.
    problem = quantize_problem(real_target(x.device), x, checked_request(x, "nvfp4", layout="128x4"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [FlashInferQuantizer().plan(problem)(x, None) for _ in range(2)]
        results.append(lowprec.quantize(x, "nvfp4", layout="128x4"))
    assert ["does not pad" in str(warning.message) for warning in caught] == [True]
    padded = -(-shape[0] // 128) * 128
    assert [len(call[1][0]) for call in old.calls if call[1][0].shape[1] == shape[1]] == [
        shape[0],
        *[padded] * 3,
    ]
    for q in results:
        assert_same_bytes(q, cpu_reference(x, "nvfp4", layout="128x4"))


@pytest.mark.parametrize(
    ("chip", "flag", "fenced"),
    [
        ("sm_121", "auto", True),
        ("sm_120", "auto", False),
        ("sm_100", "auto", False),
        ("sm_100", "on", True),
        ("sm_121", "off", False),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_fence_is_one_wait_and_no_pdl_with_the_same_bytes(
    asked_for, flashinfer, synchronized, chip, flag, fenced, compiled
):
    asked_for(chip)
    torch.compiler.reset()
    x = uneven(90, 128)

    def quantize():
        return lowprec.quantize(x, "nvfp4", layout="128x4")

    function = torch.compile(quantize, backend="aot_eager", fullgraph=True) if compiled else quantize
    with lowprec.override(lowprec_spark_fence=flag):
        q = warmed(function, flashinfer.calls, synchronized)()
    assert [options["enable_pdl"] for options in flashinfer.options_of("nvfp4_quantize")] == [
        False if fenced else None
    ]
    assert len(synchronized) == fenced
    assert_same_bytes(q, cpu_reference(x, "nvfp4", layout="128x4"))


@pytest.mark.fault(kind="first-device")
@pytest.mark.usefixtures("asked_for", "flashinfer")
def test_the_fence_follows_the_tensors_own_device(synchronized):
    x = uneven(4, 64)
    for device, waits in (("meta", 0), (DEVICE, 1)):
        with pretend("sm_121", device=device):
            warmed(lambda: lowprec.quantize(x, "nvfp4"), synchronized)()
        assert len(synchronized) == waits


def test_a_qat_layer_on_spark_fences_twice(asked_for, flashinfer, synchronized):
    asked_for("sm_121")
    layer, x = lowprec.nn.QATLinear(64, 32, device=DEVICE, dtype=BF16), gaussian(5, 64)
    warmed(lambda: layer(x), flashinfer.calls, synchronized)().sum().backward()
    assert [name for name, *_ in flashinfer.calls] == ["nvfp4_quantize", "nvfp4_quantize", "mm_fp4"]
    assert len(synchronized) == 2


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("backend", ["reference", "flashinfer"])
@pytest.mark.parametrize(("chip", "waits"), [("sm_121", 1), ("sm_120", 0)])
def test_the_fenced_function_waits_once_on_spark_whichever_backend_quantizes(
    become, synchronized, backend, chip, waits
):
    become(chip)
    x = uneven(4, 64)
    with lowprec.override(lowprec_backend=backend):
        warmed(lambda: compat.nvfp4_quantize_fenced(x, 3.0, 0), synchronized)()
    assert len(synchronized) == waits


@pytest.mark.fault(kind="launch-race")
@pytest.mark.gpu
def test_the_wait_is_on_the_current_stream_and_after_the_kernel(
    asked_for, flashinfer, synchronized, monkeypatch
):
    asked_for("sm_121")
    x, side, plain = uneven(4, 64), torch.cuda.Stream(), flashinfer.nvfp4_quantize

    def slow(*arguments, **options):
        results = plain(*arguments, **options)
        torch.cuda._sleep(200_000_000)
        return results

    monkeypatch.setattr(flashinfer, "nvfp4_quantize", slow)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        warmed(lambda: lowprec.quantize(x, "nvfp4"), synchronized)()
        assert side.query()
    assert synchronized == [side]


@pytest.mark.gpu
@pytest.mark.parametrize("chip", ["sm_121", "sm_120"])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_raises_on_spark_and_works_elsewhere(asked_for, flashinfer, chip):
    asked_for(chip)
    x, w, graph = (
        uneven(4, 64),
        cpu_reference(uneven(32, 64), "nvfp4", layout="128x4").to(DEVICE),
        torch.cuda.CUDAGraph(),
    )
    function = warmed(lambda: lowprec.linear(x, w, activations="nvfp4"), flashinfer.calls)
    if chip == "sm_121":
        with pytest.raises(RuntimeError, match=r"completion fence.*LOWPREC_BACKEND"), torch.cuda.graph(graph):
            function()
        assert flashinfer.calls == []
        return
    with torch.cuda.graph(graph):
        out = function()
    x.copy_(uneven(4, 64))
    graph.replay()
    assert torch.equal(out, function())


@pytest.mark.usefixtures("asked_for")
def test_a_quantizer_that_writes_nothing_is_refused(flashinfer, monkeypatch):
    plain = flashinfer.nvfp4_quantize
    monkeypatch.setattr(
        flashinfer,
        "nvfp4_quantize",
        lambda *a, **k: tuple(torch.full_like(part, 0x33) for part in plain(*a, **k)),
    )
    with pytest.raises(lowprec.LowprecError, match="failed its known-answer check"):
        lowprec.quantize(uneven(4, 64), "nvfp4")


def _unscaled(plain):
    return lambda *arguments, alpha, **options: plain(*arguments, alpha=torch.ones_like(alpha), **options)


def _unbuilt(plain):
    def build(*arguments, **options):
        raise OSError("nvcc not found\n(pages of log)")

    return build


@pytest.mark.filterwarnings("ignore:.*slow reference")
@pytest.mark.parametrize(
    ("fault", "reason"), [(_unscaled, "failed its known-answer check"), (_unbuilt, "OSError.*nvcc not found")]
)
def test_auto_passes_over_a_product_that_fails_its_check(become, flashinfer, monkeypatch, fault, reason):
    become("sm_100")
    a, w = operands("nvfp4_w4a4", uneven(4, 64), uneven(32, 64))
    monkeypatch.setattr(flashinfer, "mm_fp4", fault(flashinfer.mm_fp4))
    with lowprec.override(lowprec_backend="auto", lowprec_disabled_backends="torch,triton"):
        with pytest.warns(lowprec.LowprecWarning, match=reason):
            assert_rows_close(lowprec.scaled_mm(a, w), exact_product(a, w))
        choice = lowprec.explain(lowprec.scaled_mm, a, w)
    assert choice.backend == "reference"
    assert "known-answer check" in choice.rejected["flashinfer"][0]


@pytest.mark.usefixtures("asked_for")
def test_the_check_runs_once_for_all_sizes_and_draws_no_random_numbers(flashinfer):
    pairs = [operands("nvfp4_w4a4", uneven(m, 64), uneven(n, 64)) for m, n in ((4, 32), (300, 96))]
    pairs = [(a, w.with_layout("linear")) for a, w in pairs]
    state = torch.get_rng_state()
    for a, w in pairs:
        lowprec.scaled_mm(a, w)
    assert len(flashinfer.calls) == 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.usefixtures("asked_for")
def test_a_first_use_under_capture_is_refused_if_forced_and_leaves_the_check_for_the_next_call(flashinfer):
    a, w = operands("nvfp4_w4a4", uneven(4, 64), uneven(32, 64))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        a.data.clone()
        with pytest.raises(lowprec.LowprecError, match="before you capture"):
            lowprec.scaled_mm(a, w)
    assert flashinfer.calls == []
    lowprec.scaled_mm(a, w)
    assert len(flashinfer.calls) == 2
