"""Linear layers whose weight is cut across the ranks of a process group."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import fp8
from lowprec.formats.numerics import finite_magnitudes, largest
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.nn.layer import autocast_dtype
from lowprec.nn.linear import Linear
from lowprec.sharding import even_share

LayerT = TypeVar("LayerT", bound="ParallelLinear")


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not (dist.is_available() and dist.is_initialized()):
        raise UnsupportedError(
            "Tensor parallelism needs torch.distributed: start with torchrun, and call init_process_group."
        )
    return dist.get_rank(group), dist.get_world_size(group)


def _summed(x: torch.Tensor, group: Any) -> torch.Tensor:
    total = x.to(torch.float32, copy=True).contiguous()
    dist.all_reduce(total, group=group)
    return total


class Shared(torch.autograd.Function):
    """An input that every rank has, and uses for its own part."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(gradient, ctx.group).to(gradient.dtype), None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.rank, ctx.world_size = place_in(group)
        parts = [x.new_empty(x.shape) for _ in range(ctx.world_size)]
        dist.all_gather(parts, x.contiguous(), group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.chunk(ctx.world_size, -1)[ctx.rank], None


class ParallelLinear(torch.nn.Module):
    _DIM: int

    def __init__(self, shard: torch.nn.Linear, group: Any) -> None:
        super().__init__()
        if not isinstance(shard, torch.nn.Linear):
            raise ArgumentError(f"shard must be a lowprec.nn.Linear, not {type(shard).__name__}.")
        self.shard: Any = shard
        self.group = group
        self.rank, self.world_size = place_in(group)

    @classmethod
    def from_layer(cls: type[LayerT], layer: Linear, group: Any = None, **options: bool) -> LayerT:
        """This rank's part of a whole layer."""
        if not isinstance(layer, Linear):
            raise ArgumentError(f"layer must be a lowprec.nn.Linear, not {type(layer).__name__}.")
        if len(layer.weight.shape) != 2:
            raise ArgumentError("layer has a batched weight; cut that with weight.shard.")
        place = place_in(group)
        bias = layer.bias
        if bias is not None and cls._DIM == 0:
            bias = torch.nn.Parameter(
                bias.detach().narrow(0, *even_share(bias.shape, 0, *place)).clone(), bias.requires_grad
            )
        weight = layer.weight.shard(cls._DIM, *place)
        return cls(
            Linear(weight, bias, layer.activations, layer.input_scale, layer.input_global_scale),
            group,
            **options,
        )

    @property
    def weight(self) -> Any:
        return self.shard.weight

    def _shared(self, x: torch.Tensor) -> torch.Tensor:
        return Shared.apply(x, self.group) if x.requires_grad else x


class ColumnParallelLinear(ParallelLinear):
    """`shard` holds this rank's outputs, and their bias. Every rank gets the whole input."""

    _DIM = 0

    def __init__(self, shard: torch.nn.Linear, group: Any = None, gather_output: bool = False) -> None:
        super().__init__(shard, group)
        self.gather_output = gather_output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.shard(self._shared(x))
        return _Gather.apply(out, self.group) if self.gather_output else out


class RowParallelLinear(ParallelLinear):
    """`shard` holds this rank's inputs, and the whole bias. The ranks' results are added in float32."""

    _DIM = 1

    def __init__(self, shard: torch.nn.Linear, group: Any = None, split_input: bool = False) -> None:
        super().__init__(shard, group)
        self.split_input = split_input

    def _input_scales(self, x: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """A dynamic scale that spans the row comes from all the ranks, as it would in one process."""
        shard = self.shard
        static = shard.input_scale, shard.input_global_scale
        if shard.activations is None or any(each is not None for each in static):
            return static
        spec = shard.activations.spec
        if spec.block_columns is not None and not spec.has_global_scale:
            return static
        magnitudes = finite_magnitudes(x.detach())
        amax = (largest(magnitudes) if spec.has_tensor_scale else magnitudes.amax(-1, keepdim=True)).float()
        dist.all_reduce(amax, dist.ReduceOp.MAX, group=self.group)
        if spec.has_global_scale:
            return None, global_scale_for(amax)
        return fp8.scale_for(amax, shard.input_fp8_dtype()), None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(autocast_dtype(x) or x.dtype)
        if self.split_input:
            x = self._shared(x).narrow(-1, *even_share(x.shape, -1, self.rank, self.world_size))
        if isinstance(self.shard, Linear):
            part = self.shard.qweight(x, None, self.shard.activations, *self._input_scales(x))
        else:
            part = F.linear(x, self.weight)
        total = Sum.apply(part, self.group)
        return (total if self.shard.bias is None else total + self.shard.bias).to(x.dtype)
