"""One of two ranks that train a quantized model: python -m tests.nn.ranks RANK FOLDER."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lowprec
from lowprec.testing import pretend

BF16 = torch.bfloat16
SHARDS_INTEGERS = torch.__version__ >= "2.14"
FULL = states.StateDictOptions(full_state_dict=True)


def build(recipe, seed=0):
    torch.manual_seed(seed)
    sizes = ((64, 128), (128, 48), (48, 33))  # the last has rows that two ranks cannot share evenly
    blocks = [torch.nn.Sequential(torch.nn.LayerNorm(k), torch.nn.Linear(k, n)) for k, n in sizes]
    return lowprec.quantize_model(torch.nn.Sequential(*blocks), recipe, calibration=[torch.randn(8, 64)])


def sharded(model, **options):
    mesh = dist.init_device_mesh("cpu", (2,))
    if not SHARDS_INTEGERS:
        options["ignored_params"] = {each for each in model.parameters() if not each.is_floating_point()}
    for block in model:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def inputs(rank):
    return torch.randn(4, 64, generator=torch.Generator().manual_seed(rank))


def gradients(model):
    found = [each.grad for each in model.parameters() if each.requires_grad]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def assert_trains_as_one_process(model, alone, dtype=torch.float32):
    x = inputs(dist.get_rank()).to(dtype)
    for _ in range(2):
        model.zero_grad()
        out = model(x)
        out.sum().backward()
    assert torch.equal(out, alone(x))
    for rank in range(2):
        (alone(inputs(rank).to(dtype)).sum() / 2).backward()
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for ours, theirs in zip(gradients(model), gradients(alone), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def assert_same_state(model, expected):
    torch.testing.assert_close(states.get_model_state_dict(model, options=FULL), expected, rtol=0, atol=0)


def check_training(recipe):
    # DDP gives every rank the first one's weights and scales.
    ddp = torch.nn.parallel.DistributedDataParallel(build(recipe, seed=dist.get_rank()))
    assert_trains_as_one_process(ddp, build(recipe))
    assert_trains_as_one_process(sharded(build(recipe)), build(recipe))
    mixed = sharded(build(recipe), mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
    assert_trains_as_one_process(mixed, build(recipe).to(BF16), BF16)


def check_state_dicts(recipe, folder):
    whole = build(recipe)
    expected = whole.state_dict()
    model = sharded(build(recipe))
    weight = model[0][1].weight
    assert (weight.shape, weight.dtype) == ((128, 64), torch.float32)
    assert weight.layout == whole[0][1].weight.layout
    if SHARDS_INTEGERS:
        held = sum(each.to_local().nbytes for each in model.parameters())
        assert held < 0.55 * sum(each.nbytes for each in whole.parameters())
        for refused in (lowprec.dequantize_model, lambda model: lowprec.save(model, folder)):
            with pytest.raises(lowprec.LowprecError, match="sharded"):
                refused(model)
    assert_same_state(model, expected)
    dcp.save(model.state_dict(), checkpoint_id=folder)

    def from_checkpoint(other):
        state = other.state_dict()
        dcp.load(state, checkpoint_id=folder)
        other.load_state_dict(state)

    def from_first_rank(other):
        options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        states.set_model_state_dict(
            other, {} if dist.get_rank() else copy.deepcopy(expected), options=options
        )

    def from_every_rank(other):
        states.set_model_state_dict(other, copy.deepcopy(expected), options=FULL)

    def by_assignment(other):
        other.load_state_dict(model.state_dict(), assign=True)

    def then_one_tensor_again(other):
        from_every_rank(other)
        options = states.StateDictOptions(full_state_dict=True, strict=False)
        states.set_model_state_dict(other, {"0.0.bias": expected["0.0.bias"]}, options=options)

    fills = [
        ("cpu", fill) for fill in (from_checkpoint, from_every_rank, by_assignment, then_one_tensor_again)
    ]
    # torch broadcasts into the parameters themselves, which must then have the state dict's shapes.
    if weight.layout == "linear":
        fills += [("cpu", from_first_rank), ("meta", from_first_rank)]
    for device, fill in fills:
        other = sharded(build(recipe, seed=1).to(device))
        fill(other)
        assert torch.equal(other(inputs(0)), whole(inputs(0))), fill
        assert_same_state(other, expected)


def main(rank, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=int(rank))
    for chip, recipe in (("sm_90", "nvfp4_w4a4"), ("sm_100", "nvfp4_w4a16"), ("gfx942", "fp8_w8a8_tensor")):
        with pretend(chip):
            check_training(recipe)
            check_state_dicts(recipe, Path(folder, chip))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
