"""The scales that a checkpoint holds for attention. The dialects' names differ but do not clash."""

import torch

from lowprec.checkpoints.files import TensorSource
from lowprec.checkpoints.layers import check_zero_point, first_of, read_scale

_FUSED = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")


def _spellings(part: str) -> tuple[str, ...]:
    """`part` is q, k or v."""
    holders = (f"{part}_proj", *_FUSED)
    return f"{part}_scale", *(f"{each}.{part}_scale" for each in holders), f"{part}_proj.output_scale"


def query_scales(tensors: TensorSource, attention: str) -> list[str]:
    """Those for attention in FP8, which a transformers model computes in 16 bits."""
    spellings = (*_spellings("q"), "q_zero_point", "prob_output_scale", "prob_scale")
    return [name for own in spellings if (name := f"{attention}.{own}") in tensors]


def cache_scales(tensors: TensorSource, attention: str) -> list[str]:
    spellings = (*_spellings("k"), *_spellings("v"), "kv_scale", "k_zero_point", "v_zero_point")
    return [name for own in spellings if (name := f"{attention}.{own}") in tensors]


def read_kv_scales(tensors: TensorSource, attention: str, kv_heads: int) -> list[torch.Tensor] | None:
    names = [first_of(tensors, attention, (*_spellings(part), "kv_scale")) for part in "kv"]
    if not any(name in tensors for name in names):
        return None
    for part in "kv":
        check_zero_point(tensors, attention, part)
    return [read_scale(tensors, name, (1,), (kv_heads,)) for name in names]
