"""The record of an operation. `explain`, `lowprec info`, `check` and `bench` all loop over these."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lowprec.interfaces import Implementation, Problem
from lowprec.ops.library import define, needs_operator
from lowprec.platform import Target, target_of

EXAMPLE_SIDE = 4096


class Example(NamedTuple):
    """A call of the size that a model makes."""

    label: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (nobody changes it)


def example_values(device: torch.device | str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


@dataclass(frozen=True)
class Operator:
    """A torch operator, which is defined as this is made. A plain eager call goes straight to its body."""

    name: str
    schema: str
    body: Callable[..., Any]
    fake: Callable[..., Any]
    # Answers a call without torch's dispatcher, or returns None.
    shortcut: Callable[..., Any] | None = None
    overload: Any = field(init=False)

    def __post_init__(self) -> None:
        define(self.name, self.schema, self.body, self.fake, self.shortcut)
        object.__setattr__(self, "overload", getattr(torch.ops.lowprec, self.name).default)

    def run(self, *arguments: Any) -> Any:
        return self.overload(*arguments) if needs_operator(*arguments) else self.body(*arguments)


@dataclass(frozen=True)
class Operation:
    """`function(...)` runs `operator` on `arguments(...)`, and dispatch is asked about their `problem`."""

    function: Callable[..., Any]
    interface: type[Implementation[Any, Any]]  # what a backend implements
    operator: Operator
    arguments: Callable[..., tuple[Any, ...]]  # takes the function's parameters
    problem: Callable[..., Problem]  # takes the chip, and then those arguments
    examples: Callable[[torch.device | str], Iterator[Example]]  # takes a device, which may be meta

    @property
    def name(self) -> str:
        return self.function.__name__

    def describe(self, /, *args: Any, **kwargs: Any) -> Problem:
        """The problem of `function(*args, **kwargs)`, after its checks. It follows a pretence."""
        call = inspect.signature(self.function).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = self.arguments(*call.args, **call.kwargs)
        return self.problem(_target_of(arguments), *arguments)


def _target_of(arguments: tuple[Any, ...]) -> Target:
    return target_of(next(each.device for each in arguments if isinstance(each, torch.Tensor)))
