"""The benchmark of Flux, on a tiny model."""

from functools import partial

import pytest
import torch

import lowprec
from lowprec.bench import flux, peers
from lowprec.bench.results import BF16, OURS, TORCHAO
from tests.helpers.support import DEVICE, needs_row_scales_in_torch

tiny_diffusers = pytest.importorskip("tests.helpers.tiny_diffusers")


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.setattr(flux, "medians_in_turns", partial(flux.medians_in_turns, rounds=1))
    monkeypatch.setattr(flux, "_PASSES", 1)
    model = tiny_diffusers.tiny("flux").to(DEVICE).bfloat16()
    with torch.no_grad():
        yield lambda form: flux.compare(model, form, flux.inputs_for(model, 16, 8))


@pytest.mark.parametrize(
    "form", ["eager", *(pytest.param(form, marks=pytest.mark.slow) for form in flux.FORMS[1:])]
)
def test_each_form_times_ours_beside_bf16(compare, form):
    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph):
        times = compare(form).microseconds
    assert {OURS, BF16} <= times.keys()
    assert len(graphs) == len(times) * {"eager": 0, "compiled by blocks": 2, "compiled whole": 1}[form]


@needs_row_scales_in_torch
def test_torchao_is_timed_and_leaves_inductors_settings_alone(compare, monkeypatch):
    api = pytest.importorskip("torchao.quantization.quant_api")
    if not peers.can_run(TORCHAO, torch.empty(0, device=DEVICE).device):
        if DEVICE != "cpu":
            pytest.skip("torchao refuses this GPU")
        # It refuses a CPU too, but computes on one.
        monkeypatch.setattr(api, "_check_hardware_support", lambda granularity: None)
        monkeypatch.setattr(peers, "can_run", lambda name, device: True)
    assert TORCHAO in compare("eager").microseconds
    for name in peers.TORCHAO_INDUCTOR_OPTIONS:
        assert getattr(torch._inductor.config, name) is False


def test_a_wrong_model_is_not_timed(compare, monkeypatch):
    def without_a_head(model):
        model.proj_out.weight.zero_()
        return model

    monkeypatch.setattr(peers, "can_run", lambda name, device: True)
    monkeypatch.setattr(peers, "torchao_rowwise", without_a_head)
    with pytest.raises(lowprec.LowprecError, match="torchao has a row error"):
        compare("eager")
