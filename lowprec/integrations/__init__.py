"""One module for each host framework."""

import importlib
import sys

import torch

from lowprec.errors import LowprecError, warn_once
from lowprec.nn import other_tools


def _serve_diffusers(model: torch.nn.Module) -> None:
    """A diffusers model cannot save its quantized layers until that integration is imported."""
    models = sys.modules.get("diffusers.models.modeling_utils")
    if models is not None and any(isinstance(module, models.ModelMixin) for module in model.modules()):
        try:
            importlib.import_module("lowprec.integrations.diffusers")
        except LowprecError as error:
            warn_once(f"{error} Until then, save the model with lowprec.save, and not with save_pretrained.")


other_tools.LAYER_LISTENERS.append(_serve_diffusers)
