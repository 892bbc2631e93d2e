"""Reading and writing quantized checkpoints. transformers and safetensors are imported at the first use."""

from lowprec.checkpoints.filling import load_into
from lowprec.checkpoints.loading import load
from lowprec.checkpoints.pretrained import follow_layers
from lowprec.checkpoints.saving import save
from lowprec.nn import other_tools

other_tools.LAYER_LISTENERS.append(follow_layers)

__all__ = ["load", "load_into", "save"]
