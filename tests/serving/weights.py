"""An engine's quantized layers, beside those of lowprec under transformers."""

from unittest import mock

import torch

from lowprec.checkpoints import tables
from lowprec.nn import Embedding, Experts, Linear


def _inputs(columns, device, dtype):
    return torch.randn(5, columns, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def _routing(experts, device):
    scores = torch.rand(5, experts, generator=torch.Generator().manual_seed(0)).topk(2)
    return scores.indices.to(device), scores.values.to(device)


def _linear_layers(layer, method, names):
    """Each of the checkpoint's layers in it, with its values and with its outputs."""
    from lowprec.integrations.vllm.rows import Rows

    widths = method.widths if len(method.parts) > 1 else [sum(method.widths)]
    x = _inputs(method.columns, method.start_up.device, method.start_up.dtype)
    with mock.patch.object(method, "gate", None):
        outputs = method.apply(layer, x, getattr(layer, "bias", None)).cpu().split(widths, 1)
    for gemm, indices in method.gemms:
        if isinstance(gemm, Rows):
            weight = gemm.weight(layer, torch.float32)
            indices = indices if len(method.parts) > 1 else [0]
            for index, values in zip(
                indices, weight.dequantize().split([widths[i] for i in indices]), strict=True
            ):
                yield names[list(method.parts)[index]], (values.cpu(), outputs[index], weight.format.value)


@torch.no_grad()
def held_layers(model):
    """This runs on each rank. Layers go by their names in transformers."""
    from vllm.model_executor.layers.linear import LinearBase

    from lowprec.integrations.vllm.experts import LowprecExpertsMethod
    from lowprec.integrations.vllm.linear import LowprecLinearMethod

    found = {}
    configs = (each.quant_config for each in model.modules() if isinstance(each, LinearBase))
    placement = next(filter(None, configs)).placement
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, LowprecLinearMethod):
            found |= _linear_layers(layer, method, placement.checkpoint.model_names)
        elif isinstance(method, LowprecExpertsMethod):
            (stored,) = (name for name, place in placement.stream.places.items() if place.layer is layer)
            device = method.start_up.device
            ids, weights = _routing(method.form.num_experts, device)
            output = method.apply(
                layer, _inputs(method.form.hidden_size, device, method.start_up.dtype), weights, ids.int()
            )
            stacks = [
                each.weight(layer, torch.float32).dequantize().cpu() for each in (method.gate_up, method.down)
            ]
            found[placement.checkpoint.model_names[stored]] = (stacks, output.cpu(), method.own_experts)
    return found


def _share(whole, shape, rank, ranks):
    """A rank's rows or columns. Several ranks may hold one KV head, and a head has rows of padding."""
    rows, columns = shape
    if columns < whole.shape[1]:
        return whole.chunk(ranks, 1)[rank]
    copies = rows * ranks // len(whole) if len(whole) % rows == 0 else 1
    part = whole[rank // copies * rows :][:rows]
    return torch.nn.functional.pad(part, (0, 0, 0, rows - len(part)))


def _assert_close(actual, expected, name):
    """The same inputs give the same codes, so only the order of a sum may differ."""
    error = (actual.float() - expected.float().cpu()).norm() / expected.float().norm().cpu()
    assert error < (1e-5 if actual.dtype == torch.float32 else 1e-2), (name, error)


def _assert_same_experts(name, experts, held, rank, ranks):
    (gate_up, down), output, own = held
    expected = [each.weight.dequantize().cpu()[own] for each in (experts.gate_up, experts.down)]
    if down.shape != expected[1].shape:
        expected[0] = expected[0].unflatten(1, (2, ranks, -1))[:, :, rank].flatten(1, 2)
        expected[1] = expected[1].chunk(ranks, 2)[rank]
    assert gate_up.equal(expected[0]) and down.equal(expected[1]), name
    if ranks == 1:
        device = experts.down.weight.device
        x = _inputs(experts.hidden_size, device, output.dtype)
        _assert_close(output, experts(x, *_routing(experts.num_experts, device)), name)


@torch.no_grad()
def assert_same_layers(llm, model):
    """Each is there, with the same values, and on one rank with the same outputs. Returns their formats."""
    modules = model.named_modules()
    expected = {name: each for name, each in modules if isinstance(each, Linear | Embedding | Experts)}
    expected = {name: each for name, each in expected.items() if name not in tables.sharers(model)}
    ranks = llm.llm_engine.vllm_config.parallel_config.tensor_parallel_size
    formats = {}
    for rank, layers in enumerate(llm.apply_model(held_layers)):
        for name, held in layers.items():
            layer = expected[name]
            if isinstance(layer, Experts):
                _assert_same_experts(name, layer, held, rank % ranks, ranks)
                formats[name] = None
                continue
            values, output, formats[name] = held
            assert values.equal(_share(layer.weight.dequantize().cpu(), values.shape, rank % ranks, ranks)), (
                name
            )
            if ranks == 1 and isinstance(layer, Linear):
                x = _inputs(layer.in_features, layer.weight.device, output.dtype)
                _assert_close(output[:, : layer.out_features], layer(x), name)
    assert formats.keys() == expected.keys()
    return formats
