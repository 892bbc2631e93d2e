"""Where a loaded tensor goes: to one device, or wherever transformers' `device_map` says."""

from typing import Any

import torch
from transformers.integrations.accelerate import get_device

CPU = torch.device("cpu")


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
