import copy

import pytest
import torch

import lowprec
from lowprec.platform import real_target
from tests.helpers.support import (
    BF16,
    DEVICE,
    assert_a_thousand_queued_calls_equal_synchronised_ones,
    assert_same_bytes,
    captured,
    every_format,
    every_recipe,
    uneven,
)

pytestmark = pytest.mark.gpu


def layer(recipe):
    return lowprec.nn.Linear.from_linear(
        torch.nn.Linear(1024, 256, bias=False, device=DEVICE, dtype=BF16), recipe
    )


@every_format
def test_a_replay_quantizes_the_new_input(format):
    x = uneven(40, 1024)
    lowprec.quantize(x, format).dequantize()
    graph, (q, values) = captured(lambda: (q := lowprec.quantize(x, format), q.dequantize()))
    x.copy_(9 * uneven(40, 1024))
    graph.replay()
    assert_same_bytes(q, lowprec.quantize(x, format))
    assert torch.equal(values, q.dequantize())


@pytest.mark.fault(kind="reload-under-graph")
@every_recipe
@pytest.mark.parametrize("m", [1, 40, 301])
def test_a_replay_sees_new_inputs_and_newly_loaded_weights(recipe, m):
    first, second, x = layer(recipe), layer(recipe), uneven(m, 1024)
    first(x)
    (graph, out), original = captured(lambda: first(x)), copy.deepcopy(first)
    for source in (second, original):
        x.copy_(uneven(m, 1024))
        first.load_state_dict(source.state_dict())
        lowprec.reload()
        graph.replay()
        assert torch.equal(out, source(x))


@every_recipe
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_gpu(recipe):
    model, x = layer(recipe), uneven(40, 1024)
    expected, scale = model(x), torch.tensor(2.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = model(x)
        lowprec.quantize(x, "nvfp4", global_scale=scale).dequantize()
        lowprec.quantize(x, "fp8_tensor", scale=2.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


@pytest.mark.fault(kind="launch-race")
@pytest.mark.nvidia
@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "fp8_w8a8"])
def test_a_thousand_calls_back_to_back_on_a_side_stream_equal_synchronised_ones(recipe):
    assert_a_thousand_queued_calls_equal_synchronised_ones(layer(recipe), 1024)


@every_recipe
@pytest.mark.parametrize("m", [1, 40, 301])
def test_two_streams_share_one_layer(recipe, m):
    model, inputs = layer(recipe), [uneven(m, 1024), 50 * uneven(m, 1024)]
    streams, results = [torch.cuda.Stream() for _ in inputs], [[] for _ in inputs]
    expected = [model(x).cpu() for x in inputs]
    for stream in streams:
        with torch.cuda.stream(stream):
            # Both queues fill while this runs, so their kernels overlap afterwards.
            torch.cuda._sleep(200_000_000)
    for _ in range(100):
        for stream, x, outs in zip(streams, inputs, results, strict=True):
            with torch.cuda.stream(stream):
                outs.append(model(x))
    torch.cuda.synchronize()
    for outs, right in zip(results, expected, strict=True):
        assert (torch.stack(outs) == right.to(DEVICE)).all()


@pytest.mark.nvidia
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_group"])
def test_the_fused_quantizer_makes_no_tensor_in_between(format):
    x = uneven(2048, 2048)
    lowprec.silu_mul_quantize(x, format)
    torch.cuda.reset_peak_memory_stats()
    before, q = torch.cuda.memory_allocated(), lowprec.silu_mul_quantize(x, format)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * q.nbytes


@every_recipe
def test_after_a_warmup_no_row_count_compiles_a_kernel(monkeypatch, recipe):
    triton, module, compiled = pytest.importorskip("triton"), layer(recipe), []
    lowprec.warmup(module, max_rows=64)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    if real_target(torch.device(DEVICE, 0)).sm == 90:
        monkeypatch.setattr(
            "lowprec.backends.nvidia.hopper.kernels.machine_code", lambda *call: compiled.append(call)
        )
    for rows in range(1, 65):
        module(uneven(rows, 1024))
    assert compiled == []
