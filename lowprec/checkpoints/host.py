"""Which transformers we serve, and keeping its models' `save_pretrained` in step with their layers."""

import sys
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from lowprec.checkpoints.files import require
from lowprec.errors import UnsupportedError

_VERSIONS = SpecifierSet(">=5.17,<6", prereleases=True)


def require_transformers() -> Any:
    transformers = require("transformers")
    if transformers.__version__ not in _VERSIONS:
        raise UnsupportedError(
            f"lowprec works with transformers{_VERSIONS}, and {transformers.__version__} is installed."
        )
    return transformers


def follow_layers(module: torch.nn.Module) -> None:
    """Give each transformers model in `module` our quantizer if it has quantized layers, or take it away."""
    models = sys.modules.get("transformers.modeling_utils")
    if models is None or sys.modules["transformers"].__version__ not in _VERSIONS:
        return
    from lowprec.checkpoints.pretrained.quantizer import update_quantizer

    for each in module.modules():
        if isinstance(each, models.PreTrainedModel):
            update_quantizer(each)
