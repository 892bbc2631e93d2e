"""Paged caches for tests, and attention over them in float64, one row at a time."""

import itertools
from dataclasses import dataclass

import torch

import lowprec
from lowprec.formats import as_bits
from tests.helpers.support import BF16, DEVICE, FN, float64

ATTENTION_ERROR = 1e-2


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def starts_of(counts):
    return indices([0, *itertools.accumulate(counts)])


def exact_attention(query, keys, values, softmax_scale=None, causal=True, window=None):
    """Of one sequence, whose queries are its last tokens."""
    query, keys, values = (float64(part) for part in (query, keys, values))
    group, out = query.shape[1] // keys.shape[1], torch.zeros_like(query)
    keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    for token, row in enumerate(query):
        own_end = len(keys) - len(query) + token + 1
        seen = slice(max(own_end - window, 0) if window else 0, max(own_end, 0) if causal else None)
        scores = (keys[seen] * row).sum(-1) * (softmax_scale or row.shape[-1] ** -0.5)
        out[token] = (scores.softmax(0)[..., None] * values[seen]).sum(0)
    return out


def assert_attention_close(actual, expected, bound=ATTENTION_ERROR):
    """Each head of each token. Where the right answer is 0, only 0 will do."""
    assert actual.shape == expected.shape
    errors, sizes = (float64(actual) - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (errors <= bound * sizes).all(), f"worst row: {(errors / sizes)[errors != 0].max():.3g}"


@dataclass
class Batch:
    """The fields are `paged_attention`'s arguments."""

    query: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    block_tables: torch.Tensor
    kv_lens: torch.Tensor
    k_scale: torch.Tensor | float
    v_scale: torch.Tensor | float
    cu_query_lens: torch.Tensor | None

    def run(self, **options):
        return lowprec.paged_attention(**vars(self) | options)

    def explain(self, **options):
        return lowprec.explain(lowprec.paged_attention, **vars(self) | options)

    def history(self, sequence):
        length, table = int(self.kv_lens[sequence]), self.block_tables[sequence].cpu()
        pages = table[: -(-length // self.key_cache.shape[1])].long()
        return [
            float64(as_bits(cache)[pages].view(cache.dtype)).flatten(0, 1)[:length]
            * float64(torch.as_tensor(scale)).reshape(-1, 1)
            for cache, scale in ((self.key_cache, self.k_scale), (self.value_cache, self.v_scale))
        ]

    def exact(self, **options):
        out, given = torch.zeros_like(float64(self.query)), self.cu_query_lens
        starts = range(len(out) + 1) if given is None else given.tolist()
        for sequence, (start, end) in enumerate(itertools.pairwise(starts)):
            out[start:end] = exact_attention(self.query[start:end], *self.history(sequence), **options)
        return out

    def check(self, bound=ATTENTION_ERROR, **options):
        out = self.run(**options)
        assert (out.dtype, out.device) == (self.query.dtype, self.query.device)
        assert_attention_close(out, self.exact(**options), bound)
        return out


def batch(kv_lens, query_lens=None, *, heads=4, kv_heads=2, head_size=64, page=16, dtype=BF16, fp8_dtype=FN):
    """Pages lie in random order, each head has its own scales, and every unused slot and entry is poison."""
    width = max(-(-max(kv_lens) // page), 1) + 1
    tables = torch.randperm(len(kv_lens) * width).view(-1, width)
    is_used = torch.arange(width * page) < torch.tensor(kv_lens)[:, None]
    caches = []
    for _ in range(2):
        values = 32 * torch.randn(len(kv_lens), width * page, kv_heads, head_size).clamp(-6, 6)
        values = values.masked_fill(~is_used[..., None, None], torch.nan).view(-1, page, kv_heads, head_size)
        caches.append(values[tables.flatten().argsort()].to(fp8_dtype).to(DEVICE))
    tables = tables.masked_fill(~is_used[:, ::page], -12345).to(DEVICE, torch.int32)
    k_scale, v_scale = ((0.5 + torch.rand(kv_heads)).to(DEVICE) / 32 for _ in range(2))
    query = torch.randn(sum(query_lens or [1] * len(kv_lens)), heads, head_size).to(DEVICE, dtype)
    starts = None if query_lens is None else starts_of(query_lens)
    return Batch(query, *caches, tables, indices(kv_lens), k_scale, v_scale, starts)
