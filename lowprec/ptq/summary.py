"""A model's memory by format, and what is not quantized: `summary`."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from io import StringIO
from itertools import chain
from typing import Any

import torch
from rich import box
from rich.table import Table

from lowprec.errors import ArgumentError
from lowprec.nn.embedding import is_plain_table
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.recognition import holds_experts
from lowprec.nn.record import RECORD
from lowprec.nn.selection import SKIP_REASON, is_linear
from lowprec.printing import MIB, TextConsole

_SHOWN_NAMES = 3
_WIDTH = 110


@dataclass(frozen=True, repr=False)
class Summary:
    """`formats` has the bytes in each format or dtype, and `unquantized` the reason for each layer.

    `largest_table` names an embedding that is larger than every other tensor that is not quantized.
    """

    formats: dict[str, int]
    unquantized: dict[str, str]
    largest_table: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(self.formats.values())

    def __repr__(self) -> str:
        sizes = Table("format", "bytes", "MiB", "share", box=box.SIMPLE_HEAD)
        for format, nbytes in (*self.formats.items(), ("total", self.nbytes)):
            sizes.add_row(format, f"{nbytes:,}", f"{nbytes / MIB:.1f}", f"{nbytes / max(self.nbytes, 1):.1%}")
        by_reason = defaultdict(list)
        for name, reason in self.unquantized.items():
            by_reason[reason].append(name)
        reasons = Table("not quantized", "reason", box=box.SIMPLE_HEAD)
        reasons.columns[0].overflow = "fold"
        for reason, names in by_reason.items():
            rest = f" and {len(names) - _SHOWN_NAMES} more" if names[_SHOWN_NAMES:] else ""
            reasons.add_row(", ".join(names[:_SHOWN_NAMES]) + rest, reason)
        text = StringIO()
        console = TextConsole(file=text, width=_WIDTH, color_system=None, force_jupyter=False)
        console.print(*(table for table in (sizes, reasons) if table.rows))
        if self.largest_table is not None:
            console.print(f"The largest thing left is the embedding {self.largest_table}.")
            console.print('quantize_model(..., embeddings="fp8_token") quantizes it too.')
        return text.getvalue()


def _reasons(name: str, module: torch.nn.Module) -> dict[str, str]:
    if is_linear(module) or holds_experts(module):
        return {name: getattr(module, SKIP_REASON, "it was given no recipe")}
    if isinstance(module, torch.nn.Embedding):
        return {name: getattr(module, SKIP_REASON, "it is an embedding")}
    weights = module.named_parameters(name, recurse=False)
    return {full_name: "it is not in a linear layer" for full_name, weight in weights if weight.ndim > 1}


def _table_bytes(module: Any) -> int | None:
    """Of an embedding that could be quantized."""
    is_done = isinstance(module, QuantizedLayer) or hasattr(module, SKIP_REASON)
    return module.weight.nbytes if is_plain_table(module) and not is_done else None


def summary(model: torch.nn.Module) -> Summary:
    """The bytes of `model` by format, and why each other weight is not quantized. It prints as a table."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    formats: Counter[str] = Counter()
    unquantized: dict[str, str] = {}
    layers = [module for module in model.modules() if isinstance(module, QuantizedLayer)]
    quantized = {layer.qweight: layer.weight for layer in layers}
    for weight in quantized.values():
        formats[weight.format.value] += weight.nbytes
    tensors: set[torch.Tensor] = set()
    for name, module in model.named_modules():
        if module not in quantized:
            tensors.update(chain(module.parameters(recurse=False), module.buffers(recurse=False)))
            unquantized |= {} if isinstance(module, QuantizedLayer) else _reasons(name, module)
    records = {layer.get_buffer(RECORD) for layer in layers}
    for tensor in tensors - records:
        formats[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    largest = max((tensor.nbytes for tensor in tensors), default=0)
    tables = (name for name, module in model.named_modules() if _table_bytes(module) == largest)
    return Summary(dict(formats.most_common()), unquantized, next(tables, None))
