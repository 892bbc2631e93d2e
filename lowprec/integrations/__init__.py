"""One module for each host framework."""

import importlib
import sys

import torch

from lowprec.errors import LowprecError, warn_once
from lowprec.nn import other_tools
from lowprec.nn.linear import Linear

_MARK = "_lowprec_integration"


class _DiffusersImport:
    """Making one imports the integration, and so does unpickling one. Pickles hold this name."""

    def __init__(self) -> None:
        try:
            importlib.import_module("lowprec.integrations.diffusers")
        except LowprecError as error:
            warn_once(f"{error} Until then, save the model with lowprec.save, and not with save_pretrained.")

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _DiffusersImport, ()


def _serve_diffusers(model: torch.nn.Module) -> None:
    """A diffusers model cannot save its quantized layers until that integration is imported."""
    models = sys.modules.get("diffusers.models.modeling_utils")
    if models is None:
        return
    for module in model.modules():
        if isinstance(module, models.ModelMixin):
            vars(module).pop(_MARK, None)
            if any(isinstance(each, Linear) for each in module.modules()):
                vars(module)[_MARK] = _DiffusersImport()


other_tools.LAYER_LISTENERS.append(_serve_diffusers)
