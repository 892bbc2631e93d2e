"""What `make test-installs` runs on each installed copy, so nothing here may read the checkout."""

import json

import torch

import lowprec
from tests.helpers.support import DEVICE, assert_rows_close, exact_product, gaussian
from tests.helpers.tiny_models import tiny_llama


@torch.no_grad()
def test_a_model_is_quantized_saved_and_loaded(tmp_path):
    model = lowprec.quantize_model(tiny_llama().to(DEVICE), "nvfp4_w4a16")
    lowprec.save(model, tmp_path / "saved")
    loaded = lowprec.load(tmp_path / "saved", DEVICE)

    tokens = torch.arange(8, device=DEVICE)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    w, x = loaded.model.layers[0].mlp.up_proj.weight, gaussian(16, 64)
    assert w.format == "nvfp4"
    assert_rows_close(lowprec.scaled_mm(x, w), exact_product(x, w))


def test_the_command_writes_a_checkpoint_and_scores_it_on_its_own_text(run, folder, tmp_path):
    out = str(tmp_path / "out")
    run("quantize", folder, out, "--recipe", "fp8_w8a8")
    printed = run("compare", folder, "--checkpoint", out, "--max-tokens", "64", "--json")
    original, quantized = json.loads(printed)["results"]
    assert quantized["weight_bytes"] < original["weight_bytes"]
    assert 0 < quantized["kl"] < 1e-3
