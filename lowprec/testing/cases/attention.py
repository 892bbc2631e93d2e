"""The cases of write_kv and paged_attention. Each head of each token is held to attention in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.bounds import ATTENTION_ERROR, FP8_ATTENTION_ERROR
from lowprec.accuracy.comparisons import rows_close, same_bytes, same_kind
from lowprec.accuracy.paged import Pages, attend_batch, log_sums_close, paged_batch, sinks_for
from lowprec.formats import E4M3_MAX, FP8_DTYPES, FP8_MAX, Format, as_bits
from lowprec.interfaces import Cache
from lowprec.interfaces.attention import GROWN_AMAX
from lowprec.ops.attention import append
from lowprec.platform import Target
from lowprec.testing.budgets import Budget
from lowprec.testing.cases.base import BF16, FP16, FP32, Arguments, Case, other_fp8

_WRITTEN = {"key_cache": ("key", "k_scale"), "value_cache": ("value", "v_scale")}
_WRITTEN_PAGES, _UNTOUCHED = 9, 0x55
_INDICES = ("block_tables", "kv_lens", "cu_query_lens")
_OPTIONS = ("softmax_scale", "causal", "window", "softcap", "return_lse")


def _words(pages: Pages) -> tuple[object, ...]:
    shape = (pages.size, pages.kv_heads, pages.head_size)
    values = pages.other_value_size and f"values{pages.other_value_size}"
    return pages.dtype, shape, values, pages.order != "NHD" and pages.order.lower()


def _untouched(pages: Pages) -> torch.Tensor:
    shape = (_WRITTEN_PAGES * pages.size, pages.kv_heads, pages.head_size)
    return pages.laid_out(torch.full(shape, _UNTOUCHED, dtype=torch.uint8)).view(pages.dtype)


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

    def _tokens(self, pages: Pages) -> torch.Tensor:
        return self.view(self.values((len(self._slots), pages.kv_heads, pages.head_size)).to(self.dtype))

    def arguments(self) -> Arguments:
        pages = self.pages
        key, value = (self._tokens(each) for each in (pages, pages.of_values))
        key[0, 0, :5] = value[1, -1, -5:] = torch.tensor([torch.nan, torch.inf, -torch.inf, 6e4, -1e-7])
        caches = {"key_cache": _untouched(pages), "value_cache": _untouched(pages.of_values)}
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
class GrowingWrite(Case):
    """The write of `fp8_cache`. Only the odd heads would saturate, and only they get new scales and codes."""

    pages: Pages
    tokens: int
    dtype: torch.dtype = BF16

    @property
    def function(self) -> Callable[..., Any]:
        return ops.write_kv

    @property
    def size(self) -> int:
        return 4 * self.tokens * self.pages.kv_heads * self.pages.head_size

    def words(self) -> tuple[object, ...]:
        return "growing", *_words(self.pages), f"tokens{self.tokens}", self.dtype

    def arguments(self) -> Arguments:
        pages = self.pages
        batch = paged_batch(pages, (2 * self.tokens,), None, pages.kv_heads, self.dtype)
        arguments = {name: batch[name] for name in (*_WRITTEN, "k_scale", "v_scale")}
        arguments["slots"] = v.permutation(2 * self.tokens)[: self.tokens]
        arguments["slots"][0] = -1
        for name, (source, _) in _WRITTEN.items():
            x = v.gaussian((self.tokens, *batch[name].shape[2:])).clamp(-3, 3)
            # Padding and infinities do not count.
            x[0] = 1e4
            x[1, :, 0] = torch.inf
            x[-1, 1::2, -1] = -300 if source == "key" else 70
            arguments[source] = x.to(self.dtype)
        return arguments

    def run(self, arguments: Arguments) -> Any:
        cache = Cache(*(arguments[name] for name in (*_WRITTEN, "k_scale", "v_scale")))
        append(arguments["key"], arguments["value"], cache, arguments["slots"], grows_scales=True)
        return {name: arguments[name] for name in (*_WRITTEN, "k_scale", "v_scale")}

    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        dtype = self.pages.dtype
        slots = arguments["slots"][1:]

        def codes(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
            each = scale[:, None].expand(*x.shape[:2], 1)
            return as_bits(ops.quantize(x, Format.FP8_TOKEN, scale=each, fp8_dtype=dtype).data)

        for name, (source, scale_name) in _WRITTEN.items():
            old = arguments[scale_name]
            scale = old.clone()
            scale[1::2] = (256 if source == "key" else 64) / GROWN_AMAX * E4M3_MAX / FP8_MAX[dtype]
            same_bytes(scale_name, result[scale_name], scale)
            stored = arguments[name].flatten(0, 1)
            expected = as_bits(stored).clone()
            expected[:, 1::2] = codes(stored.float() * (old / scale)[:, None], torch.ones_like(old))[:, 1::2]
            expected[slots] = codes(arguments[source][1:], scale)
            same_bytes(name, as_bits(result[name]).flatten(0, 1), expected)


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
            *_words(self.pages),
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


def _writes(usual: Pages, odd: Pages) -> Iterator[Case]:
    case = WriteKV(usual, faults=("padding-entry",))
    yield case
    yield replace(case, pages=odd, dtype=FP16)
    yield replace(case, pages=usual._replace(size=1, kv_heads=1), dtype=FP32)
    yield replace(case, pages=usual._replace(order="HND"), view=v.padded)
    yield replace(case, pages=usual._replace(order="HDN"), view=v.spaced)
    for value_size in (40, 200):
        yield replace(case, pages=odd._replace(other_value_size=value_size))
    yield GrowingWrite(usual, tokens=3)
    yield GrowingWrite(odd._replace(other_value_size=200, order="HND"), tokens=70, dtype=FP16)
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


def _with_features(case: Attention, odd: Pages, target: Target) -> Iterator[Case]:
    """The heads of gpt-oss, Gemma and DeepSeek, and then all the features at once."""
    usual = case.pages
    one_head = usual._replace(kv_heads=1)
    yield replace(case, pages=one_head._replace(head_size=64), group=8, window=21, has_sinks=True)
    yield replace(case, pages=one_head._replace(head_size=256), softcap=50.0, softmax_scale=1.0)
    yield replace(case, pages=usual._replace(head_size=192, other_value_size=128), group=1, return_lse=True)
    every = replace(case, has_sinks=True, softcap=1.5, return_lse=True)
    yield replace(every, pages=odd._replace(kv_heads=1, other_value_size=136), group=3, dtype=FP16)
    if target.vendor == "amd" and target.fp8_mma_dtype is not None:
        yield replace(every, pages=one_head, fp8_products=True)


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
    yield replace(mixed, pages=usual._replace(head_size=64), window=21)
    yield replace(mixed, pages=one_head._replace(head_size=256), causal=False)
    yield replace(mixed, pages=one_head._replace(head_size=512), kv_lens=(45, 6), query_lens=(18, 1))
    yield replace(mixed, causal=False, window=9)
    # Beyond float16.
    for query_size in (1e-20, 1e20):
        yield replace(mixed, query_size=query_size, needs_exact=True)
