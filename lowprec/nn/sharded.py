"""A weight's parts as FSDP2 holds them between calls: DTensors, each cut along its first dimension."""

from typing import Any

import torch


def is_sharded(part: object) -> bool:
    """Known by an attribute, since importing DTensor takes most of a second."""
    return hasattr(part, "device_mesh")


def gathered(part: Any) -> torch.Tensor:
    """The whole of a part. If it is sharded, every rank must make this call."""
    if not is_sharded(part):
        return part
    return (part if part.is_meta else part.to(part.device_mesh.device_type)).full_tensor()


def sharded_like(part: torch.Tensor, model: Any) -> torch.Tensor:
    """`part`, which every rank has whole, spread over the ranks as `model` is."""
    if not is_sharded(model):
        return part
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(part, model.device_mesh, model.placements, src_data_rank=None)
