"""The cases of write_kv and paged_attention. Each head of each token is held to attention in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.bounds import ATTENTION_ERROR, FP8_ATTENTION_ERROR
from lowprec.accuracy.comparisons import rows_close, same_bytes, same_kind
from lowprec.accuracy.paged import Pages, attend_batch, paged_batch
from lowprec.formats import FP8_DTYPES, Format, as_bits
from lowprec.platform import Target
from lowprec.testing.budgets import Budget
from lowprec.testing.cases.base import BF16, FP16, FP32, Arguments, Case, other_fp8

_WRITTEN = {"key_cache": ("key", "k_scale"), "value_cache": ("value", "v_scale")}
_WRITTEN_PAGES, _UNTOUCHED = 9, 0x55
_INDICES = ("block_tables", "kv_lens", "cu_query_lens")
_OPTIONS = ("softmax_scale", "causal", "window")


def _words(pages: Pages) -> tuple[object, ...]:
    shape = (pages.size, pages.kv_heads, pages.head_size)
    return pages.dtype, shape, pages.order != "NHD" and pages.order.lower()


@dataclass(frozen=True)
class WriteKV(Case):
    """Slots get the bytes of `quantize`. Some are padding, some values are NaN, and all other bytes stay."""

    pages: Pages
    dtype: torch.dtype = BF16
    values: v.Values = v.uneven
    view: v.View = v.dense  # of the keys, the values and the slots
    scale: float | None = None  # None: each head has its own

    @property
    def function(self) -> Callable[..., Any]:
        return ops.write_kv

    @property
    def _slots(self) -> list[int]:
        """Five tokens come before the padding."""
        return [_WRITTEN_PAGES * self.pages.size - 1, 0, 3, self.pages.size + 4, 2, -1, -1]

    @property
    def size(self) -> int:
        return 2 * len(self._slots) * self.pages.kv_heads * self.pages.head_size

    def words(self) -> tuple[object, ...]:
        return *_words(self.pages), self.dtype, self.values, self.view

    def arguments(self) -> Arguments:
        pages = self.pages
        shape = (len(self._slots), pages.kv_heads, pages.head_size)
        key, value = (self.view(self.values(shape).to(self.dtype)) for _ in range(2))
        key[0, 0, :5] = value[1, -1, -5:] = torch.tensor([torch.nan, torch.inf, -torch.inf, 6e4, -1e-7])
        codes = torch.full((_WRITTEN_PAGES * pages.size, *shape[1:]), _UNTOUCHED, dtype=torch.uint8)
        caches = {name: pages.laid_out(codes.clone()).view(pages.dtype) for name in _WRITTEN}
        scales = pages.scales() if self.scale is None else {"k_scale": self.scale, "v_scale": self.scale}
        return {"key": key, "value": value, "slots": self.view(torch.tensor(self._slots)), **caches, **scales}

    def run(self, arguments: Arguments) -> Any:
        super().run(arguments)
        return {name: as_bits(arguments[name]) for name in _WRITTEN}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        slots = arguments["slots"]
        for name, (source, scale_name) in _WRITTEN.items():
            x = arguments[source]
            scale = torch.as_tensor(arguments[scale_name]).reshape(-1, 1).expand(*x.shape[:2], 1)
            codes = ops.quantize(x, Format.FP8_TOKEN, scale=scale, fp8_dtype=self.pages.dtype).data
            cache = as_bits(arguments[name])
            expected = torch.full(cache.shape, _UNTOUCHED, dtype=torch.uint8)
            expected.flatten(0, 1)[slots[slots >= 0]] = as_bits(codes)[slots >= 0]
            same_bytes(name, result[name], expected)


@dataclass(frozen=True)
class Attention(Case):
    kind: str
    pages: Pages
    kv_lens: tuple[int, ...]
    query_lens: tuple[int, ...] | None = None
    group: int = 2
    dtype: torch.dtype = BF16
    softmax_scale: float | None = None
    causal: bool = True
    window: int | None = None
    fp8_products: bool = False
    query_size: float = 1.0  # the keys' scale makes up for it
    strided: bool = False  # the queries and the indices have gaps, and the indices are int64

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
            self.kind,
            *_words(self.pages),
            f"group{self.group}",
            self.dtype,
            not self.causal and "unmasked",
            self.window and f"window{self.window}",
            self.fp8_products and "fp8_products",
            self.query_size != 1 and ("huge" if self.query_size > 1 else "tiny"),
            self.strided and "strided",
        )

    def arguments(self) -> Arguments:
        heads = self.group * self.pages.kv_heads
        batch = paged_batch(self.pages, self.kv_lens, self.query_lens, heads, self.dtype)
        batch["query"] *= self.query_size
        batch["k_scale"] /= self.query_size
        if self.strided:
            batch["query"] = v.spaced(batch["query"])
            batch |= {name: v.spaced(batch[name].long()) for name in _INDICES if batch[name] is not None}
        return batch | {name: getattr(self, name) for name in _OPTIONS}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        expected = attend_batch(arguments, **{name: arguments[name] for name in _OPTIONS})
        same_kind("the result", result, self.dtype, expected.shape)
        rows_close(result, expected, FP8_ATTENTION_ERROR if self.fp8_products else ATTENTION_ERROR)


def _writes(usual: Pages, odd: Pages) -> Iterator[Case]:
    case = WriteKV(usual, faults=("padding-entry",))
    yield case
    yield replace(case, pages=odd, dtype=FP16)
    yield replace(case, pages=usual._replace(size=1, kv_heads=1), dtype=FP32)
    yield replace(case, pages=usual._replace(order="HND"), view=v.padded)
    yield replace(case, pages=usual._replace(order="HDN"), view=v.spaced)
    patterns = {BF16: v.every_bf16, FP16: v.every_fp16, FP32: v.past_every_bf16}
    for fp8_dtype in FP8_DTYPES:
        # The five tokens hold each of the 65,536 patterns.
        wide = Pages(fp8_dtype, size=2, kv_heads=52, head_size=256)
        for dtype, values in patterns.items():
            yield WriteKV(wide, dtype, values, scale=1.0, faults=("double-rounding",))


def _of_decode_and_mixed(case: Attention, odd: Pages, target: Target) -> Iterator[Case]:
    usual = case.pages
    yield case
    for window in (1, 21):
        yield replace(case, window=window)
    for order in ("HND", "HDN"):
        yield replace(case, pages=usual._replace(order=order))
    yield replace(case, strided=True)
    yield replace(case, pages=odd, group=3, dtype=FP16, window=21)
    if target.vendor == "amd" and target.fp8_mma_dtype is not None:
        yield replace(case, fp8_products=True)
    brief = replace(case, kv_lens=(45, 6), query_lens=case.query_lens and (18, 1), softmax_scale=0.2)
    yield replace(brief, pages=Pages(usual.dtype, size=1, kv_heads=1), group=1, dtype=FP16)
    yield replace(brief, pages=Pages(odd.dtype, size=48, kv_heads=1, head_size=256), group=7)
    yield replace(brief, pages=Pages(usual.dtype, size=256, kv_heads=1, head_size=80), group=20, dtype=FP32)
    yield replace(brief, pages=Pages(odd.dtype, kv_heads=1, head_size=64), group=71, dtype=FP16)
    yield replace(brief, pages=Pages(usual.dtype, size=3, kv_heads=3, head_size=17), group=1)


def cases(target: Target) -> Iterator[Case]:
    usual = Pages(target.fp8_dtype)
    # Heads of this size are not aligned, so no chip's own kernel takes them.
    odd = Pages(other_fp8(target.fp8_dtype), size=5, kv_heads=3, head_size=72)
    yield from _writes(usual, odd)

    faults = ("dropped-kv-scale", "stale-slot", "padding-entry")
    decode = Attention("decode", usual, (1, 17, 0, 90), faults=faults)
    mixed = Attention("mixed", usual, (40, 90, 9, 0, 70), (1, 37, 0, 2, 3), faults=faults)
    for case in (decode, mixed):
        yield from _of_decode_and_mixed(case, odd, target)
    prefill = Attention("prefill", usual, (70, 33), (70, 33))
    yield prefill
    yield replace(prefill, window=21)
    one_head = usual._replace(kv_heads=1)
    yield Attention("long_decode", one_head, (1100, 0, 300), repeats=True)
    yield Attention("long_mixed", one_head, (2200, 400), (20, 2), repeats=True)
    yield replace(mixed, pages=usual._replace(head_size=64), window=21)
    yield replace(mixed, pages=one_head._replace(head_size=256), causal=False)
    yield replace(mixed, causal=False, window=9)
    # Beyond float16.
    for query_size in (1e-20, 1e20):
        yield replace(mixed, query_size=query_size, needs_exact=True)
