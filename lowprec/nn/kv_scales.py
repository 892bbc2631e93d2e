"""The static scales of a model's KV cache, from a checkpoint or from calibration."""

from typing import Any

import torch

from lowprec.nn.buffers import ExactBuffers


class KVScales(ExactBuffers):
    """It hangs on an attention module as `kv_scales`. Each is amax / 448, one value or one for each head."""

    k_scale: torch.Tensor
    v_scale: torch.Tensor

    def __init__(self, k_scale: torch.Tensor, v_scale: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("k_scale", k_scale.float().flatten().clone())
        self.register_buffer("v_scale", v_scale.float().flatten().clone())


def attention_layers(model: Any) -> dict[str, Any]:
    """The modules of a transformers decoder that write to its cache."""
    if not hasattr(model, "can_generate") or not model.can_generate() or model.config.is_encoder_decoder:
        return {}
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Attention")
        and isinstance(getattr(module, "layer_idx", None), int)
        and getattr(module, "is_causal", True)
    }
