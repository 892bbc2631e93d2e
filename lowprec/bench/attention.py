"""Paged attention with Llama-3-8B's heads, over pages in random order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lowprec import ops
from lowprec.bench import peers
from lowprec.bench.results import BF16, FLASHINFER, OURS, Comparison, checked_error, gaussian
from lowprec.bench.timing import copies_past_cache, copy_bytes_per_microsecond, median_microseconds
from lowprec.envconfig.state import override

HEADS = 32
KV_HEADS = 8
HEAD_SIZE = 128
PAGE = 16
# (sequences, context, new tokens of each).
CASES = ((1, 32768, 1), (16, 4096, 1), (64, 4096, 1), (256, 1024, 1), (1, 4096, 4096))
_SCALE = 2.0**-5


def _caches(tokens: int) -> list[torch.Tensor]:
    """Each is keys and values, [2, pages, page size, KV heads, head size]."""
    shape = (2, tokens // PAGE, PAGE, KV_HEADS, HEAD_SIZE)
    codes = ops.quantize(gaussian(*shape), "fp8_tensor", scale=_SCALE).data
    return [codes, *(codes.clone() for _ in range(copies_past_cache(codes.nbytes) - 1))]


def _sdpa(query: torch.Tensor, cache: torch.Tensor, table: torch.Tensor) -> Any:
    """torch's attention over one sequence's dense bf16 keys and values."""
    keys, values = (cache.bfloat16() * _SCALE)[:, table].flatten(1, 2)
    q, k, v = (part.transpose(0, 1).contiguous()[None] for part in (query, keys, values))
    return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def _compare(sequences: int, context: int, new: int) -> Comparison:
    caches = _caches(sequences * context)
    query = gaussian(sequences * new, HEADS, HEAD_SIZE)
    tables = torch.randperm(caches[0].shape[1], device="cuda", dtype=torch.int32).view(sequences, -1)
    scale = query.new_full((), _SCALE, dtype=torch.float32)
    starts = None if new == 1 else tables.new_tensor([0, new])
    rest = (tables, tables.new_full((sequences,), context), scale, scale, starts)
    calls = [partial(ops.paged_attention, query, cache[0], cache[1], *rest) for cache in caches]
    rivals: dict[str, list[Any]] = {OURS: calls}
    if new > 1:
        rivals[BF16] = [_sdpa(query, cache, tables[0]) for cache in caches]
    elif peers.can_run(FLASHINFER, query.device):
        decode = peers.flashinfer_decode(query, caches[0][0], tables, _SCALE)
        rivals[FLASHINFER] = [partial(decode, tuple(cache)) for cache in caches]
    kind = "decode" if new == 1 else "prefill"
    case = f"{kind} {sequences} x {context}"
    with override(lowprec_backend="reference"):
        expected = ops.paged_attention(query.float(), *calls[0].args[1:]).double()
    errors = {name: checked_error(name, case, calls[0](), expected) for name, calls in rivals.items()}
    times = median_microseconds(rivals)
    share = caches[0].nbytes / times[OURS] / copy_bytes_per_microsecond() if new == 1 else None
    backend = ops.explain(ops.paged_attention, *calls[0].args).backend
    return Comparison(case, (kind,), backend, times, errors[OURS], share)


def comparisons() -> Iterator[Comparison]:
    return (_compare(*case) for case in CASES)
