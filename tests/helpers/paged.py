"""The shared paged batches, on the tests' device."""

import itertools
from dataclasses import dataclass

import torch

import lowprec
from lowprec.accuracy.bounds import ATTENTION_ERROR
from lowprec.accuracy.comparisons import rows_close
from lowprec.accuracy.paged import Pages, attend_batch, history, log_sums_close, paged_batch
from lowprec.accuracy.paged import exact_attention as exact_attention
from tests.helpers.support import BF16, DEVICE, FN, float64

UNTOUCHED = 0x55


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def caches(*shape, dtype=FN):
    return torch.full((2, *shape), UNTOUCHED, dtype=torch.uint8, device=DEVICE).view(dtype)


def starts_of(counts):
    return indices([0, *itertools.accumulate(counts)])


def assert_attention_close(actual, expected, bound=ATTENTION_ERROR):
    """Each head of each token. Where the right answer is 0, only 0 will do."""
    assert expected.isfinite().all()
    rows_close(float64(actual), expected, bound)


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
        return history(vars(self), sequence)

    def exact(self, **options):
        return attend_batch(vars(self), **options)

    def check(self, bound=ATTENTION_ERROR, **options):
        out = result = self.run(**options)
        expected = self.exact(**options)
        if options.get("return_lse"):
            log_sums_close(result[1].cpu(), expected[1], bound)
            out, expected = result[0], expected[0]
        assert (out.dtype, out.device) == (self.query.dtype, self.query.device)
        assert_attention_close(out, expected, bound)
        return result


def batch(
    kv_lens,
    query_lens=None,
    *,
    heads=4,
    kv_heads=2,
    head_size=64,
    page=16,
    dtype=BF16,
    fp8_dtype=FN,
    value_size=None,
):
    pages = Pages(fp8_dtype, page, kv_heads, head_size, other_value_size=value_size)
    parts = paged_batch(pages, kv_lens, query_lens, heads, dtype)
    return Batch(**{name: None if part is None else part.to(DEVICE) for name, part in parts.items()})
