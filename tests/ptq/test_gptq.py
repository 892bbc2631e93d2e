"""GPTQ, and running a model block by block."""

import copy
import weakref

import pytest
import torch
from torch import nn

import lowprec
from lowprec.nn import Linear
from lowprec.ptq import gptq, sequential
from tests.helpers.support import (
    DEVICE,
    FP32,
    gaussian,
)
from tests.helpers.tiny_models import key_sharing_gemma4
from tests.ptq.support import quantized_names, stack


def correlated(rows, width=96):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(width, width, generator=generator) * torch.logspace(0, -2, width)[:, None]
    return (torch.randn(rows, width) @ mixing).to(DEVICE)


@pytest.mark.parametrize(
    ("recipe", "width"),
    [
        ("nvfp4_w4a16", 160),
        ("fp8_w8a16", 150),
        ("fp8_w8a8_block", 160),
        ("mxfp4_w4a16", 160),
        ("mxfp8_w8a16", 160),
    ],
)
def test_gptq_lowers_the_error_on_inputs_that_it_has_not_seen(recipe, width):
    model, unseen = nn.Sequential(nn.Linear(width, 40)).to(DEVICE), correlated(200, width)

    def error(**options):
        (layer,) = lowprec.quantize_model(copy.deepcopy(model), recipe, **options)
        return (unseen @ (layer.weight.dequantize() - model[0].weight).t()).norm()

    assert error(method="gptq", calibration=(correlated(100, width) for _ in range(5))) < 0.7 * error()


class Residual(nn.Module):
    """Optionally with a connection that skips from the first block to the end."""

    def __init__(self, skips):
        super().__init__()
        self.first, self.unused, self.last = nn.Linear(96, 32), nn.Linear(32, 32), nn.Linear(32, 16)
        self.blocks, self.skips = (
            nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Tanh()) for _ in range(4)),
            skips,
        )

    def forward(self, x, gain=1.0):
        outputs = [self.first(x) * gain]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        return self.last(outputs[-1].add_(outputs[1] * self.skips))


@pytest.mark.parametrize(("skips", "hands_on"), [(0, 0), (1, 0), (0, 1)])
def test_each_block_sees_what_the_quantized_ones_before_it_give(monkeypatch, caplog, skips, hands_on):
    model, x, seen, refine = Residual(skips).to(DEVICE), correlated(50), [], gptq.refine
    state = {}
    model.blocks[0][2].register_forward_hook(lambda module, args, out: state.update(mean=out.mean()))
    model.blocks[2][2].register_forward_hook(lambda module, args, out: out + hands_on * state["mean"])
    monkeypatch.setattr(gptq, "refine", lambda *arguments: seen.append(arguments[2]) or refine(*arguments))
    lowprec.quantize_model(
        model, "nvfp4_w4a16", method="gptq", calibration=[x[:10], (x[10:20],), {"x": x[20:]}]
    )
    assert all(module.training for module in model.modules())
    assert len(quantized_names(model)) == 7 and "No calibration batch reached unused" in caplog.text
    assert len(seen) == 6
    inputs = []
    for module in model.modules():
        module.register_forward_pre_hook(
            lambda layer, args: inputs.append(args[0]) if isinstance(layer, Linear) else None
        )
    for batch in (x[:10], x[10:20], x[20:]):
        model.eval()(batch)
    for index, hessian in enumerate(seen):
        given = torch.cat(inputs[index::6])
        torch.testing.assert_close(hessian, given.t() @ given, rtol=1e-3, atol=1e-2)


def test_work_and_memory_do_not_grow_with_the_depth(monkeypatch):
    model, alive, most, calls = stack(12), weakref.WeakValueDictionary(), [], []
    one_pass, forward = sequential.SequentialRunner._pass, Linear.forward

    def counted(*arguments):
        outputs = one_pass(*arguments)
        alive.update({id(output): output for output in outputs})
        most.append(len(alive))
        return outputs

    monkeypatch.setattr(sequential.SequentialRunner, "_pass", counted)
    monkeypatch.setattr(Linear, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    lowprec.quantize_model(model, "fp8_w8a16", method="gptq", calibration=[gaussian(9, 32, dtype=FP32)])
    assert max(most) <= 2 and len(calls) == 11


@torch.no_grad()
def test_gptq_takes_blocks_that_share_keys_and_values():
    model, tokens = key_sharing_gemma4(), torch.arange(3, 27).view(2, 12)
    expected = model(tokens).logits
    searched = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")
    lowprec.quantize_model(model, "nvfp4_w4a16", method="gptq", calibration=[tokens])
    assert quantized_names(model) == quantized_names(searched)
    assert (model(tokens).logits - expected).norm() < (searched(tokens).logits - expected).norm()


@pytest.mark.parametrize(("size", "every"), [(100, 256), (1e3, 2048), (1e5, 256), (1e5, 16), (1e25, 256)])
@pytest.mark.parametrize("rows_a_batch", [2048, 1])
@torch.no_grad()
def test_a_few_huge_inputs_do_not_make_gptq_spoil_the_others(size, every, rows_a_batch):
    model, x = (
        nn.Sequential(nn.Linear(256, 64, bias=False)),
        torch.randn(2048 // (4 if rows_a_batch == 1 else 1), 256),
    )
    x[::every, 7], x[::every, 90] = size, -size / 2

    def error(method):
        batches = x.split(rows_a_batch)
        (layer,) = lowprec.quantize_model(
            copy.deepcopy(model), "nvfp4_w4a16", method=method, calibration=batches
        )
        return (layer.weight.dequantize() - model[0].weight).norm()

    assert error("gptq") < 1.25 * error("search")
