"""Reading and writing quantized checkpoints. transformers and safetensors are imported at the first use."""

from lowprec.checkpoints.filling import load_into
from lowprec.checkpoints.loading import load
from lowprec.checkpoints.saving import save

__all__ = ["load", "load_into", "save"]
