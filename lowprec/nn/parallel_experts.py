"""Experts that are spread over the ranks of a process group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError
from lowprec.nn.experts import Experts
from lowprec.nn.parallel import Shared, Sum, place_in
from lowprec.nn.stacking import gate_and_up, stack_rows
from lowprec.tensor import QuantizedTensor

Biases = Sequence[torch.Tensor | None]


class Share(NamedTuple):
    """What a rank holds: some whole experts, or a slice of every expert's intermediate channels."""

    rank: int = 0
    world_size: int = 1
    has_whole_experts: bool = True

    def experts(self, count: int) -> range:
        if not self.has_whole_experts:
            return range(count)
        if count < self.world_size:
            raise ArgumentError(f"{self.world_size} ranks cannot share {count} experts.")
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def _cut(self, matrix: QuantizedTensor, dim: int) -> QuantizedTensor:
        try:
            return matrix.shard(dim, self.rank, self.world_size)
        except ArgumentError as error:
            raise ArgumentError(
                f"{self.world_size} ranks cannot share experts of width {matrix.shape[dim]}. {error} With "
                "expert_parallel, each rank gets whole experts."
            ) from None

    def gate_up(self, experts: Sequence[Sequence[QuantizedTensor]], is_gated: bool) -> QuantizedTensor:
        """The stack of this rank's experts. Each is given as its gate and its up, or as one matrix."""
        if self.has_whole_experts:
            return stack_rows(experts)
        apart = [gate_and_up(parts[0]) if is_gated and len(parts) == 1 else parts for parts in experts]
        return stack_rows([[self._cut(part, 0) for part in parts] for parts in apart])

    def down(self, experts: Sequence[QuantizedTensor]) -> QuantizedTensor:
        return stack_rows([[each if self.has_whole_experts else self._cut(each, 1)] for each in experts])

    def biases(self, biases: Biases, is_gated: bool) -> Biases:
        """From those of this rank's experts. The ranks' results are summed, so only one adds down's."""
        gate_up, down = biases
        if self.has_whole_experts or gate_up is None:
            return biases
        own = gate_up.unflatten(1, (1 + is_gated, self.world_size, -1))[:, :, self.rank]
        return own.flatten(1).clone(), down if self.rank == 0 else None


class ParallelExperts(torch.nn.Module):
    """`shard` holds this rank's experts from `first_expert` on, or its slice of them all.

    Every rank gets all the tokens and their routing. The ranks' results are added in float32.
    """

    def __init__(self, shard: Experts, group: Any = None, first_expert: int = 0) -> None:
        super().__init__()
        if not isinstance(shard, Experts):
            raise ArgumentError(f"shard must be a lowprec.nn.Experts, not {type(shard).__name__}.")
        self.shard = shard
        self.group = group
        self.first_expert = first_expert
        self.rank, self.world_size = place_in(group)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        x, topk_weights = (
            Shared.apply(each, self.group) if each.requires_grad else each for each in (x, topk_weights)
        )
        # The shard skips an id outside its range.
        part = self.shard(x, topk_ids - self.first_expert, topk_weights)
        return Sum.apply(part, self.group).to(part.dtype)
