"""Writing to a paged cache, and copying tokens out of one."""

from typing import Any

import torch

from lowprec import ops, validation
from lowprec.backends.common import paged_gather
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import FP8_DTYPES, FP8_NAN, as_bits
from lowprec.ops import attention_problems
from lowprec.ops.library import define, define_composite
from lowprec.ops.mutation import write_safely
from lowprec.platform import target_of

_COPIED_DTYPES = ("auto", "bfloat16", "float16")
_CACHE_DTYPES = (*_COPIED_DTYPES, "fp8", "fp8_e4m3")
_LAYOUTS = ("NHD", "SHUFFLE")
_SHUFFLED_BYTES = 16


def _copy_to_slots(x: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    """A skipped token repeats the write of one that is kept, which spares asking the device for a count."""
    pages, page_size = cache.shape[:2]
    kept = (slots >= 0) & (slots < pages * page_size)
    token = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    place = slots[token].clamp(0, pages * page_size - 1)
    at = place // page_size, place % page_size
    cache[at] = torch.where(kept.any(), x[token].to(cache.dtype), cache[at])


def _write_bytes(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: validation.Scale,
    v_scale: validation.Scale,
) -> None:
    dtype = target_of(key.device).fp8_dtype
    if not torch.compiler.is_compiling():
        ops.write_kv(key, value, key_cache.view(dtype), value_cache.view(dtype), slots, k_scale, v_scale)
        return
    # After a write to a view of another type, the compiler would copy the whole cache back.
    k_scale = validation.as_scale("k_scale", k_scale, key_cache.shape[2:3], key.device)
    v_scale = validation.as_scale("v_scale", v_scale, key_cache.shape[2:3], key.device)
    torch.ops.lowprec.write_kv_bytes(key_cache, value_cache, dtype, key, value, slots, k_scale, v_scale)


def _traced_write_bytes(key_cache: torch.Tensor, value_cache: torch.Tensor, *rest: Any) -> None:
    write_safely(lambda *caches: torch.ops.lowprec.write_byte_pages(*caches, *rest), key_cache, value_cache)


def _write_byte_pages(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    dtype: torch.dtype,
    key: torch.Tensor,
    value: torch.Tensor,
    *rest: torch.Tensor,
) -> None:
    ops.write_kv(key, value, key_cache.view(dtype), value_cache.view(dtype), *rest)


_WRITE_BYTES = (
    "(Tensor(a!) key_cache, Tensor(b!) value_cache, ScalarType dtype, Tensor key, Tensor value, "
    "Tensor slots, Tensor k_scale, Tensor v_scale) -> ()"
)
define("write_byte_pages", _WRITE_BYTES, _write_byte_pages, lambda *arguments: None)
define_composite("write_kv_bytes", _WRITE_BYTES, _traced_write_bytes)


def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: validation.Scale,
    v_scale: validation.Scale,
) -> None:
    """A 16-bit cache gets a copy, with no scale. A uint8 cache holds the chip's own FP8 type."""
    if kv_cache_dtype not in _CACHE_DTYPES:
        raise ArgumentError(
            f"Unsupported kv_cache_dtype {kv_cache_dtype!r}: {suggest(kv_cache_dtype, _CACHE_DTYPES)}"
        )
    for name, x in (("key", key), ("value", value)):
        validation.check_rank(name, x, "tokens, KV heads, head size")
    validation.check_rank("slot_mapping", slot_mapping, "tokens")
    attention_problems.check_caches(key_cache, value_cache, "key", key.device)
    # vLLM pads the keys of a captured batch, and not its slots.
    key, value = (x[: slot_mapping.shape[0]].detach() for x in (key, value))
    if kv_cache_dtype not in _COPIED_DTYPES:
        write = _write_bytes if key_cache.dtype == torch.uint8 else ops.write_kv
        write(key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)
        return
    attention_problems.check_new_tokens(key, value, key_cache, value_cache, slot_mapping)
    if key_cache.dtype != key.dtype:
        raise ArgumentError(
            f"kv_cache_dtype={kv_cache_dtype!r} copies, but key is {key.dtype} and the cache "
            f"{key_cache.dtype}; for an FP8 cache pass 'fp8'."
        )
    if kv_cache_dtype != "auto" and key_cache.dtype != getattr(torch, kv_cache_dtype):
        raise ArgumentError(f"kv_cache_dtype is {kv_cache_dtype!r}, but the cache is {key_cache.dtype}.")
    if slot_mapping.shape[0]:
        _copy_to_slots(key, key_cache, slot_mapping)
        _copy_to_slots(value, value_cache, slot_mapping)


def _unshuffled(
    keys: torch.Tensor, values: torch.Tensor, at: paged_gather.Places
) -> tuple[torch.Tensor, torch.Tensor]:
    """A page of keys is [H, D/x, page, x] in memory, and of values [H, page/x, D, x]; x fill 16 bytes."""
    pages, page_size, heads, head_size = keys.shape
    x = _SHUFFLED_BYTES // keys.itemsize
    if page_size % x or head_size % x or not (keys[0].is_contiguous() and values[0].is_contiguous()):
        raise ArgumentError(
            "A SHUFFLE cache needs contiguous pages, and a page size and head size that are multiples of "
            f"{x}; this one has shape {tuple(keys.shape)} and strides {keys.stride()}."
        )
    keys = keys.view(pages, heads, -1, page_size, x)
    values = values.view(pages, heads, -1, values.shape[3], x)
    return keys[at.page, :, :, at.slot].flatten(2), values[at.page, :, at.slot // x, :, at.slot % x]


def _fill(out: torch.Tensor, rows: torch.Tensor, scale: torch.Tensor | None, is_bad: torch.Tensor) -> None:
    if out.dtype in FP8_DTYPES:
        as_bits(out).copy_(as_bits(rows).masked_fill_(is_bad, FP8_NAN[out.dtype]))
    else:
        rows = (
            rows.to(out.dtype)
            if scale is None
            else paged_gather.scaled(rows, validation.usable_or_nan(scale), out.dtype)
        )
        out.copy_(rows.masked_fill_(is_bad, torch.nan))


def _check_output(name: str, out: torch.Tensor, cache: torch.Tensor, tokens: int, dequant: bool) -> None:
    validation.check_rank(name, out, "tokens, KV heads, head size")
    validation.check_device(name, out.device, "key_cache", cache.device)
    validation.check_writable(name, out)
    if dequant or out.dtype != cache.dtype:
        validation.check_float_dtype(f"{name}'s dtype", out.dtype)
    if out.shape[0] < tokens or out.shape[1:] != cache.shape[2:]:
        raise ArgumentError(
            f"{name} has shape {tuple(out.shape)}, but must hold {(tokens, *cache.shape[2:])}."
        )


def cp_mha_gather_cache(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    block_tables: torch.Tensor,
    k_scales: validation.Scale,
    v_scales: validation.Scale,
    cu_seqlens_kv: torch.Tensor,
    token_to_batch: torch.Tensor,
    seq_starts: torch.Tensor,
    dequant: bool,
    kv_cache_layout: str,
    total_tokens: int,
) -> None:
    """Fill the first `total_tokens` of `key` and `value`. A token whose place is out of range gets NaN."""
    if kv_cache_layout not in _LAYOUTS:
        raise ArgumentError(
            f"Unknown kv_cache_layout {kv_cache_layout!r}: {suggest(kv_cache_layout, _LAYOUTS)}"
        )
    validation.check_tensor("key", key)
    attention_problems.check_caches(key_cache, value_cache, "key", key.device)
    if not key_cache.is_floating_point():
        raise ArgumentError(f"key_cache is {key_cache.dtype}; say which FP8 type its bytes are with .view().")
    validation.check_indices("block_tables", block_tables, "sequences, pages", "key", key.device)
    vectors = {"cu_seqlens_kv": cu_seqlens_kv, "token_to_batch": token_to_batch, "seq_starts": seq_starts}
    for name, vector in vectors.items():
        validation.check_indices(name, vector, "entries", "key", key.device)
    if not 0 <= total_tokens <= token_to_batch.shape[0]:
        raise ArgumentError(
            f"total_tokens is {total_tokens}, but token_to_batch has {len(token_to_batch)} entries."
        )
    for name, out, cache in (("key", key, key_cache), ("value", value, value_cache)):
        _check_output(name, out, cache, total_tokens, dequant)
    scales = [
        validation.as_scale(name, scale, key_cache.shape[2:3], key.device) if dequant else None
        for name, scale in (("k_scales", k_scales), ("v_scales", v_scales))
    ]
    if total_tokens == 0:
        return
    count = min(block_tables.shape[0], cu_seqlens_kv.shape[0], seq_starts.shape[0])
    if count == 0 or block_tables.shape[1] == 0:
        raise ArgumentError(
            f"total_tokens is {total_tokens}, but block_tables, cu_seqlens_kv or seq_starts is empty."
        )
    sequence = token_to_batch[:total_tokens]
    shift = (seq_starts[:count] - cu_seqlens_kv[:count])[sequence.clamp(0, count - 1)]
    at = paged_gather.places(
        key_cache, block_tables[:count], sequence, torch.arange(total_tokens, device=key.device) + shift
    )
    keys, values = as_bits(key_cache), as_bits(value_cache)
    rows = (keys[at[:2]], values[at[:2]]) if kv_cache_layout == "NHD" else _unshuffled(keys, values, at)
    for out, part, scale in zip((key, value), rows, scales, strict=True):
        _fill(out[:total_tokens], part.view(key_cache.dtype), scale, at.is_bad[:, None, None])
