from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import TOKENS, quantized, tied_qwen
from tests.checkpoints.tiny import tiny
from tests.helpers.processes import python


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(tmp_path):
    model = quantized("nvfp4_w4a4", tied_qwen, skip=("o_proj", "v_proj"), calibration=[TOKENS])
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data += torch.randn_like(parameter)
    lowprec.save(model, tmp_path / "qwen")
    for name in ("Qwen3ForCausalLM", "ApertusForCausalLM"):
        lowprec.save(lowprec.quantize_model(tiny(name), "fp8_w8a16"), tmp_path / name)

    def run(rank):
        return python("-m", "tests.checkpoints.ranks", rank, tmp_path, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, "01"):
            assert result.returncode == 0, result.stderr[-3000:]


def test_without_a_process_group_the_error_says_how_to_start():
    with pytest.raises(lowprec.LowprecError, match="torchrun"):
        lowprec.load(SAMPLES / "ct-nvfp4", tensor_parallel=True)


def test_heads_that_the_ranks_cannot_share_are_named(monkeypatch):
    monkeypatch.setattr(lowprec.checkpoints.tensor_parallel, "place_in", lambda group: (0, 3))
    with pytest.raises(ValueError, match=r"num_attention_heads is \d+, which 3 ranks"):
        lowprec.load(SAMPLES / "ct-nvfp4", tensor_parallel=True)
