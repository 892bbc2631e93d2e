"""The cases of paged_attention. Each head of each token is held to attention in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.bounds import ATTENTION_ERROR, FP8_ATTENTION_ERROR
from lowprec.accuracy.comparisons import rows_close, same_kind
from lowprec.accuracy.paged import Pages, attend_batch, log_sums_close, paged_batch, sinks_for
from lowprec.platform import Target
from lowprec.testing.budgets import Budget
from lowprec.testing.cases.base import BF16, FP16, FP32, Arguments, Case, other_fp8
from lowprec.testing.cases.write_kv import page_words, writes

_INDICES = ("block_tables", "kv_lens", "cu_query_lens")
_OPTIONS = ("softmax_scale", "causal", "window", "softcap", "return_lse")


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
    has_sinks: bool = False
    softcap: float | None = None
    return_lse: bool = False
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
            *page_words(self.pages),
            f"group{self.group}",
            self.dtype,
            not self.causal and "unmasked",
            self.window and f"window{self.window}",
            self.has_sinks and "sinks",
            self.softcap and f"softcap{self.softcap:g}",
            self.return_lse and "lse",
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
        batch["sinks"] = v.spaced(sinks_for(heads).to(self.dtype)) if self.has_sinks else None
        return batch | {name: getattr(self, name) for name in _OPTIONS}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        expected = attend_batch(arguments, **{name: arguments[name] for name in (*_OPTIONS, "sinks")})
        bound = FP8_ATTENTION_ERROR if self.fp8_products else ATTENTION_ERROR
        if self.return_lse:
            log_sums_close(result[1], expected[1], bound)
            result, expected = result[0], expected[0]
        same_kind("the result", result, self.dtype, expected.shape)
        rows_close(result, expected, bound)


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


def _with_features(case: Attention, odd: Pages, target: Target) -> Iterator[Case]:
    """The heads of gpt-oss, Gemma and DeepSeek, and then all the features at once."""
    usual = case.pages
    one_head = usual._replace(kv_heads=1)
    yield replace(case, pages=one_head._replace(head_size=64), group=8, window=21, has_sinks=True)
    yield replace(case, pages=one_head._replace(head_size=256), softcap=50.0, softmax_scale=1.0)
    yield replace(case, pages=usual._replace(head_size=192, other_value_size=128), group=1, return_lse=True)
    every = replace(case, has_sinks=True, softcap=1.5, return_lse=True)
    yield replace(every, pages=odd._replace(kv_heads=1, other_value_size=136), group=3, dtype=FP16)
    if case.query_lens is not None:
        yield replace(every, pages=one_head._replace(head_size=64, other_value_size=32), causal=False)
    if target.vendor == "amd" and target.fp8_mma_dtype is not None:
        yield replace(every, pages=one_head, fp8_products=True)


def cases(target: Target) -> Iterator[Case]:
    usual = Pages(target.fp8_dtype)
    # Heads of this size are not aligned, so no chip's own kernel takes them.
    odd = Pages(other_fp8(target.fp8_dtype), size=5, kv_heads=3, head_size=72)
    yield from writes(usual, odd)

    faults = ("dropped-kv-scale", "stale-slot", "padding-entry")
    decode = Attention("decode", usual, (1, 17, 0, 90), faults=faults)
    mixed = Attention("mixed", usual, (40, 90, 9, 0, 70), (1, 37, 0, 2, 3), faults=faults)
    for case in (decode, mixed):
        yield from _of_decode_and_mixed(case, odd, target)
        yield from _with_features(case, odd, target)
    prefill = Attention("prefill", usual, (70, 33), (70, 33))
    yield prefill
    yield replace(prefill, window=21)
    one_head = usual._replace(kv_heads=1)
    yield Attention("long_decode", one_head, (1100, 0, 300), repeats=True)
    yield Attention("long_mixed", one_head, (2200, 400), (20, 2), repeats=True)
    # Just long enough to be split, so that the merge adds the sink.
    narrow = one_head._replace(head_size=64, other_value_size=48)
    yield Attention("long_decode", narrow, (270, 0), has_sinks=True, return_lse=True)
    yield Attention("long_mixed", narrow, (2050,), (9,), has_sinks=True, return_lse=True)
    if target.sm == 90:
        # `hopper`'s decode, with a context in chunks, and with sequences enough for several waves.
        yield Attention("long_decode", one_head, (900, 40), window=500, has_sinks=True, return_lse=True)
        yield Attention(
            "crowded_decode", usual._replace(kv_heads=16, head_size=64), (2100, *range(0, 680, 20)), group=1
        )
    yield replace(mixed, pages=usual._replace(head_size=64), window=21)
    yield replace(mixed, pages=one_head._replace(head_size=256), causal=False)
    yield replace(mixed, pages=one_head._replace(head_size=512), kv_lens=(45, 6), query_lens=(18, 1))
    yield replace(mixed, causal=False, window=9)
    # Beyond float16.
    for query_size in (1e-20, 1e20):
        for case in (decode, mixed):
            yield replace(case, query_size=query_size, needs_exact=True)
