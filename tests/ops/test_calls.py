"""The cache of bound plans: a hit gives a first call's bits, and refuses what a first call would."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import lowprec
from lowprec.envconfig import state
from lowprec.nn import Linear
from lowprec.ops import calls, gemm_call
from tests.helpers.support import (
    BF16,
    DEVICE,
    FP16,
    Sevens,
    assert_rows_close,
    assert_same_bytes,
    every_format,
    every_recipe,
    exact_product,
    needs_triton,
    uneven,
)

N, K = (256, 1024) if DEVICE == "cuda" else (16, 128)
SHAPES = [(1, K), (2, 3, K), (40, K), *([(300, K), (2, 2048, K)] if DEVICE == "cuda" else [])]


@pytest.fixture(autouse=True)
def _inference_on_our_kernels():
    """On a CPU, auto would take `reference`, which binds nothing."""
    lowprec.reload()
    interpreted = DEVICE == "cpu" and not needs_triton.args[0]
    with torch.no_grad(), lowprec.override(lowprec_backend="triton" if interpreted else "auto"):
        yield


def layer(recipe="nvfp4_w4a16", bias=True):
    return Linear.from_linear(torch.nn.Linear(K, N, bias, DEVICE, BF16), recipe)


def warm(module, x):
    return [module(x) for _ in range(3)][-1]


def first_call(module, x):
    with lowprec.override():
        return module(x)


@every_recipe
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_hit_gives_a_first_calls_bits_for_another_input_and_layer(recipe, shape, monkeypatch):
    first, second, x = layer(recipe), layer(recipe), uneven(*shape)
    kept = warm(first, uneven(*shape))
    before, expected = kept.clone(), first_call(second, x)
    a = x if second.activations is None else lowprec.quantize(x, second.activations)
    assert_rows_close(expected, exact_product(a, second.weight, second.bias))
    assert lowprec.linear(x, second.weight, second.bias, second.activations).equal(expected)
    monkeypatch.delattr(gemm_call, "_checked")
    assert second(x).equal(expected) and kept.equal(before)


def test_a_tensor_subclass_sees_the_operator_at_every_call():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    for _ in range(3):
        lowprec.gelu_mul_quantize(uneven(4, K).as_subclass(Watching), "fp8_token")
    assert seen.count(torch.ops.lowprec.quantize.default) == 3


@every_format
def test_a_bound_quantizer_gives_a_first_calls_bytes(format):
    for x in [uneven(2, 3, K) * scale for scale in (1, 7, 50)]:
        q = lowprec.quantize(x, format)
        with lowprec.override():
            assert_same_bytes(q, lowprec.quantize(x, format))


@pytest.mark.parametrize(("format", "name"), [("fp8_tensor", "input_scale"), ("nvfp4", "input_global_scale")])
def test_a_static_scale_is_read_at_each_call_also_as_a_parameter(format, name):
    module, x = Linear(lowprec.quantize(uneven(N, K), format), None, format), uneven(20, K)
    dynamic = warm(module, x)
    setattr(module, name, torch.nn.Parameter(torch.tensor(0.5, device=DEVICE), requires_grad=False))
    results = [warm(module, x)]
    getattr(module, name).mul_(0.03)
    results.append(module(x))
    for out, value in zip(results, (0.5, 0.5 * torch.tensor(0.03).item()), strict=True):
        assert out.equal(lowprec.linear(x, module.weight, None, format, **{name: value}))
    assert not results[0].equal(results[1]) and not results[1].equal(dynamic)
    getattr(module, name).zero_()
    if DEVICE == "cuda":
        assert module(x).isnan().all()
    else:
        with pytest.raises(ValueError, match="positive"):
            module(x)


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a8"])
def test_other_strides_offsets_and_types_are_told_apart(recipe):
    rows = 40 if DEVICE == "cuda" else 4
    module, wide = layer(recipe), uneven(rows, 4 * K)
    inputs = [
        wide[:, :K],
        wide[:, 8 : K + 8],
        wide[:, 1 : K + 1],
        wide[:, ::4],
        wide.view(-1, K)[:rows],
        wide.view(2, -1, K)[:, :2],
        wide[:, :K].to(FP16),
    ]
    for x in inputs * 3:
        assert module(x).equal(first_call(module, x.contiguous()))
    with torch.autocast(DEVICE, FP16):
        assert module(inputs[0]).dtype == FP16
    with torch.enable_grad():
        assert module(inputs[0]).requires_grad


def _replace(name, change):
    return lambda module: setattr(
        getattr(module.qweight, name), "data", change(getattr(module.qweight, name))
    )


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("bias has shape", lambda module: setattr(module.bias, "data", module.bias[:-1])),
        ("bias's dtype", lambda module: setattr(module.bias, "data", module.bias.double())),
        (
            "bias is on device meta",
            lambda module: setattr(module, "bias", torch.nn.Parameter(module.bias.to("meta"))),
        ),
        ("Unknown format", lambda module: setattr(module, "activations", "fp9")),
        ("takes input_scale", lambda module: setattr(module, "input_global_scale", module.bias[0].float())),
        ("do not make a tensor", _replace("scale", lambda scale: scale[:-1])),
        ("bfloat16", _replace("data", lambda data: data.to(BF16))),
        ("scales must be", _replace("scale", lambda scale: scale.to(BF16))),
        ("they must be", _replace("data", lambda data: data[:, :-16])),
    ],
)
def test_a_warm_layer_refuses_what_a_new_one_would(cause, change):
    module, x = layer("fp8_w8a8"), uneven(2, K)
    warm(module, x)
    change(module)
    with pytest.raises(lowprec.LowprecError, match=cause):
        module(x)


def test_a_new_backend_and_a_flag_are_seen(register):
    module, x = layer(bias=False), uneven(1, K)
    expected = warm(module, x)
    register("sevens", Sevens())
    with lowprec.override(lowprec_backend="auto"):
        assert (warm(module, x) == 7).all()
        with lowprec.override(lowprec_disabled_backends="sevens"):
            assert_rows_close(module(x), expected.double().cpu())


@every_recipe
def test_the_cache_keeps_no_tensor_alive(recipe):
    module, x = layer(recipe), uneven(20, K)
    out = warm(module, x)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, out, *module.parameters())]
    del module, x, out
    gc.collect()
    assert state.current().calls and [each() for each in storages] == [None] * len(storages)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(calls, "MOST_CALLS", 4)
    module = layer()
    for rows in range(1, 8):
        module(uneven(rows, K))
    assert len(state.current().calls) == 4


@needs_triton
def test_a_later_launch_puts_each_tensors_address_in_its_place(monkeypatch):
    from lowprec.backends.triton import launch

    seen = []
    monkeypatch.setattr(launch, "_through_jit", lambda *arguments, **named: "compiled")
    monkeypatch.setattr(launch, "_private_launcher", lambda _: (lambda *given: seen.append(given), ("own",)))
    monkeypatch.setattr(launch, "stream_getter", lambda gpu: lambda: "stream")
    monkeypatch.setattr(launch, "_chip_options", lambda target: {})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    kernel = SimpleNamespace(arg_names=["out", "n", "bias", "x"])
    start = launch.Launch(kernel, (2,), None, dict.fromkeys(("x", "bias", "out")), n=5)
    pairs = torch.zeros(3, 2, 4)
    for x, out in pairs:
        start(x, None, out)
    assert seen == [(2, 1, 1, "stream", "own", out.data_ptr(), 5, None, x.data_ptr()) for x, out in pairs[1:]]


@pytest.mark.gpu
def test_a_profiler_sees_a_bound_launch():
    hook = pytest.importorskip("triton").knobs.runtime.launch_enter_hook
    module, x, seen = layer(), uneven(1, K), []
    expected = warm(module, x)
    hook.add(seen.append)
    try:
        assert module(x).equal(expected)
    finally:
        hook.remove(seen.append)
    assert [each.get()["name"] for each in seen] == ["_mm_block_decoded_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("version", [(3, 7), (9, 9)], ids=["through its wrapper", "the public way"])
def test_another_triton_is_launched_less_directly(monkeypatch, version):
    monkeypatch.setattr("lowprec.backends.triton.launch.triton_version", lambda: version)
    module, x = layer("fp8_w8a8"), uneven(1, K)
    assert warm(module, x).equal(first_call(module, x))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 40])
def test_threads_share_a_bound_call(rows):
    module, inputs = layer(bias=False), [uneven(rows, K) for _ in range(4)]
    expected = [module(x) for x in inputs]

    def is_right(x, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([module(x) for _ in range(200)]).eq(right).all().item()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_right, inputs, expected)) == [True] * 4
