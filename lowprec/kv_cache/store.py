"""One layer's keys and values in FP8, on pages that follow one another for each row of a batch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from lowprec.formats import E4M3_MAX, FP8_MAX, as_bits
from lowprec.interfaces import Cache
from lowprec.nn.kv_scales import KVScales
from lowprec.platform import target_of

PAGE = 128
_LEAST_SCALE = 2.0**-40


def keep_address(*tensors: torch.Tensor) -> None:
    """Otherwise torch.compile uses no CUDA graph for a function that writes to them."""
    if not torch.compiler.is_compiling():
        for tensor in tensors:
            torch._dynamo.mark_static_address(tensor)


class KVStore:
    """Unless the model brings scales, each head's are powers of two that grow with its values.

    Growing changes only the exponents of the stored codes.
    """

    def __init__(self, key: torch.Tensor, value: torch.Tensor, pages: int, given: KVScales | None) -> None:
        """`key` and `value` are [batch, KV heads, tokens, head size]."""
        self.batch, kv_heads = key.shape[:2]
        self.grows_scales = given is None
        dtype = target_of(key.device).fp8_dtype
        codes = [x.new_empty(pages, PAGE, kv_heads, x.shape[3], dtype=dtype) for x in (key, value)]
        scales = [key.new_full((kv_heads,), _LEAST_SCALE, dtype=torch.float32) for _ in codes]
        if given is not None:
            for scale, own in zip(scales, (given.k_scale, given.v_scale), strict=True):
                scale.copy_(own * (E4M3_MAX / FP8_MAX[dtype]))
        self.cache = Cache(*codes, *scales)

    def _by_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        """The keys and the values, after `change` to their bytes as [batch, pages of a row, ...]."""
        return [
            change(as_bits(codes).unflatten(0, (self.batch, -1))).flatten(0, 1).contiguous().view(codes.dtype)
            for codes in (self.cache.keys, self.cache.values)
        ]

    def resize(self, pages: int) -> None:
        more = (pages - self.cache.keys.shape[0]) // self.batch
        keys, values = self._by_rows(lambda rows: F.pad(rows, (0, 0, 0, 0, 0, 0, 0, more)))
        self.cache = Cache(keys, values, self.cache.k_scale, self.cache.v_scale)

    def select(self, rows: torch.Tensor) -> None:
        """In place if the batch keeps its size, as in a beam search, so that a CUDA graph stays valid."""
        keys, values = self._by_rows(lambda each: each[rows.to(each.device)])
        if keys.shape == self.cache.keys.shape:
            as_bits(self.cache.keys).copy_(as_bits(keys))
            as_bits(self.cache.values).copy_(as_bits(values))
        else:
            self.batch = self.batch * len(keys) // len(self.cache.keys)
            self.cache = self.cache._replace(keys=keys, values=values)

    def forget_scales(self) -> None:
        if self.grows_scales:
            self.cache.k_scale.fill_(_LEAST_SCALE)
            self.cache.v_scale.fill_(_LEAST_SCALE)
