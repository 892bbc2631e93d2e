import pytest
import torch

import lowprec
from tests.support import BF16, DEVICE, assert_same_bytes, every_format, every_recipe, uneven

pytestmark = pytest.mark.gpu


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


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


@every_recipe
@pytest.mark.parametrize("m", [1, 40, 301])
def test_a_replay_sees_new_inputs_and_newly_loaded_weights(recipe, m):
    first, second, x = layer(recipe), layer(recipe), uneven(m, 1024)
    first(x)
    graph, out = captured(lambda: first(x))
    x.copy_(uneven(m, 1024))
    first.load_state_dict(second.state_dict())
    lowprec.reload()
    graph.replay()
    assert torch.equal(out, second(x))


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
