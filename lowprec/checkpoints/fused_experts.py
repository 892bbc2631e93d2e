"""Experts that are stored in one tensor for each projection, seen as if they were stored one by one."""

from collections.abc import Iterable

import torch

from lowprec.checkpoints.files import TensorSource
from lowprec.errors import ArgumentError

# gpt-oss's codes: [experts, out, blocks, bytes], also where the model holds its matrices transposed.
BLOCKS = "_blocks"
BLOCK_SCALES = "_scales"
_OTHER_SUFFIXES = {"weight": ("", BLOCKS), "weight_scale": (BLOCK_SCALES,)}


class FusedExperts(TensorSource):
    """`experts.3.down_proj.weight_scale` is row 3 of `experts.down_proj_weight_scale`, or all of a scalar."""

    def __init__(self, tensors: TensorSource, count: int, is_transposed: bool) -> None:
        self._tensors = tensors
        self._count = count
        self._is_transposed = is_transposed
        self._whole: dict[str, torch.Tensor] = {}
        self.unread = set()

    def _stored(self, name: str) -> str:
        prefix, _, projection, own = name.rsplit(".", 3)
        suffixes = (f"_{own}", f"_{own.removeprefix('weight_')}", *_OTHER_SUFFIXES.get(own, ()))
        names = [f"{prefix}.{projection}{suffix}" for suffix in suffixes]
        if name := next((each for each in names if each in self._tensors), ""):
            return name
        # Which of the spellings an error calls missing.
        has_blocks = any(f"{prefix}.{projection}{each}" in self._tensors for each in (BLOCKS, BLOCK_SCALES))
        return names[-1] if has_blocks else names[2] if own == "weight" else names[0]

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._tensors

    def is_quantized(self, name: str) -> bool:
        return self._tensors.is_quantized(self._stored(name))

    def error(self, name: str, fault: str) -> ArgumentError:
        where = f" for expert {name.rsplit('.', 3)[1]}" if name in self else ""
        return self._tensors.error(self._stored(name), fault + where)

    def pass_over(self, names: Iterable[str]) -> None:
        self._tensors.pass_over(map(self._stored, names))

    def _get(self, name: str) -> torch.Tensor:
        stored = self._stored(name)
        if stored not in self._whole:
            self._whole[stored] = self._tensors.read(stored)
        whole = self._whole[stored]
        if whole.numel() == 1:
            return whole
        if len(whole) != self._count:
            raise self._tensors.error(
                stored, f"has {len(whole)} experts, but the config asks for {self._count}"
            )
        part = whole[int(name.rsplit(".", 3)[1])]
        if stored.endswith((BLOCKS, BLOCK_SCALES)):
            return part.flatten(1) if part.ndim == 3 else part
        return part.t() if self._is_transposed and part.ndim == 2 else part
