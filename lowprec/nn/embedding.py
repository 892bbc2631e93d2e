"""The quantized counterpart of torch.nn.Embedding."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from lowprec import ops, validation
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import Format, parse_format
from lowprec.formats.layouts import LINEAR
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.weight import QuantizedWeight
from lowprec.packing import unpacked
from lowprec.tensor import QuantizedTensor, rearranged


def table_format(format: Format | str) -> Format:
    format = parse_format(format)
    if format.spec.block_rows != 1:
        fitting = ", ".join(each.value for each in Format if each.spec.block_rows == 1)
        raise ArgumentError(
            f"An embedding needs scales for each row, which {format} lacks. Choose from {fitting}."
        )
    return format


def is_plain_table(module: torch.nn.Module) -> bool:
    """Whether it only looks rows up, quantized or not."""
    is_known = type(module).forward in (torch.nn.Embedding.forward, Embedding.forward)
    return isinstance(module, torch.nn.Embedding) and is_known and module.max_norm is None


class TableWeight(QuantizedWeight):
    """It stays in the linear layout, where a row's bytes lie together. A tied head multiplies by it too."""

    def _arranged(self, weight: QuantizedTensor) -> QuantizedTensor:
        return rearranged(weight, LINEAR)

    def forward(self, x: Any, *operands: Any) -> torch.Tensor:
        """The rows that `x` names or, with a layer's other operands, the GEMM."""
        if operands:
            return super().forward(x, *operands)
        ids = x.flatten()
        global_scale: torch.Tensor | None = self.global_scale
        if global_scale is not None and global_scale.ndim == 2:
            global_scale = F.embedding(ids, global_scale)
        data, scale = F.embedding(ids, self.data), F.embedding(ids, self.scale)
        rows = unpacked(self._linear, data, scale, global_scale, self.dtype).dequantize(self.dtype)
        return rows.view(*x.shape, self.shape[1])


class Embedding(QuantizedLayer, torch.nn.Embedding):  # type: ignore[misc]
    """A frozen table of [entries, width], of which a call dequantizes only the rows that it asks for."""

    def __init__(self, weight: QuantizedTensor, padding_idx: int | None = None) -> None:
        if not isinstance(weight, QuantizedTensor) or len(weight.shape) != 2:
            raise ArgumentError(
                f"weight must be a QuantizedTensor of shape [entries, width], not {weight!r:.100}."
            )
        table_format(weight.format)
        QuantizedLayer.__init__(self, TableWeight(weight), None, None, None, None)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = padding_idx
        self.max_norm = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = self.sparse = False

    @classmethod
    def from_embedding(cls, table: torch.nn.Embedding, format: Format | str) -> "Embedding":
        """A quantized copy of `table`."""
        if (
            not isinstance(table, torch.nn.Embedding)
            or isinstance(table, Embedding)
            or not is_plain_table(table)
        ):
            raise ArgumentError(
                "table must be an unquantized torch.nn.Embedding with no max_norm or forward of its own, "
                f"not {table!r:.100}."
            )
        return cls(ops.quantize(table.weight, table_format(format)), table.padding_idx).train(table.training)

    def reset_parameters(self) -> NoReturn:
        raise UnsupportedError("A quantized table cannot be initialized; do that before you quantize it.")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(input, torch.Tensor) or input.dtype not in (torch.int32, torch.int64):
            validation.check_tensor("input", input)
            raise ArgumentError(f"input must hold int32 or int64 indices, not {input.dtype}.")
        return self.qweight(input)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weights={self.qweight.format}"
