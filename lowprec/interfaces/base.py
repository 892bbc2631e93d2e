"""What every implementation of an operation has."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from lowprec.envconfig.settings import Settings
from lowprec.errors import ArgumentError
from lowprec.formats import Format, family
from lowprec.formats.spec import FormatSpec
from lowprec.tensor import QuantizedTensor

ProblemT = TypeVar("ProblemT")
PlanT = TypeVar("PlanT")


class Operand(NamedTuple):
    """One tensor of a problem, without its size or its values."""

    format: Format | None  # None: a float tensor
    dtype: torch.dtype  # as stored: uint8 for NVFP4, fn or fnuz for FP8
    layout: str | None = None
    group_size: int | None = None

    @classmethod
    def of(cls, value: torch.Tensor | QuantizedTensor) -> "Operand":
        if isinstance(value, QuantizedTensor):
            return cls(value.format, value.data.dtype, value.layout, value.group_size)
        return cls(None, value.dtype)

    @property
    def spec(self) -> FormatSpec:
        assert self.format is not None
        return self.format.spec

    @property
    def family(self) -> str | None:
        return None if self.format is None else self.format.spec.family


class Implementation(ABC, Generic[ProblemT, PlanT]):
    """One backend's way to do one operation."""

    operation: ClassVar[str]
    # It is never asked about another format. A new family stays out of this default, so that a backend
    # that has not heard of it refuses it.
    formats: Collection[Format | str] = family("nvfp4", "fp8")

    @abstractmethod
    def why_not(self, problem: ProblemT, settings: Settings) -> list[str]:
        """Every reason why this cannot run the problem. It must not touch a device."""

    @abstractmethod
    def plan(self, problem: ProblemT) -> PlanT:
        """The function that runs the problem. It is kept, and never given an empty tensor."""

    def undeclared(self, problem: Any) -> list[str]:
        """What the problem needs that this has not declared. `why_not` is asked only if there is nothing."""
        formats = dict.fromkeys(getattr(problem, "formats", (problem.format,)))
        unknown = [format for format in formats if format and format not in self.formats]
        return [f"it does not declare the format {format}" for format in unknown]

    def drawbacks(self, problem: ProblemT, settings: Settings) -> list[str]:
        """Reasons to prefer a later backend for a problem that this one can run."""
        return []

    def needs_known_answer(self, problem: ProblemT) -> bool:
        """Whether the kernel must get a small problem right before it is trusted."""
        return False

    def with_same_kernel(self, small: ProblemT, problem: ProblemT) -> ProblemT:
        """The known answer's `small` problem, changed so that it runs the kernel that `problem` would."""
        return small


class VendorKernel:
    """A mix-in for another library's kernel, which can fail in silence, and so is always checked."""

    def needs_known_answer(self, problem: object) -> bool:
        return True


def unmet(*conditions: tuple[object, str]) -> list[str]:
    """The reasons whose conditions are false, for `why_not`."""
    if not all(len(each) == 2 and isinstance(each[1], str) for each in conditions):
        raise ArgumentError(
            f"unmet takes (condition, reason) pairs, each as an argument, not {conditions!r}."
        )
    return [reason for holds, reason in conditions if not holds]
