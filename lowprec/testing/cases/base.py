"""What a case is, and what the cases of several operations share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch

from lowprec.accuracy import values as v
from lowprec.formats import FN, FNUZ, Format, as_bits, ceil_div
from lowprec.tensor import QuantizedTensor
from lowprec.testing.budgets import Budget

Arguments = dict[str, Any]
Change = Callable[[QuantizedTensor], QuantizedTensor]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FN: "fn", FNUZ: "fnuz"}


def other_fp8(dtype: torch.dtype) -> torch.dtype:
    return FNUZ if dtype == FN else FN


def width_for(k: int, *formats: Format | None) -> int:
    """`k`, rounded up to whole blocks of the formats that need them."""
    blocks = [each.spec.block_columns or 1 for each in formats if each and each.spec.needs_whole_blocks]
    block = max(blocks, default=1)
    return ceil_div(k, block) * block


def fp8_dtype_for(format: Format | None, dtype: torch.dtype) -> torch.dtype | None:
    return dtype if format is not None and format.spec.follows_chip else None


def static_keyword(format: Format) -> str | None:
    """The argument of `quantize` that gives the format a static scale, if one does."""
    if format.spec.has_global_scale:
        return "global_scale"
    return "scale" if format.spec.takes_static_scale else None


def usual_static_scale(format: Format) -> float:
    """One that suits `uneven` values. A global scale divides, and any other multiplies."""
    return 37.7 if format.spec.has_global_scale else 0.03


def with_row_global_scales(q: QuantizedTensor) -> QuantizedTensor:
    """Each row has a global scale of its own, as after a `concat`."""
    assert q.global_scale is not None
    return replace(q, global_scale=q.global_scale * (0.5 + v.uniform((*q.shape[:-1], 1))))


def with_column_major_scales(q: QuantizedTensor) -> QuantizedTensor:
    return replace(q, scale=v.transposed(q.scale))


def with_nan_padding(q: QuantizedTensor) -> QuantizedTensor:
    """The padding of tiled scales holds 0xFF, which is NaN in each type of scale."""
    linear = q.with_layout("linear")
    ones = torch.ones_like(as_bits(linear.scale)).view(q.scale.dtype)
    is_padding = as_bits(replace(linear, scale=ones).with_layout(q.layout).scale) == 0
    return replace(q, scale=as_bits(q.scale).masked_fill(is_padding, 0xFF).view(q.scale.dtype))


def unchanged(q: QuantizedTensor) -> QuantizedTensor:
    return q


def _word(part: object) -> str:
    if isinstance(part, tuple):
        return "x".join(map(str, part))
    if isinstance(part, FunctionType):
        return "" if part in (v.uneven, v.dense, unchanged) else part.__name__
    return _DTYPE_NAMES[part] if isinstance(part, torch.dtype) else str(part)


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    """One call of a public function, and what its result must be.

    `arguments` and `compare` work on the CPU, with the reference backend forced.
    """

    # Whether it asks for what only lowprec promises: how a quantizer marks NaN, or rounds at the far ends.
    needs_exact: bool = False
    # Whether to call it twice, because its work is split and put together again.
    repeats: bool = False
    # The kinds of fault that it rules out, for `pytest -m 'fault(kind="ties")'`.
    faults: tuple[str, ...] = ()

    @property
    @abstractmethod
    def function(self) -> Callable[..., Any]: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many values go in."""

    @abstractmethod
    def words(self) -> tuple[object, ...]:
        """The parts of its name. False ones, and the usual values and view, are left out."""

    @abstractmethod
    def arguments(self) -> Arguments: ...

    @abstractmethod
    def compare(self, result: Any, arguments: Arguments, budget: Budget) -> None:
        """Raise Mismatch if `result` is wrong."""

    @property
    def operation(self) -> str:
        return self.function.__name__

    @property
    def name(self) -> str:
        return f"{self.operation}/" + "-".join(filter(None, (_word(part) for part in self.words() if part)))

    @property
    def is_judged_by_reference(self) -> bool:
        """Whether the right answer is just the reference's on the CPU, so that it proves nothing of that."""
        return False

    @property
    def flags(self) -> dict[str, Any]:
        return {}

    def on_device(self, arguments: Arguments) -> Arguments:
        """What a program would still do to the arguments once they are on the device."""
        return arguments

    def run(self, arguments: Arguments) -> Any:
        return self.function(**arguments)
