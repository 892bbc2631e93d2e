"""The GEMMs that a model runs, from its config alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import Dialect, Layer, Unquantized
from lowprec.checkpoints.files import read_config
from lowprec.checkpoints.skeleton import skeleton
from lowprec.errors import ArgumentError
from lowprec.formats.recipes import Recipe
from lowprec.nn.joined import joined_groups
from lowprec.nn.selection import is_linear, matrix
from lowprec.tuning.calls import ExpertsCall, LinearCall

# The weights are not read, so they cannot say how large a model the config may describe.
_MOST_TENSORS = 50_000


def _recipes_of(name: str, dialect: Dialect, recipes: Sequence[Recipe]) -> Sequence[Recipe]:
    if recipes:
        return recipes
    scheme = dialect.scheme_of(Layer((name,)))
    return [Recipe(scheme.weights, scheme.activations)] if scheme else []


def _divided(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ArgumentError(f"--tensor-parallel {ranks} does not divide {name}'s size, {size}.")
    return size // ranks


def _shard(model: Any, name: str, ranks: int) -> tuple[int, int]:
    """One rank's N and K, by the model's own plan."""
    n, k = matrix(model.get_submodule(name)).shape
    plan = model.config.get_text_config().base_model_tp_plan or {}
    if ranks > 1 and not plan:
        raise ArgumentError(f"{type(model).__name__} has no plan for --tensor-parallel; use --shape.")
    styles = {pattern.rpartition(".")[2]: style for pattern, style in plan.items()}
    style = styles.get(name.rpartition(".")[2], "")
    return _divided(name, n, ranks) if "colwise" in style else n, _divided(
        name, k, ranks
    ) if "rowwise" in style else k


def _linear_calls(
    model: Any, dialect: Dialect, recipes: Sequence[Recipe], ranks: int
) -> Iterator[LinearCall]:
    """Each layer alone, as transformers runs it, and joined with its neighbours, as vLLM does."""
    head = model.get_output_embeddings()
    layers = {name: each for name, each in model.named_modules() if is_linear(each) and each is not head}
    for group in (*([name] for name in layers), *joined_groups(layers)):
        shapes = [_shard(model, name, ranks) for name in group]
        has_bias = any(layers[name].bias is not None for name in group)
        for recipe in _recipes_of(group[0], dialect, recipes):
            yield LinearCall(recipe, sum(n for n, _ in shapes), shapes[0][1], model.config.dtype, has_bias)


def _experts_calls(
    model: Any, dialect: Dialect, recipes: Sequence[Recipe], ranks: int
) -> Iterator[ExpertsCall]:
    config = model.config.get_text_config()
    top_k = getattr(config, "num_experts_per_tok", None)
    for name, module in model.named_modules():
        down = getattr(module, "down_proj", None)
        if top_k and isinstance(down, torch.Tensor) and down.ndim == 3:
            inner = _divided(name, down[0].numel() // config.hidden_size, ranks)
            for recipe in _recipes_of(f"{name}.0.down_proj", dialect, recipes):
                yield ExpertsCall(recipe, len(down), config.hidden_size, inner, top_k, model.config.dtype)


def is_quantizable(call: LinearCall | ExpertsCall) -> bool:
    widths = (call.k,) if isinstance(call, LinearCall) else (call.hidden, call.inner)
    specs = [format.spec for format in call.recipe if format and format.spec.needs_whole_blocks]
    return all(width % (spec.block_columns or 1) == 0 for width in widths for spec in specs)


def layers_of(folder: Path, recipes: Sequence[Recipe], ranks: int) -> list[LinearCall | ExpertsCall]:
    """In `recipes` or, with none, as the checkpoint is quantized."""
    config = read_config(folder)
    dialect = Unquantized() if recipes else dialect_of(folder, config)
    if not recipes and isinstance(dialect, Unquantized):
        raise ArgumentError("The model is not quantized, so say with --recipe how you will run it.")
    model = skeleton(folder, config, None, _MOST_TENSORS)
    calls: list[LinearCall | ExpertsCall] = [*_linear_calls(model, dialect, recipes, ranks)]
    calls += _experts_calls(model, dialect, recipes, ranks)
    return list(filter(is_quantizable, dict.fromkeys(calls)))
