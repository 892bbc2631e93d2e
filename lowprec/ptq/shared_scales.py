"""Layers that vLLM joins into one. It gives them one NVFP4 global scale, and is wrong if theirs differ."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from lowprec.backends.reference.nvfp4 import global_scale_for

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def siblings(names: Iterable[str]) -> list[list[str]]:
    families = defaultdict(list)
    for name in names:
        parent, _, own = name.rpartition(".")
        for family in _JOINED:
            if own in family:
                families[parent, family].append(name)
    return [family for family in families.values() if len(family) > 1]


def shared_global_scales(
    weights: Mapping[str, torch.Tensor], settled: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """`settled` has the scales of layers that an earlier, perhaps interrupted, call has quantized."""
    scales: dict[str, torch.Tensor] = {}
    for family in siblings([*weights, *settled]):
        if left := [name for name in family if name in weights]:
            own = global_scale_for(
                torch.stack([weights[name].detach().abs().amax().float().cpu() for name in left])
            )
            theirs = [settled[name].cpu() for name in family if name in settled]
            scales |= dict.fromkeys(left, torch.stack([own, *theirs]).min())
    return scales


def mismatched(global_scales: Mapping[str, float]) -> list[list[str]]:
    return [family for family in siblings(global_scales) if len({global_scales[name] for name in family}) > 1]
