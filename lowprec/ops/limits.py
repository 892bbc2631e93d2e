"""The sizes past which a kernel's 32-bit index or its grid would overflow. docs/limits.md explains them."""

from collections.abc import Sequence
from math import prod

from lowprec.errors import ArgumentError
from lowprec.formats.layouts import LINEAR

# Half of int32, because the last tile or group overhangs.
LONGEST = 2**30
# A column's offset in a tiled layout is up to 16 times its index. No smaller tensor can pass a limit.
WIDEST_TILED = 2**26
# Heads and their columns share a grid axis of 65,535 programs.
MOST_KV_HEADS = 2**12
LARGEST_HEAD = 2**16


def check(name: str, count: int, what: str, limit: int, cure: str) -> None:
    if count > limit:
        raise ArgumentError(f"{name} has {count:,} {what}, and the limit is {limit:,}; {cure}.")


def check_matrix(name: str, shape: Sequence[int], layout: str | None = None) -> None:
    check(name, prod(shape[:-1]), "rows", LONGEST, "pass it in parts")
    check(name, shape[-1], "columns", LONGEST, "reshape it, or pass it in parts")
    if layout not in (None, LINEAR):
        check(name, shape[-1], f"columns in layout {layout!r}", WIDEST_TILED, f"use the layout {LINEAR!r}")


def check_cache(shape: Sequence[int]) -> None:
    pages, page_size, kv_heads, head_size = shape
    if pages > LONGEST or page_size > LONGEST or kv_heads > MOST_KV_HEADS or head_size > LARGEST_HEAD:
        check("key_cache", pages, "pages", LONGEST, "use larger pages")
        check("key_cache", page_size, "slots in a page", LONGEST, "use smaller pages")
        check("key_cache", kv_heads, "KV heads", MOST_KV_HEADS, "check the order of its dimensions")
        check("key_cache", head_size, "values in a head", LARGEST_HEAD, "check the order of its dimensions")
