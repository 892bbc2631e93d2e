"""The methods of a quantized embedding, and of the output head that shares its bytes."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from lowprec.checkpoints.dialects.base import Scheme
from lowprec.errors import UnsupportedError
from lowprec.integrations.vllm.linear import LowprecLinearMethod
from lowprec.integrations.vllm.rows import Rows
from lowprec.packing import unpacked


class LowprecEmbeddingMethod(LowprecLinearMethod):
    """The table stays in the linear layout, where a row's bytes lie together."""

    is_prepared = False

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        table = self.gemms[0][0]
        assert isinstance(table, Rows)
        data, scale, global_scale = table.held(layer)
        rows = ids.flatten()
        if global_scale is not None and global_scale.ndim == 2:
            global_scale = F.embedding(rows, global_scale)
        dtype = self.start_up.dtype
        found = unpacked(
            table.packing, F.embedding(rows, data), F.embedding(rows, scale), global_scale, dtype
        )
        return found.dequantize(dtype).view(*ids.shape, self.columns)

    def warm_up(self, layer: Any, tokens: int) -> Iterator[tuple[Scheme, str | None]]:
        self.embedding(layer, torch.zeros(tokens, dtype=torch.int64, device=self.start_up.device))
        return super().warm_up(layer, min(tokens, self.start_up.most_rows("head")))


class TiedHeadMethod(QuantizeMethodBase):
    def __init__(self, name: str) -> None:
        self.name = name
        self.table: Any = None

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        """It has none of its own."""

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        self.table = embed_tokens
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        if not isinstance(getattr(self.table, "quant_method", None), LowprecEmbeddingMethod):
            raise UnsupportedError(
                f"{self.name} shares a quantized embedding, and vLLM does not tie the two."
            )

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.table.quant_method.apply(self.table, x, bias)
