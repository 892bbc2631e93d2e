"""The cases of write_kv. A cache must get the bytes of `quantize`, and keep all its others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowprec import ops
from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import same_bytes
from lowprec.accuracy.paged import Pages, paged_batch
from lowprec.formats import E4M3_MAX, FP8_DTYPES, FP8_MAX, Format, as_bits
from lowprec.interfaces import Cache
from lowprec.interfaces.attention import GROWN_AMAX
from lowprec.ops.attention import append
from lowprec.testing.budgets import Budget
from lowprec.testing.cases.base import BF16, FP16, FP32, Arguments, Case

_WRITTEN = {"key_cache": ("key", "k_scale"), "value_cache": ("value", "v_scale")}
_WRITTEN_PAGES, _UNTOUCHED = 9, 0x55


def page_words(pages: Pages) -> tuple[object, ...]:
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
        return *page_words(self.pages), self.dtype, self.values, self.view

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
        return "growing", *page_words(self.pages), f"tokens{self.tokens}", self.dtype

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


def writes(usual: Pages, odd: Pages) -> Iterator[Case]:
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
