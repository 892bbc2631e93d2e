"""`lowprec.compare`."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowprec
from tests.helpers.support import DEVICE, NAN
from tests.helpers.tiny_models import tiny_llama
from tests.ptq.support import stack
from tests.ptq.test_refine import tiny_mixtral


class Gives(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, x=None, attention_mask=None):
        return self.result


def test_the_errors_are_those_of_the_outputs_and_of_each_layer_on_the_originals_input(tmp_path):
    model, x = stack(), torch.randn(10, 32, device=DEVICE)
    quantized = lowprec.quantize_model(copy.deepcopy(model), {"1": "nvfp4_w4a16", "0": "fp8_w8a16"})
    report = lowprec.compare(model, quantized, iter([x[:3], (x[3:7],), {"input": x[7:]}]))
    with torch.no_grad():
        assert report.error == pytest.approx(float((quantized(x) - model(x)).norm() / model(x).norm()), 1e-3)
        own = (quantized[1](model[0](x)) - model[:2](x)).norm(dim=1) / model[:2](x).norm(dim=1)
    assert list(report.layers) == ["1", "0"] and report.layers["1"] == pytest.approx(float(own.mean()), 1e-3)
    assert (report.kl, report.agreement) == (None, None) and model.training and quantized.training
    assert f"{report.error:.4f}" in str(report) and "worst 2 of 2 layers" in str(report)
    pytest.importorskip("matplotlib")
    report.plot(tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("build", [tiny_llama, tiny_mixtral])
@torch.no_grad()
def test_the_kl_is_the_mean_over_the_tokens_that_are_not_padding(build):
    model, tokens = build(), torch.arange(3, 23)[None]
    quantized = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a16")
    theirs, ours = (each(tokens).logits[0].double().log_softmax(-1) for each in (model, quantized))
    padded = {"input_ids": F.pad(tokens, (0, 9)), "attention_mask": F.pad(torch.ones_like(tokens), (0, 9))}
    report = lowprec.compare(model, quantized, [padded])
    assert report.kl == pytest.approx(
        float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True)), 1e-3
    )
    assert report.agreement == pytest.approx(float((ours.argmax(1) == theirs.argmax(1)).float().mean()))
    assert report.layers == pytest.approx(lowprec.compare(model, quantized, [tokens]).layers, 1e-3)
    assert any(name.endswith("experts") for name in report.layers) == (build is tiny_mixtral)


def test_a_plain_tensor_is_logits_on_request_and_may_rule_classes_out():
    theirs, ours = (Gives(torch.tensor([p]).log()) for p in ([0.75, 0.25, 0], [0.25, 0.75, 0]))
    report = lowprec.compare(theirs, ours, [()], logits=True)
    assert (report.kl, report.agreement) == (pytest.approx(0.5 * 1.098612), 0)


def test_one_logit_is_a_score_and_has_no_kl():
    report = lowprec.compare(*(Gives({"logits": torch.full((3, 1), value)}) for value in (2.0, 1.0)), [()])
    assert (report.error, report.kl, report.agreement) == (0.5, None, None)


def test_embeddings_are_judged_by_their_nearest_neighbours_without_the_padding():
    def encoder(*degrees):
        angles = torch.tensor(degrees).deg2rad()
        states = torch.stack([angles.cos(), angles.sin()], 1)
        return Gives({"last_hidden_state": torch.stack([states, 100 * torch.randn(4, 2)], 1)})

    batch = {"attention_mask": torch.tensor([[1, 0]] * 4)}
    report = lowprec.compare(encoder(0.0, 10, 30, 90), encoder(0.0, 18, 30, 90), [batch])
    assert (report.agreement, report.kl) == (0.75, None) and "nearest neighbour" in str(report)


@pytest.mark.parametrize(
    ("second", "batches", "cause"),
    [
        (stack(), torch.ones(2, 32), "put it in a list"),
        (stack(), [], "no batch"),
        (stack(), [torch.ones(2, 32), torch.ones(2, 5)], "original cannot run batch 1"),
        (stack(), [torch.full((2, 32), NAN)], "original gives NaN or Inf for batch 0"),
        (Gives(torch.full((2, 32), NAN)), [torch.ones(2, 32)], "quantized model gives NaN"),
        (Gives(torch.ones(2, 1)), [torch.ones(2, 32)], "shapes"),
        (Gives("text"), [torch.ones(2, 32)], "no float tensor"),
        ("folder", [torch.ones(2, 32)], "must be a torch.nn.Module"),
    ],
)
def test_bad_input_is_named(second, batches, cause):
    with pytest.raises(ValueError, match=cause):
        lowprec.compare(stack(), second, batches)


def test_a_model_that_was_quantized_in_place_is_not_compared_with_itself():
    model = stack()
    with pytest.raises(ValueError, match="deepcopy"):
        lowprec.compare(model, lowprec.quantize_model(model, "fp8_w8a16"), [torch.ones(2, 32)])


def test_the_example_scores_each_row_on_each_text(folder, text, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples/quality.py")
    options = ["--model", folder, "--files", text, "--tokens", "64", "--calibration-tokens", "64"]
    monkeypatch.setattr(sys, "argv", [script, "nvfp4_w4a16:nearest", "9:refine:self", *options])
    runpy.run_path(script, run_name="__main__")
    header, *rows = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    assert header[:4] == ["Row", "reference", "text.txt", "Mean"]
    assert float(rows[0][3]) > float(rows[1][3])
