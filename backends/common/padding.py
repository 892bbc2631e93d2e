"""Spacing the rows of an FP8 weight apart, as vLLM does for speed on ROCm."""

import torch

from lowprec.envconfig.settings import Settings
from lowprec.platform import Target

_AWKWARD_STRIDE = 512
_PADDING_BYTES = 256


def padded(weight: torch.Tensor, target: Target, settings: Settings) -> torch.Tensor:
    """The same values in new storage with a longer row stride, or `weight` itself if none is due."""
    wanted = settings.vllm_rocm_fp8_padding and target.vendor == "amd" and weight.ndim > 1 and weight.numel()
    if not wanted or weight.stride(-1) != 1 or weight.stride(-2) * weight.element_size() % _AWKWARD_STRIDE:
        return weight
    return with_gaps(weight)


def with_gaps(weight: torch.Tensor) -> torch.Tensor:
    width = weight.shape[-1]
    wider = weight.new_zeros(*weight.shape[:-1], width + _PADDING_BYTES // weight.element_size())
    return wider[..., :width].copy_(weight)
