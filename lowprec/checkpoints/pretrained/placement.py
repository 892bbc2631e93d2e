"""Where a loaded tensor goes: to one device, or wherever transformers' `device_map` says."""

from typing import Any

import torch
from transformers.integrations.accelerate import get_device

CPU = torch.device("cpu")
# It stands in for the weights of a layer that we read, so that device_map="auto" counts the layer.
PACKED = "packed_weight"


def hide(module: Any, name: str) -> None:
    """The parameter leaves the state dict, but code that initializes the module still finds it."""
    if name in module._parameters:
        setattr(module, name, module._parameters.pop(name).detach())


def to_meta(module: torch.nn.Module) -> None:
    for name, part in list(module.named_parameters()):
        setattr(module, name, torch.nn.Parameter(part.to("meta"), requires_grad=False))


class Placement:
    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self.device_map: Any = None  # transformers resolves "auto" after the layers are planned

    def is_on_disk(self, name: str) -> bool:
        return get_device(self.device_map, name) == "disk"

    def of(self, name: str) -> torch.device:
        """What goes to the disk passes through the CPU."""
        return self.device or torch.device(get_device(self.device_map, name, valid_torch_device=True))

    def to_quantize(self, name: str) -> torch.device:
        """A GPU if the model has one, also for an offloaded weight."""
        places = [self.of(name), *(each for each in (self.device_map or {}).values() if each != "disk")]
        return next((device for each in places if (device := torch.device(each)) != CPU), CPU)
