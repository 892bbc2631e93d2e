"""The short benchmark of `lowprec report`. Each part runs in a worker, so a crash costs only that part."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from lowprec.bench import gemm, operations
from lowprec.ops import OPERATIONS
from lowprec.selfcheck.pool import Job
from lowprec.testing.budgets import VENDORS

_RECIPES = ("fp8_w8a8", "fp8_w8a8_block", "nvfp4_w4a16", "nvfp4_w4a4", "mxfp4_w4a16", "mxfp4_w4a4")
_SHAPE = (4096, 4096)
_ROWS = (1, 16, 256, 4096)
_PATIENCE = max(budget.patience for budget in VENDORS.values())


@torch.no_grad()
def time_recipe(name: str, device: torch.device) -> list[dict[str, Any]]:
    return [asdict(result) for result in gemm.results(name, *_SHAPE, _ROWS)]


@torch.no_grad()
def time_operation(name: str, device: torch.device) -> list[dict[str, Any]]:
    (operation,) = (each for each in OPERATIONS if each.name == name)
    return [asdict(result) for result in operations.comparisons(operation)]


def jobs() -> Iterator[Job]:
    """A few recipes beside bf16, and every operation on its own examples. Each is named by its argument."""
    yield from (Job(time_recipe, (name,), _PATIENCE) for name in _RECIPES)
    yield from (Job(time_operation, (operation.name,), _PATIENCE) for operation in OPERATIONS)
