"""What each of two processes checks of experts. `test_experts_parallel.py` starts them."""

import sys

import pytest
import torch
import torch.distributed as dist

import lowprec
from lowprec.nn import Experts
from tests.checkpoints.conftest import SAMPLES
from tests.helpers.support import assert_rows_close

TOKENS = torch.arange(3, 15)[None]
MODES = (
    {"tensor_parallel": True},
    {"expert_parallel": True},
    {"tensor_parallel": True, "expert_parallel": True},
)


def experts_bytes(model):
    modules = [module for module in model.modules() if isinstance(module, Experts)]
    return sum(each.gate_up.weight.nbytes + each.down.weight.nbytes for each in modules)


def check(path, modes=MODES, **options):
    whole = lowprec.load(path, dtype=torch.float32, **options)
    expected = whole(TOKENS, labels=TOKENS)
    expected.loss.backward()
    for mode in modes:
        part = lowprec.load(path, dtype=torch.float32, **options, **mode)
        result = part(TOKENS, labels=TOKENS)
        assert_rows_close(result.logits, expected.logits, 1e-4)
        assert experts_bytes(part) < 0.55 * experts_bytes(whole)
        result.loss.backward()
        for name, parameter in whole.named_parameters():
            if name.endswith(("embed_tokens.weight", "embeddings.weight", "gate.weight", "router.weight")):
                error = (part.get_parameter(name).grad - parameter.grad).norm()
                assert error <= 1e-3 * parameter.grad.norm(), (path, mode, name)
    return part, whole


if __name__ == "__main__":
    rank, folder = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
    check(SAMPLES / "experts/gpt-oss-mxfp4", MODES[1:2])
    check(SAMPLES / "experts/fp8-block-deepseek-v3", weight_only=True)
    check(SAMPLES / "experts/modelopt-nvfp4-mixtral", MODES[1:2])
    for name in ("GptOss", "Llama4", "NemotronH"):
        check(f"{folder}/{name}", MODES[:2], recipe="mxfp4_w4a16")
    check(f"{folder}/quantized", MODES[:1])
    part, whole = check(SAMPLES / "experts/ct-nvfp4-qwen3-moe")
    assert part.generate(TOKENS, max_new_tokens=3).equal(whole.generate(TOKENS, max_new_tokens=3))
    with pytest.raises(ValueError, match="one rank's shard"):
        lowprec.save(part, f"{folder}/again")
    dist.destroy_process_group()
