import itertools

import torch

from aiter.jit.core import HALVES, memory, recorded, require, require_alignment

_PARTITION = 256


def _attend(q, k, v, scale, hidden):
    """A hidden key's value is multiplied by zero, not skipped."""
    k, v = (part.double().repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.masked_fill(hidden, -torch.inf).logsumexp(-1)


@recorded
def flash_attn_varlen_func(
    *,
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    return_lse,
):
    require(q.dtype == k.dtype == v.dtype and q.dtype in HALVES, "one 16-bit type")
    require(
        q.ndim == k.ndim == 3 and k.shape[:2] == v.shape[:2] and q.shape[1] % k.shape[1] == 0,
        "heads that fit",
    )
    require(q.shape[2] == k.shape[2] <= 256, "a head size up to 256")
    require(k.shape[2] == v.shape[2] or (k.shape[2], v.shape[2]) == (192, 128), "head sizes with a kernel")
    require(return_lse or not (q.requires_grad and torch.is_grad_enabled()), "return_lse, to train")
    require(type(max_seqlen_q) is type(max_seqlen_k) is int, "plain integers for the longest lengths")
    require_alignment(q, k, v)
    for starts, packed in ((cu_seqlens_q, q), (cu_seqlens_k, k)):
        require(starts.dtype == torch.int32 and starts.is_contiguous(), "dense int32 starts")
        require(starts[0] >= 0 and starts.diff().min() >= 0 and starts[-1] <= len(packed), "starts in range")
    behind, ahead = (-1 if side >= max_seqlen_k else side for side in window_size[:2])
    ahead = 0 if causal and max_seqlen_q > 1 else ahead
    out = q.new_full((*q.shape[:2], v.shape[2]), torch.nan)
    lse = q.new_full((q.shape[1], len(q)), torch.nan, dtype=torch.float32)
    spans = (itertools.pairwise(starts.tolist()) for starts in (cu_seqlens_q, cu_seqlens_k))
    for (start, end), (first, last) in zip(*spans, strict=True):
        # The grid ends at max_seqlen_q.
        rows = torch.arange(start, end, device=q.device)[:max_seqlen_q]
        ages = (rows - end + last)[:, None] - torch.arange(first, last, device=q.device)
        # Only a positive `behind` counts as a window.
        hidden = ((ages > behind) & (behind > 0)) | ((-ages > ahead) & (ahead >= 0))
        result, log_sums = _attend(q[rows], k[first:last], v[first:last], softmax_scale, hidden)
        out[rows] = result.to(q.dtype)
        # Where there are no keys, the real one gives +inf.
        lse[:, rows] = log_sums.float().masked_fill(log_sums.isinf(), torch.inf)
    return (out, lse) if return_lse else out


@recorded
def paged_attention_v1(
    *,
    out,
    workspace_buffer,
    query,
    key_cache,
    value_cache,
    scale,
    block_tables,
    cu_query_lens,
    context_lens,
    max_context_len,
    alibi_slopes,
    kv_cache_dtype,
    kv_cache_layout,
    logits_soft_cap,
    k_scale,
    v_scale,
):
    options = (alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap)
    require(options == (None, "auto", "NHD", 0), "plain attention over 16-bit pages")
    require(type(scale) is type(logits_soft_cap) is float, "plain floats, which ctypes passes by their type")
    require(query.dtype in HALVES and out.dtype in HALVES, "16-bit queries and output")
    require(k_scale.is_floating_point() and v_scale.is_floating_point(), "scales, though it reads none")
    require_alignment(query, key_cache, value_cache)
    (count, width), (_, heads, size), page = block_tables.shape, query.shape, key_cache.shape[1]
    parts = -(-max_context_len // _PARTITION)
    require(len(context_lens) == count and width * page >= max_context_len, "a table for the longest length")
    require(workspace_buffer.nbytes >= count * heads * parts * (2 * size + 8), "a larger workspace")
    tables = memory(block_tables, count, width, dtype=torch.int32)
    rows = memory(cu_query_lens, count + 1, dtype=torch.int32).tolist()
    caches = [
        cache.as_strided(key_cache.shape, (*key_cache.stride()[:3], 1)) for cache in (key_cache, value_cache)
    ]
    results = memory(out, *out.shape).fill_(torch.nan)
    for sequence, length in enumerate(memory(context_lens, count, dtype=torch.int32).tolist()):
        row, pages = rows[sequence], tables[sequence, : -(-length // page)]
        require(0 <= length <= parts * _PARTITION, "lengths within max_context_len")
        require(((pages >= 0) & (pages < len(key_cache))).all(), "pages inside the cache")
        if length and rows[sequence + 1] - row <= 1:
            k, v = (cache.view(query.dtype)[pages].flatten(0, 1) for cache in caches)
            stale = torch.arange(len(k), device=k.device) >= length
            results[row] = _attend(memory(query[row], 1, heads, size), k, v, scale, stale)[0][0]
    return out
