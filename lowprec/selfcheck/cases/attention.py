"""The cases of write_kv and paged_attention."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lowprec import ops
from lowprec.formats import ceil_div
from lowprec.platform import Target
from lowprec.selfcheck.budgets import ATTENTION_ERROR, FP8_ATTENTION_ERROR, Budget
from lowprec.selfcheck.cases import values as v
from lowprec.selfcheck.cases.base import BF16, FP16, Arguments, Case, other_fp8
from lowprec.selfcheck.comparisons import rows_close, same_bytes, same_kind

_CACHES = ("key_cache", "value_cache")
_WRITTEN_PAGES, _UNTOUCHED = 9, 0x55
_NO_PAGE = -12345
# Codes of about this size use FP8's range well.
_CODE_SIZE = 32


class Pages(NamedTuple):
    fp8_dtype: torch.dtype
    size: int = 16
    kv_heads: int = 2
    head_size: int = 128
    heads_first: bool = False  # in memory, as in the layout HND

    def words(self) -> tuple[object, ...]:
        return self.fp8_dtype, (self.size, self.kv_heads, self.head_size), self.heads_first and "hnd"

    def laid_out(self, codes: torch.Tensor) -> torch.Tensor:
        pages = codes.view(-1, self.size, self.kv_heads, self.head_size)
        return pages.transpose(1, 2).contiguous().transpose(1, 2) if self.heads_first else pages

    def scales(self) -> Arguments:
        return {name: (0.5 + torch.rand(self.kv_heads)) / _CODE_SIZE for name in ("k_scale", "v_scale")}


@dataclass(frozen=True)
class WriteKV(Case):
    """Some slots are padding, some values are NaN or out of range, and all other bytes must stay."""

    pages: Pages
    dtype: torch.dtype = BF16
    view: v.View | None = None

    @property
    def function(self) -> Callable[..., Any]:
        return ops.write_kv

    @property
    def _slots(self) -> list[int]:
        return [_WRITTEN_PAGES * self.pages.size - 1, 0, 3, self.pages.size + 4, -1, 2, -1]

    @property
    def size(self) -> int:
        return 2 * len(self._slots) * self.pages.kv_heads * self.pages.head_size

    def words(self) -> tuple[object, ...]:
        return *self.pages.words(), self.dtype, self.view and self.view.__name__

    def arguments(self) -> Arguments:
        pages = self.pages
        shape = (len(self._slots), pages.kv_heads, pages.head_size)
        key, value = (v.made(v.uneven, shape, self.dtype, self.view) for _ in range(2))
        key[0, 0, :5] = value[1, -1, -5:] = torch.tensor([torch.nan, torch.inf, -torch.inf, 6e4, -1e-7])
        codes = torch.full((_WRITTEN_PAGES * pages.size, *shape[1:]), _UNTOUCHED, dtype=torch.uint8)
        caches = {name: pages.laid_out(codes.clone()).view(pages.fp8_dtype) for name in _CACHES}
        return {"key": key, "value": value, "slots": torch.tensor(self._slots), **caches, **pages.scales()}

    def run(self, arguments: Arguments) -> Any:
        super().run(arguments)
        return {name: arguments[name].view(torch.uint8) for name in _CACHES}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        for name, expected in self.run(arguments).items():
            same_bytes(name, result[name], expected)


@dataclass(frozen=True)
class Attention(Case):
    """Pages lie in random order, each head has its own scales, and every unused slot and entry is poison."""

    kind: str
    pages: Pages
    kv_lens: tuple[int, ...]
    query_lens: tuple[int, ...] | None = None
    group: int = 2
    dtype: torch.dtype = BF16
    causal: bool = True
    window: int | None = None
    fp8_products: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        return ops.paged_attention

    @property
    def size(self) -> int:
        return 2 * sum(self.kv_lens) * self.pages.kv_heads * self.pages.head_size

    @property
    def flags(self) -> dict[str, Any]:
        return {"vllm_rocm_fp8_mfma_page_attn": self.fp8_products}

    def words(self) -> tuple[object, ...]:
        return (
            *(self.kind, *self.pages.words(), f"group{self.group}", self.dtype),
            *(not self.causal and "unmasked", self.window and "window", self.fp8_products and "fp8_products"),
        )

    def _cache(self, tables: torch.Tensor, is_used: torch.Tensor) -> torch.Tensor:
        pages = self.pages
        values = _CODE_SIZE * torch.randn(*is_used.shape, pages.kv_heads, pages.head_size).clamp(-6, 6)
        values[~is_used] = torch.nan
        shuffled = values.view(tables.numel(), -1)[tables.flatten().argsort()]
        return pages.laid_out(shuffled).to(pages.fp8_dtype)

    def arguments(self) -> Arguments:
        pages, kv_lens = self.pages, torch.tensor(self.kv_lens, dtype=torch.int32)
        width = ceil_div(max(self.kv_lens), pages.size) + 1
        tables = torch.randperm(len(kv_lens) * width, dtype=torch.int32).view(-1, width)
        is_used = torch.arange(width * pages.size) < kv_lens[:, None]
        starts = [0, *itertools.accumulate(self.query_lens or [1] * len(kv_lens))]
        return {
            "query": torch.randn(starts[-1], self.group * pages.kv_heads, pages.head_size).to(self.dtype),
            **{name: self._cache(tables, is_used) for name in _CACHES},
            **pages.scales(),
            "block_tables": tables.masked_fill(~is_used[:, :: pages.size], _NO_PAGE),
            "kv_lens": kv_lens,
            "cu_query_lens": torch.tensor(starts, dtype=torch.int32) if self.query_lens else None,
            "causal": self.causal,
            "window": self.window,
        }

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        expected = self.run(arguments | {"query": arguments["query"].float()})
        same_kind("the result", result, self.dtype, expected.shape)
        rows_close(result, expected, FP8_ATTENTION_ERROR if self.fp8_products else ATTENTION_ERROR)


def cases(target: Target) -> Iterator[Case]:
    usual = Pages(target.fp8_dtype)
    # Heads of this size are not aligned, so no chip's own kernel takes them.
    odd = Pages(other_fp8(target.fp8_dtype), size=5, kv_heads=3, head_size=72)
    yield WriteKV(usual)
    yield WriteKV(odd, FP16)
    yield WriteKV(usual._replace(heads_first=True), view=v.padded)

    decode = Attention("decode", usual, (1, 17, 0, 90))
    mixed = Attention("mixed", usual, (40, 90, 9, 0, 70), (1, 37, 0, 2, 3))
    yield from (decode, mixed)
    yield Attention("prefill", usual, (70, 33), (70, 33))
    yield Attention("long_decode", usual._replace(kv_heads=1), (1100, 0, 300), repeats=True)
    yield Attention("long_mixed", usual._replace(kv_heads=1), (2200, 400), (20, 2), repeats=True)
    for case in (decode, mixed):
        yield replace(case, pages=usual._replace(heads_first=True))
        yield replace(case, pages=odd, group=3, dtype=FP16, window=21)
        if target.vendor == "amd" and target.fp8_unit is not None:
            yield replace(case, fp8_products=True)
    yield replace(mixed, pages=usual._replace(head_size=64), window=21)
    yield replace(mixed, pages=usual._replace(kv_heads=1, head_size=256), causal=False)
