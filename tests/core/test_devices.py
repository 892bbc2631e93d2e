"""Two GPUs of different kinds, with the tensor on the second. Most tests stand in for it."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import lowprec
from lowprec.backends.nvidia import spark
from lowprec.ops import calls
from lowprec.platform import real_target
from tests.helpers.support import (
    BF16,
    FN,
    FNUZ,
    assert_rows_close,
    assert_same_bytes,
    every_recipe,
    needs_triton,
    uneven,
)

SECOND = torch.device("cuda", 1)


def on_gpu(index, *shape, dtype=BF16):
    """A tensor with no memory, which says that it is on that GPU."""

    class OnGpu(torch.Tensor):
        device = torch.device("cuda", index)

    return torch.empty(shape, dtype=dtype, device="meta").as_subclass(OnGpu)


def weight_on(index, dtype=FN):
    scale = on_gpu(index, 256, 1, dtype=torch.float32)
    return lowprec.QuantizedTensor.from_parts(on_gpu(index, 256, 128, dtype=dtype), scale, "fp8_token")


@pytest.fixture
def chips(monkeypatch):
    def install(*archs):
        def properties(device):
            arch = archs[torch.device(device).index]
            major, minor = divmod(int(arch[3:]), 10) if arch.startswith("sm") else (9, 0)
            return SimpleNamespace(major=major, minor=minor, gcnArchName=arch, multi_processor_count=48)

        monkeypatch.setattr(torch.version, "hip", "7.0" if "gfx" in archs[0] else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(lowprec.platform, "detected", {})

    return install


@pytest.fixture
def current(monkeypatch):
    """The stack of current devices' indices, which `torch.cuda.device` pushes onto."""
    stack = [0]

    @contextmanager
    def device(chosen):
        stack.append(chosen if isinstance(chosen, int) else chosen.index)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: stack[-1])
    return stack


@pytest.mark.fault(kind="first-device")
@needs_triton
@pytest.mark.parametrize(
    ("archs", "dtype"),
    [
        pytest.param(("sm_80", "sm_90"), FN, marks=pytest.mark.nvidia),
        pytest.param(("gfx90a", "gfx942"), FNUZ, marks=pytest.mark.amd),
    ],
    ids=str,
)
def test_each_gpu_gets_the_backend_of_its_own_chip(chips, archs, dtype):
    chips(*archs)
    first, second = (lowprec.explain(lowprec.scaled_mm, *[weight_on(index, dtype)] * 2) for index in (0, 1))
    assert (first.backend, first.rejected["torch"]) == ("triton", [f"{archs[0]} has no FP8 tensor cores"])
    assert second.backend not in ("triton", "reference")


@pytest.mark.fault(kind="first-device")
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scale", lambda x, scale: lowprec.quantize(x, "fp8_tensor", scale=scale)),
        ("global_scale", lambda x, scale: lowprec.quantize(x, "nvfp4", global_scale=scale)),
        ("input_scale", lambda x, scale: lowprec.linear(x, weight_on(1), None, "fp8_tensor", scale)),
        (
            "scale",
            lambda x, scale: lowprec.QuantizedTensor.from_parts(weight_on(1).data, scale, "fp8_tensor"),
        ),
        ("bias", lambda x, scale: lowprec.linear(x, weight_on(1), on_gpu(0, 256))),
        ("x", lambda x, scale: lowprec.linear(on_gpu(0, 4, 128), weight_on(1))),
        (
            "k_scale",
            lambda x, scale: lowprec.write_kv(
                x[None],
                x[None],
                *[on_gpu(1, 2, 16, 4, 128, dtype=FN)] * 2,
                on_gpu(1, 1, dtype=torch.int32),
                scale,
            ),
        ),
    ],
)
def test_an_argument_on_another_gpu_is_refused(name, call):
    with pytest.raises(ValueError, match=f"^{name} is on device cuda:0 but .* is on cuda:1"):
        call(on_gpu(1, 4, 128), on_gpu(0, 1, dtype=torch.float32))


@pytest.mark.fault(kind="first-device")
@pytest.mark.nvidia
def test_the_fence_is_for_the_spark_alone_and_waits_on_its_stream(chips, current, monkeypatch):
    chips("sm_120", "sm_121")
    waits = []
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 0)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=lambda: waits.append(device))
    )
    targets = [real_target(torch.device("cuda", index)) for index in (0, 1)]
    assert [spark.is_fenced(target, lowprec.settings()) for target in targets] == [False, True]
    with spark.fence(SECOND):
        assert waits == []
    assert waits == [SECOND]


@pytest.mark.fault(kind="first-device")
@needs_triton
def test_a_kernel_is_launched_while_its_tensors_gpu_is_current(current):
    from lowprec.backends.triton.launch import launch

    class Kernel:
        def __getitem__(self, grid):
            return lambda *arguments, **options: launched_on.append(current[-1])

    launched_on, x = [], on_gpu(1, 4)
    launch(Kernel(), (1,), lowprec.platform.parse_target("sm_80"), x)
    assert (launched_on, current) == ([1], [0])


@pytest.mark.fault(kind="first-device")
@pytest.mark.gpu
@every_recipe
def test_a_layer_gives_the_same_bits_while_torch_calls_another_gpu_current(recipe, monkeypatch):
    layer = lowprec.nn.Linear.from_linear(torch.nn.Linear(1024, 256, False, "cuda", BF16), recipe)
    x, entered, enter = uneven(1, 1024), [], torch.cuda.device.__enter__
    current = [x.get_device()]
    monkeypatch.setattr(calls, "current_gpu_getter", lambda: lambda: current[0])
    with lowprec.override(lowprec_backend="triton"):
        expected = [layer(x) for _ in range(3)]
        current[0] += 1
        with monkeypatch.context() as patch:
            patch.setattr(
                torch.cuda.device, "__enter__", lambda self: entered.append(self.idx) or enter(self)
            )
            out = layer(x)
    assert torch.equal(out, expected[0])
    assert set(entered) == {x.get_device()}


@pytest.mark.fault(kind="first-device")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_recipe
def test_the_second_gpu_runs_a_layer_in_its_own_stream(recipe):
    layer = lowprec.nn.Linear.from_linear(torch.nn.Linear(1024, 256, False, "cuda", BF16), recipe)
    x = uneven(40, 1024)
    expected, codes, side = layer(x).cpu(), lowprec.quantize(x, "nvfp4"), torch.cuda.Stream(SECOND)
    layer, x = layer.to(SECOND), x.to(SECOND)
    torch.cuda.synchronize(SECOND)
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        late = x.clone()
        with torch.cuda.device(0):
            outs, q = [layer(late) for _ in range(3)], lowprec.quantize(late, "nvfp4")
    side.synchronize()
    assert {q.device, *(out.device for out in outs)} == {SECOND}
    assert_same_bytes(q, codes)
    assert_rows_close(outs[-1], expected, 2**-7)


@pytest.mark.fault(kind="first-device")
def test_a_bound_call_runs_while_its_tensors_gpu_is_current(current, monkeypatch):
    monkeypatch.setattr(calls, "current_gpu_getter", lambda: torch.cuda.current_device)
    monkeypatch.setattr(calls, "is_capturing", lambda device: True)
    for index in (0, 1):
        bound = calls.bind_and_keep(None, lambda options, x: lambda x: current[-1], None, [on_gpu(index, 4)])
        assert bound(None) == index
