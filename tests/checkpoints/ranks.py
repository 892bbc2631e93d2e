"""What each of two processes checks. `test_parallel.py` starts them."""

import sys

import pytest
import torch
import torch.distributed as dist

import lowprec
from lowprec.formats.recipes import RECIPES
from lowprec.nn import ColumnParallelLinear, Linear, RowParallelLinear
from tests.checkpoints.conftest import SAMPLES
from tests.checkpoints.support import TOKENS, assert_same_model
from tests.helpers.support import assert_rows_close


def check_layers():
    x = torch.randn(2, 5, 256) * torch.linspace(1, 9, 256)
    for recipe in RECIPES:
        whole = Linear.from_linear(torch.nn.Linear(256, 192), recipe)
        column, row = ColumnParallelLinear.from_layer(whole), RowParallelLinear.from_layer(whole)
        assert_rows_close(column(x), whole(x).chunk(2, -1)[dist.get_rank()], 1e-5)
        assert_rows_close(row(x.chunk(2, -1)[dist.get_rank()]), whole(x), 1e-5)
        assert column.weight.data.numel() == row.weight.data.numel() == whole.weight.data.numel() // 2


def check_gradients():
    first, second = (Linear.from_linear(torch.nn.Linear(64, 64), "nvfp4_w4a16") for _ in range(2))
    parallel = (
        ColumnParallelLinear.from_layer(first, gather_output=True),
        RowParallelLinear.from_layer(second, split_input=True),
    )
    x = torch.randn(3, 64, requires_grad=True)
    ours, theirs = (torch.autograd.grad(b(a(x)).square().sum(), x)[0] for a, b in (parallel, (first, second)))
    assert_rows_close(ours, theirs, 1e-5)


def check_model_gradients(path):
    """Twice, so that a sum over the ranks is not applied to what has accumulated."""
    whole, part = lowprec.load(path), lowprec.load(path, tensor_parallel=True)
    for model in (whole, part, whole, part):
        model(TOKENS, labels=TOKENS).loss.backward()
    expected = {name: each.grad for name, each in whole.named_parameters() if each.requires_grad}
    assert any("q_norm" in name for name in expected)
    for name, gradient in expected.items():
        assert (part.get_parameter(name).grad - gradient).norm() <= 1e-3 * gradient.norm(), name


def check_saving(source, folder):
    model, rank = lowprec.load(source), dist.get_rank()
    for path in (f"{folder}/shared", f"{folder}/rank-{rank}"):
        lowprec.save(model, path)
        assert_same_model(lowprec.load(path), model)


def check_models(extra):
    tokens = torch.arange(12)[None]
    for path in (*sorted(each for each in SAMPLES.iterdir() if (each / "config.json").exists()), extra):
        # A shard of these samples is narrower than their groups, which changes how activations are rounded.
        options = {"dtype": torch.float32, "weight_only": "block" in str(path)}
        whole, part = lowprec.load(path, **options), lowprec.load(path, tensor_parallel=True, **options)
        assert_rows_close(part(tokens).logits, whole(tokens).logits, 1e-2 if "dynamic" in str(path) else 1e-4)
        assert part.generate(tokens, max_new_tokens=3).equal(whole.generate(tokens, max_new_tokens=3))
        ours, theirs = (
            sum(each.nbytes for each in model.model.layers.state_dict().values()) for model in (part, whole)
        )
        assert ours < 0.6 * theirs
    with pytest.raises(ValueError, match="one rank's shard"):
        lowprec.save(part, f"{extra}-again")


if __name__ == "__main__":
    rank, folder = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
    check_layers()
    check_gradients()
    check_models(f"{folder}/qwen")
    for name in ("Qwen3ForCausalLM", "ApertusForCausalLM"):
        check_model_gradients(f"{folder}/{name}")
    check_saving(f"{folder}/qwen", folder)
    dist.destroy_process_group()
