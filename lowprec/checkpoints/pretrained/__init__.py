"""lowprec inside transformers' `from_pretrained` and `save_pretrained`. Its modules import transformers."""

import sys

import torch

from lowprec.checkpoints.host import VERSIONS


def follow_layers(module: torch.nn.Module) -> None:
    """Give each transformers model in `module` our quantizer if it has quantized layers, or take it away."""
    models = sys.modules.get("transformers.modeling_utils")
    if models is None or sys.modules["transformers"].__version__ not in VERSIONS:
        return
    from lowprec.checkpoints.pretrained.quantizer import update_quantizer

    for each in module.modules():
        if isinstance(each, models.PreTrainedModel):
            update_quantizer(each)
