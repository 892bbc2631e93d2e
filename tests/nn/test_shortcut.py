"""An eager layer replays its launches from the third call on."""

import threading

import pytest
import torch

import lowprec
from lowprec.backends.triton.replay import Recording
from lowprec.nn import Linear, shortcut
from tests.helpers.support import BF16, DEVICE, FP16, Sevens, captured, every_recipe, uneven


@pytest.fixture(autouse=True)
def _inference():
    lowprec.reload()
    with torch.no_grad():
        yield


def layer(recipe="nvfp4_w4a16", bias=True):
    return Linear.from_linear(torch.nn.Linear(1024, 256, bias, DEVICE, BF16), recipe)


def warm(module, x):
    return [module(x) for _ in range(3)][-1]


@pytest.mark.gpu
@every_recipe
@pytest.mark.parametrize("shape", [(1, 1024), (2, 3, 1024), (40, 1024), (300, 1024)])
def test_a_replay_gives_the_checked_calls_bits_for_other_inputs_and_layers(recipe, shape):
    first, second, x = layer(recipe), layer(recipe), uneven(*shape)
    kept = warm(first, uneven(*shape))
    before = kept.clone()
    assert second(x).equal(second.checked_forward(x)) and kept.equal(before)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "nvfp4_w4a4", "fp8_w8a8", "fp8_w8a8_block"])
def test_a_replay_skips_the_checks(monkeypatch, recipe):
    module, x = layer(recipe), uneven(1, 1, 1024)
    expected = warm(module, x)
    monkeypatch.delattr(Linear, "checked_forward")
    assert module(x).equal(expected)


@pytest.mark.gpu
def test_other_strides_offsets_types_and_modes_are_told_apart():
    module, wide = layer(), uneven(4, 4096)
    inputs = [
        wide[:, :1024],
        wide[:, 8:1032],
        wide[:, 1:1025],
        wide[:, ::4],
        wide[0].view(4, 1024),
        wide[:, :1024].to(FP16),
    ]
    for x in inputs * 3:
        assert module(x).equal(module.checked_forward(x))
    with torch.autocast("cuda", FP16):
        assert module(inputs[0]).dtype == FP16
    with torch.enable_grad():
        assert module(inputs[0]).requires_grad
    module.activations = lowprec.Format.NVFP4
    assert module(inputs[0]).equal(module.checked_forward(inputs[0]))
    module.bias.data = module.bias.data.cpu()
    with pytest.raises(ValueError, match="bias is on device cpu"):
        module(inputs[0])


@pytest.mark.gpu
def test_a_new_backend_is_chosen_and_never_replayed(register):
    module, x = layer(bias=False), uneven(1, 1024)
    warm(module, x)
    register("sevens", Sevens())
    assert (warm(module, x) == 7).all()


@pytest.mark.gpu
def test_a_replay_follows_the_stream_and_can_be_captured():
    module, x = layer("fp8_w8a8"), uneven(1, 1024)
    warm(module, x)
    graph, out = captured(lambda: module(x))
    x.copy_(uneven(1, 1024))
    graph.replay()
    assert out.equal(module.checked_forward(x))


@pytest.mark.gpu
def test_a_profiler_sees_the_triton_launches_of_a_replay():
    hook = pytest.importorskip("triton").knobs.runtime.launch_enter_hook
    module, x, seen = layer(), uneven(1, 1024), []
    expected = warm(module, x)
    hook.add(seen.append)
    try:
        assert module(x).equal(expected)
    finally:
        hook.remove(seen.append)
    assert [each.get()["name"] for each in seen] == ["_mm_nvfp4_kernel"]


@pytest.mark.gpu
def test_threads_share_a_replay():
    module, inputs, right = layer(bias=False), [uneven(2, 1024) for _ in range(4)], []

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            right.append(
                torch.stack([module(x) for _ in range(200)]).eq(module.checked_forward(x)).all().item()
            )

    threads = [threading.Thread(target=call, args=(x,)) for x in inputs]
    torch.cuda.synchronize()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4


@pytest.mark.gpu
def test_the_replays_are_bounded(monkeypatch):
    monkeypatch.setattr(shortcut, "_MOST_REPLAYS", 4)
    module = layer()
    for rows in range(17, 32):
        warm(module, uneven(rows, 1024))
    assert 0 < len(lowprec.envconfig.state.current().replays) <= 4


class Kernel(list):
    """Keeps the arguments that it is started with."""

    def __call__(self, *arguments, stream):
        self.append((stream, *arguments))


def recorded(x, kernel, step):
    with Recording([x]) as record:
        out = x.new_empty(2, 4)
        record.note(kernel, [step(x, out), out, 7])
    return record.replay(out.view(8))


def test_a_replay_points_into_the_new_tensors():
    kernel, x = Kernel(), torch.ones(4, 4)
    out = recorded(torch.ones(4, 4), kernel, lambda x, out: x[1:].t())(x, [x.data_ptr()], 9)
    assert out.shape == (8,) and kernel == [(9, x[1:].data_ptr(), out.data_ptr(), 7)]


@pytest.mark.parametrize(
    "step",
    [
        lambda x, out: x.t().contiguous(),
        lambda x, out: out.zero_(),
        lambda x, out: out.__setitem__(0, 1),
        lambda x, out: torch.neg(x[:2], out=out),
        lambda x, out: (x, 3),
    ],
)
def test_a_call_in_which_torch_computes_is_not_replayed(step):
    assert recorded(torch.ones(4, 4), Kernel(), step) is None
