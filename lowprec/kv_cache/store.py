"""One layer's keys and values in FP8, for a batch that grows."""

import torch

from lowprec import ops
from lowprec.formats import E4M3_MAX, FP8_MAX, ceil_div
from lowprec.formats.numerics import finite_magnitudes
from lowprec.kv_cache.masks import Step
from lowprec.nn.kv_scales import KVScales
from lowprec.platform import target_of

_PAGE = 128
# A scale that must grow leaves this much room, so that it seldom grows again.
_HEADROOM = 4
_LEAST_SCALE = 2.0**-40


class KVStore:
    """Unless the model brings scales, each head's are powers of two that grow with its values.

    Growing changes only the exponents of the stored codes.
    """

    def __init__(
        self, batch: int, kv_heads: int, head_size: int, device: torch.device, static: KVScales | None
    ) -> None:
        self.dtype = target_of(device).fp8_dtype
        self.codes = torch.empty(2, batch, 0, kv_heads, head_size, dtype=torch.uint8, device=device)
        self.scales = torch.full((2, kv_heads), _LEAST_SCALE, dtype=torch.float32, device=device)
        self.is_static = static is not None
        if static is not None:
            self.scales[0] = static.k_scale
            self.scales[1] = static.v_scale
            self.scales *= E4M3_MAX / FP8_MAX[self.dtype]

    def select(self, rows: torch.Tensor) -> None:
        self.codes = self.codes[:, rows.to(self.codes.device)].contiguous()

    def _make_room(self, tokens: int) -> None:
        missing = ceil_div(max(tokens, 1), _PAGE) * _PAGE - self.codes.shape[2]
        if missing > 0:
            self.codes = torch.nn.functional.pad(self.codes, (0, 0, 0, 0, 0, missing))

    def _fit_scales(self, pair: torch.Tensor) -> None:
        needed = finite_magnitudes(pair).amax((1, 3)).float() / FP8_MAX[self.dtype]
        if (is_short := needed > self.scales).any():
            grown = torch.where(is_short, (_HEADROOM * needed).log2().ceil().exp2(), self.scales)
            for codes, shrink in zip(self.codes.view(self.dtype), self.scales / grown, strict=True):
                for row in codes:
                    row.copy_(row.float() * shrink[:, None])
            self.scales = grown

    def attend(
        self, query: torch.Tensor, pair: torch.Tensor, step: Step, softmax_scale: float | None
    ) -> torch.Tensor:
        """`pair` is the keys and values of the real new tokens, [2, tokens, KV heads, head size]."""
        if len(query) and not self.is_static:
            self._fit_scales(pair)
        self._make_room(step.longest)
        _, batch, room, *head = self.codes.shape
        keys, values = self.codes.view(self.dtype).view(2, -1, _PAGE, *head)
        tables = torch.arange(len(keys), dtype=torch.int32, device=query.device).view(batch, -1)
        k_scale, v_scale = self.scales
        ops.write_kv(pair[0], pair[1], keys, values, step.rows * room + step.ranks, k_scale, v_scale)
        return ops.paged_attention(
            query,
            keys,
            values,
            block_tables=tables,
            kv_lens=step.kv_lens,
            k_scale=k_scale,
            v_scale=v_scale,
            cu_query_lens=step.cu_query_lens,
            softmax_scale=softmax_scale,
            window=step.window,
        )
