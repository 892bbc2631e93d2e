"""A batch of sequences in a paged cache, and attention over it in float64. It uses no backend."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lowprec.accuracy import values as v
from lowprec.accuracy.comparisons import rows_close, same_kind
from lowprec.formats import as_bits, ceil_div

NO_PAGE = -12345
# Codes of about this size use FP8's range well.
CODE_SIZE = 32


class Pages(NamedTuple):
    dtype: torch.dtype
    size: int = 16
    kv_heads: int = 2
    head_size: int = 128
    # The order in memory of a page's slots (N), heads (H) and the values of a head (D).
    order: str = "NHD"
    other_value_size: int | None = None

    @property
    def of_values(self) -> "Pages":
        return self._replace(head_size=self.other_value_size or self.head_size)

    def laid_out(self, codes: torch.Tensor) -> torch.Tensor:
        """As [pages, size, KV heads, head size], with the strides of `order`."""
        stored = [0, *(1 + "NHD".index(axis) for axis in self.order)]
        pages = codes.view(-1, self.size, self.kv_heads, self.head_size)
        return pages.permute(stored).contiguous().movedim((0, 1, 2, 3), tuple(stored))

    def scales(self) -> dict[str, torch.Tensor]:
        return {name: (0.5 + v.uniform((self.kv_heads,))) / CODE_SIZE for name in ("k_scale", "v_scale")}


def _indices(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def paged_batch(
    pages: Pages,
    kv_lens: Sequence[int],
    query_lens: Sequence[int] | None,
    heads: int,
    dtype: torch.dtype,
    poisoned: bool = True,
) -> dict[str, Any]:
    """The tensors that `paged_attention` takes, by name.

    Pages lie in random order, and each head has its own scales. If `poisoned`, every unused slot holds NaN
    and every unused entry of the block tables names no page.
    """
    lengths = _indices(kv_lens)
    width = ceil_div(max(*kv_lens, 1), pages.size) + 1
    tables = v.permutation(len(kv_lens) * width).int().view(-1, width)
    is_poison = (torch.arange(width * pages.size, device="cpu") >= lengths[:, None]) & poisoned

    def cache(pages: Pages) -> torch.Tensor:
        codes = CODE_SIZE * v.gaussian((*is_poison.shape, pages.kv_heads, pages.head_size)).clamp(-6, 6)
        codes[is_poison] = torch.nan
        return pages.laid_out(codes.view(tables.numel(), -1)[tables.flatten().argsort()]).to(pages.dtype)

    starts = [0, *itertools.accumulate(query_lens or [1] * len(kv_lens))]
    return {
        "query": v.gaussian((starts[-1], heads, pages.head_size)).to(dtype),
        "key_cache": cache(pages),
        "value_cache": cache(pages.of_values),
        "block_tables": tables.masked_fill(is_poison[:, :: pages.size], NO_PAGE),
        "kv_lens": lengths,
        **pages.scales(),
        "cu_query_lens": None if query_lens is None else _indices(starts),
    }


def history(batch: dict[str, Any], sequence: int) -> list[torch.Tensor]:
    """A sequence's keys and values, each as float64 [tokens, KV heads, head size] on the CPU."""
    length = int(batch["kv_lens"][sequence])
    pages = batch["block_tables"][sequence, : ceil_div(length, batch["key_cache"].shape[1])].long()

    def read(cache: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
        codes = as_bits(cache)[pages].view(cache.dtype).cpu().double().flatten(0, 1)[:length]
        return codes * torch.as_tensor(scale, dtype=torch.float64, device="cpu").reshape(-1, 1)

    return [read(batch["key_cache"], batch["k_scale"]), read(batch["value_cache"], batch["v_scale"])]


def sinks_for(heads: int) -> torch.Tensor:
    """Beside a hundred keys with Gaussian scores, they take from a tenth to most of the probability."""
    return 3 + 4 * v.uniform((heads,))


def exact_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention in float64, one token at a time. The queries are the sequence's last tokens."""
    query, keys, values = (part.detach().cpu().double() for part in (query, keys, values))
    grouped = query.unflatten(1, (keys.shape[1], -1)) * (softmax_scale or query.shape[-1] ** -0.5)
    sink_count = 0 if sinks is None else 1
    extra = (query.new_empty(0) if sinks is None else sinks.detach().cpu().double()).reshape(
        *grouped.shape[1:3], sink_count
    )
    out = query.new_zeros(*query.shape[:2], values.shape[-1])
    lse = query.new_zeros(query.shape[:2])
    for token, heads in enumerate(grouped):
        own_end = len(keys) - len(query) + token + 1
        seen = slice(max(own_end - window, 0) if window else 0, max(own_end, 0) if causal else None)
        scores = heads @ keys[seen].permute(1, 2, 0)
        logits = torch.cat((extra, softcap * (scores / softcap).tanh() if softcap else scores), -1)
        out[token] = (logits.softmax(-1)[..., sink_count:] @ values[seen].transpose(0, 1)).flatten(0, 1)
        lse[token] = logits.logsumexp(-1).flatten()
    return (out, lse) if return_lse else out


def attend_batch(batch: dict[str, Any], return_lse: bool = False, **options: Any) -> Any:
    """`exact_attention` for each sequence. A token of no sequence gives 0, and a log-sum of -inf."""
    query, given = batch["query"], batch["cu_query_lens"]
    starts = range(len(query) + 1) if given is None else given.tolist()
    out = torch.zeros(*query.shape[:2], batch["value_cache"].shape[3], dtype=torch.float64, device="cpu")
    lse = out.new_full(query.shape[:2], -torch.inf)
    for sequence, (start, end) in enumerate(itertools.pairwise(starts)):
        keys, values = history(batch, sequence)
        out[start:end], lse[start:end] = exact_attention(
            query[start:end], keys, values, **options, return_lse=True
        )
    return (out, lse) if return_lse else out


def log_sums_close(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    """A logarithm's absolute error is its sum's relative one. An empty sum must be -inf, and not NaN."""
    same_kind("lse", actual, torch.float32, expected.shape)
    ratios = (actual.double() - expected).exp().masked_fill(actual == expected, 1)[..., None]
    rows_close(ratios, torch.ones_like(ratios), bound, "log-sums")
