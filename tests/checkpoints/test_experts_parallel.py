"""Each rank's share of the experts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowprec
from lowprec.checkpoints import tensor_parallel
from lowprec.checkpoints.dialects.fp8 import Fp8
from lowprec.checkpoints.experts import find_experts
from lowprec.checkpoints.files import LoadedTensors, Tensors
from lowprec.nn import parallel_experts
from lowprec.nn.experts_form import ExpertsForm
from lowprec.nn.parallel_experts import Share
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.tiny import tiny_mixture
from tests.helpers.processes import python
from tests.helpers.support import FN, FP32

QWEN = SAMPLES / "experts/ct-nvfp4-qwen3-moe"


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(tmp_path):
    for name in ("GptOss", "Llama4", "NemotronH"):
        sizes = {"moe_intermediate_size": 64} if name == "NemotronH" else {}
        tiny_mixture(name, **sizes).save_pretrained(tmp_path / name)
    lowprec.save(
        lowprec.quantize_model(tiny_mixture("GptOss"), {"experts": "mxfp4_w4a16"}), tmp_path / "quantized"
    )

    def run(rank):
        return python("-m", "tests.checkpoints.experts_ranks", rank, tmp_path, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, "01"):
            assert result.returncode == 0, result.stderr[-3000:]


@pytest.fixture
def as_rank(monkeypatch):
    def pretend(rank, world_size):
        for module in (tensor_parallel, parallel_experts):
            monkeypatch.setattr(module, "place_in", lambda group: (rank, world_size))

    return pretend


def test_a_rank_reads_no_weight_of_another_ranks_experts(as_rank, monkeypatch):
    as_rank(2, 3)
    read, get = set(), Tensors._get
    monkeypatch.setattr(Tensors, "_get", lambda self, name: read.add(name) or get(self, name))
    experts = lowprec.load(QWEN, expert_parallel=True).model.layers[0].mlp.experts
    assert (experts.first_expert, experts.shard.num_experts) == (2, 2)
    assert {name.split(".")[5] for name in read if ".experts." in name and ".weight" in name} == {"2", "3"}


def test_every_rank_refuses_a_missing_expert(as_rank, sample):
    as_rank(0, 2)
    with (sample := sample("experts/ct-nvfp4-qwen3-moe")).tensors() as tensors:
        del tensors[name := "model.layers.1.mlp.experts.3.up_proj.weight_scale"]
    with pytest.raises(ValueError, match=f"{name} is missing"):
        lowprec.load(sample.path, expert_parallel=True)


@pytest.mark.fault(kind="expert-shard")
def test_a_share_that_cuts_an_fp8_block_keeps_its_scales():
    """Gate 32 and up 1/32 give each of down's inputs the value 1."""
    tensors = {}
    scales = {"gate_proj": torch.full((3, 1), 0.25), "up_proj": torch.full((3, 1), 2.0**-12)}
    for projection, scale in (scales | {"down_proj": torch.tensor([[1.0, 2.0, 4.0]])}).items():
        codes = torch.ones(128 * len(scale), 128 * scale.shape[1]).to(FN)
        tensors |= {f"e.0.{projection}.weight": codes, f"e.0.{projection}.weight_scale_inv": scale}
    stored = find_experts(
        LoadedTensors(tensors), Fp8(weight_block_size=(128, 128)), "e", ExpertsForm(1, 128, 384)
    )
    scheme = stored.scheme()._replace(activations=None)
    for rank, expected in enumerate((256, 640)):
        experts = stored.build(scheme, FP32, torch.device("cpu"), Share(rank, 2, has_whole_experts=False))
        out = experts(torch.ones(1, 128), torch.tensor([[0]]), torch.ones(1, 1))
        torch.testing.assert_close(out, torch.full((1, 128), float(expected)))


@pytest.mark.parametrize(
    ("path", "world_size", "mode", "message"),
    [
        ("experts/gpt-oss-mxfp4", 2, "tensor_parallel", "2 ranks.*width 96.*48 columns.*32.*expert_parallel"),
        ("experts/gpt-oss-mxfp4", 5, "expert_parallel", "5 ranks cannot share 4 experts"),
        ("ct-nvfp4", 2, "expert_parallel", "needs quantized experts"),
    ],
)
def test_a_share_that_cannot_be_cut_is_refused_with_its_sizes(as_rank, path, world_size, mode, message):
    as_rank(0, world_size)
    with pytest.raises(lowprec.LowprecError, match=message):
        lowprec.load(SAMPLES / path, **{mode: True})
