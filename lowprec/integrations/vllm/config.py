"""The quantization config that vLLM gets for `--quantization lowprec` and `lowprec_<recipe>`."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization import QuantizationConfig

from lowprec.checkpoints.dialects import declares_quantization
from lowprec.checkpoints.files import read_config
from lowprec.formats import FLOAT_DTYPES
from lowprec.integrations.vllm.checkpoint import checked_dialect
from lowprec.integrations.vllm.placement import Placement


class LowprecConfig(QuantizationConfig):
    """vLLM pickles it for its workers, and each of those opens the checkpoint as it builds the model."""

    def __init__(self, method: str, recipe: str | None) -> None:
        super().__init__()
        self.method = method
        self.recipe = recipe

    def get_name(self) -> str:
        return self.method

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # every format runs on every device

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LowprecConfig":
        return cls("lowprec", None)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: Any = None) -> None:
        """This runs before any worker starts, so most bad folders end the command at once."""
        if (folder := Path(model_name)).is_dir():
            config = read_config(folder)
            if not declares_quantization(folder, config):  # but --hf-overrides may
                config["quantization_config"] = getattr(hf_config, "quantization_config", None)
            checked_dialect(folder, config, self.recipe)

    @cached_property
    def placement(self) -> Placement:
        return Placement(get_current_vllm_config(), self.recipe)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "placement"}

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        """vLLM's attention turns to an FP8 cache if there is one."""
        return self.placement.kv_cache_scheme()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.placement.rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self.placement.method_for(layer, prefix, self.packed_modules_mapping)
