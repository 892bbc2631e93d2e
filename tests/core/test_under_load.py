"""Many threads, many calls, and too little memory."""

import copy
import gc
import itertools
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec
from lowprec.nn import Linear
from tests.helpers.paged import batch
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP32,
    RECIPES_BY_KERNEL,
    assert_rows_close,
    gaussian,
    raw,
    uneven,
)

THREADS = 8


def layer(recipe, k=1024, n=256):
    return Linear.from_linear(torch.nn.Linear(k, n, bias=False, device=DEVICE, dtype=BF16), recipe)


@pytest.fixture
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_frequent_switches")
def test_eight_threads_get_the_old_or_the_new_backends_bits_while_another_reloads(environment):
    sizes = (1024, 256) if DEVICE == "cuda" else (64, 16)
    layers, paged = [layer(recipe, *sizes) for recipe in RECIPES_BY_KERNEL], batch([20, 5])
    # Each thread has its own input, so a result that strays into another thread shows.
    inputs = [uneven(1 if index % 2 else 40, sizes[0]) for index in range(THREADS)]
    calls = [*layers, lambda x: lowprec.quantize(x, "nvfp4").dequantize(), lambda x: paged.run()]
    flags, expected = ("auto", "reference"), []
    for flag in flags:
        with lowprec.override(lowprec_backend=flag):
            expected.append([[call(x) for call in calls] for x in inputs])

    def work(index):
        for _, (at, call) in itertools.product(range(15), enumerate(calls)):
            out = call(inputs[index])
            assert any(torch.equal(out, each[index][at]) for each in expected), (index, at)

    # Adding a variable may move the environment while a C library reads it. Changing one does not.
    environment("LOWPREC_BACKEND", "auto")
    with ThreadPoolExecutor(THREADS) as pool:
        workers = [pool.submit(work, index) for index in range(THREADS)]
        for flag in itertools.cycle(flags):
            environment("LOWPREC_BACKEND", flag)
            lowprec.reload()
            if not wait(workers, timeout=0.005).not_done:
                break
    assert [worker.result() for worker in workers] == [None] * THREADS


class Memory(NamedTuple):
    objects: int
    resident: int  # bytes, where Linux tells them
    on_gpu: int


def memory():
    gc.collect()
    statm = Path("/proc/self/statm")
    resident = int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
    return Memory(
        sys.getallocatedblocks(), resident, torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    )


@pytest.mark.slow
def test_memory_is_flat_over_a_hundred_thousand_calls_with_varying_row_counts():
    x, layers = (
        gaussian(2048, 16),
        [layer(recipe, 16, 16) for recipe in ("fp8_w8a16", "fp8_w8a8", "nvfp4_w4a4")],
    )
    # On a CPU, quantizing takes most of the time, so most calls do none.
    layers += layers[:1] * (0 if DEVICE == "cuda" else 17)

    def run(counts, calls):
        for _, rows, module in zip(range(calls), itertools.cycle(counts), itertools.cycle(layers)):
            module(x[:rows])

    lowprec.reload()
    for module, rows in itertools.product(layers[:3], [*range(1, 102), 2048]):
        module(x[:rows])
    # The cache of calls is bounded. Both readings find it full, of the same mix of layers.
    run(range(1025, 1536), 2_000)
    before = memory()
    run(range(1, 102), 96_000)
    # A vendor's library may load more of its code for new row counts, so this is read before those.
    assert memory().resident - before.resident < 16 * 2**20
    run(range(1536, 2047), 4_000)
    # One object kept for each new shape would be more.
    assert memory().objects - before.objects < 1000
    assert memory().on_gpu <= before.on_gpu


class Exhausted(TorchDispatchMode):
    """Memory runs out after so many operators."""

    def __init__(self, operators):
        super().__init__()
        self.left = operators

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise torch.OutOfMemoryError
        return operator(*args, **kwargs or {})


class Block(torch.nn.Module):
    """Its first three layers share a global scale, which the first one sets, and its last two a weight."""

    def __init__(self):
        super().__init__()
        for name in ("q_proj", "k_proj", "v_proj", "first", "second"):
            self.add_module(name, torch.nn.Linear(64, 64))
        self.q_proj.weight.data *= 3
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.q_proj(x) + self.k_proj(x) + self.v_proj(x)))


@pytest.mark.parametrize(
    ("recipe", "method", "is_calibrated"),
    [("nvfp4_w4a16", "search", False), ("fp8_w8a8_tensor", "nearest", True), ("nvfp4_w4a4", "gptq", True)],
)
def test_wherever_memory_runs_out_the_model_runs_and_the_same_call_finishes(recipe, method, is_calibrated):
    original, x = Block().to(DEVICE), gaussian(40, 64, dtype=FP32)
    options = {"method": method, "calibration": [x] if is_calibrated else None}
    lowprec.quantize_model(copy.deepcopy(original), recipe, **options)
    whole = copy.deepcopy(original)
    with Exhausted(-1) as counter:
        lowprec.quantize_model(whole, recipe, **options)
    operators, halfway = -1 - counter.left, set()
    for point in (operators * step // 14 for step in range(14)):
        model = copy.deepcopy(original)
        with pytest.raises(torch.OutOfMemoryError), Exhausted(point):
            lowprec.quantize_model(model, recipe, **options)
        halfway.add(sum(isinstance(module, Linear) for module in model.children()))
        assert all(module.training and not module._forward_pre_hooks for module in model.modules())
        assert_rows_close(model(x), original(x), 0.4)
        lowprec.quantize_model(model, recipe, **options)
        ours, theirs = model.state_dict(), whole.state_dict()
        assert ours.keys() == theirs.keys() and model.first.qweight is model.second.qweight
        for name in ours:
            # Calibration sees the layers that are already quantized.
            if not is_calibrated or name.endswith(("bias", "qweight.global_scale")):
                assert torch.equal(raw(ours[name]), raw(theirs[name])), (point, name)
    assert halfway & {1, 2}, "no failure fell between layers that share a scale"
