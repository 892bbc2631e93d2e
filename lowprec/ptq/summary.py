"""A model's memory by format, and what is not quantized: `summary`."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from io import StringIO
from itertools import chain

import torch
from rich import box
from rich.table import Table

from lowprec.errors import ArgumentError
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.recognition import holds_experts
from lowprec.nn.record import RECORD
from lowprec.nn.selection import SKIP_REASON, is_linear
from lowprec.printing import MIB, TextConsole

_SHOWN_NAMES = 3
_WIDTH = 110


@dataclass(frozen=True, repr=False)
class Summary:
    """`formats` has the bytes in each format or dtype, and `unquantized` the reason for each layer."""

    formats: dict[str, int]
    unquantized: dict[str, str]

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
        return text.getvalue()


def _reasons(name: str, module: torch.nn.Module) -> dict[str, str]:
    if is_linear(module) or holds_experts(module):
        return {name: getattr(module, SKIP_REASON, "it was given no recipe")}
    if isinstance(module, torch.nn.Embedding):
        return {name: "it is an embedding"}
    weights = module.named_parameters(name, recurse=False)
    return {full_name: "it is not in a linear layer" for full_name, weight in weights if weight.ndim > 1}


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
    return Summary(dict(formats.most_common()), unquantized)
