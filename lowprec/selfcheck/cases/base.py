"""What a case is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowprec.formats import FN, FNUZ
from lowprec.selfcheck.budgets import Budget

Arguments = dict[str, Any]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FN: "fn", FNUZ: "fnuz"}


def other_fp8(dtype: torch.dtype) -> torch.dtype:
    return FNUZ if dtype == FN else FN


def _word(part: object) -> str:
    if isinstance(part, tuple):
        return "x".join(map(str, part))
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

    @property
    @abstractmethod
    def function(self) -> Callable[..., Any]: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many values go in."""

    @abstractmethod
    def words(self) -> tuple[object, ...]:
        """The parts of its name. False ones are left out."""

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
        return f"{self.operation}/" + "-".join(_word(part) for part in self.words() if part)

    @property
    def flags(self) -> dict[str, Any]:
        return {}

    def on_device(self, arguments: Arguments) -> Arguments:
        """What a program would still do to the arguments once they are on the device."""
        return arguments

    def run(self, arguments: Arguments) -> Any:
        return self.function(**arguments)
