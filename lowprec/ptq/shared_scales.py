"""One NVFP4 global scale for each group of layers that an engine joins."""

from collections.abc import Mapping

import torch

from lowprec.formats.nvfp4 import global_scale_for
from lowprec.nn.joined import joined_groups


def shared_global_scales(
    weights: Mapping[str, torch.Tensor], settled: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """`settled` has the scales of layers that an earlier, perhaps interrupted, call has quantized."""
    scales: dict[str, torch.Tensor] = {}
    for family in joined_groups([*weights, *settled]):
        if left := [name for name in family if name in weights]:
            own = global_scale_for(
                torch.stack([weights[name].detach().abs().amax().float().cpu() for name in left])
            )
            theirs = [settled[name].cpu() for name in family if name in settled]
            scales |= dict.fromkeys(left, torch.stack([own, *theirs]).min())
    return scales


def mismatched(global_scales: Mapping[str, float]) -> list[list[str]]:
    """The joined groups whose layers have different global scales, which an engine would misread."""
    groups = joined_groups(global_scales)
    return [group for group in groups if len({global_scales[name] for name in group}) > 1]
