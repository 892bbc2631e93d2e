"""A plan's launches as data: to run once, or to bind and then start again on other tensors.

`Launch` binds kernels whose tensors are all arguments of their own. These kernels take theirs in tuples.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lowprec.backends.triton.launch import launch
from lowprec.binding import are_views
from lowprec.interfaces.attention import BindablePlan, tensors_of
from lowprec.platform import Target
from lowprec.torch_shims import allocator


class KernelCall:
    def __init__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.kernel = kernel
        self.grid = grid
        self.arguments = arguments

    def run(self, target: Target) -> Any:
        """Returns the compiled kernel, or None in the interpreter."""
        return launch(self.kernel, self.grid, target, **self.arguments)


class Launches(NamedTuple):
    calls: list[KernelCall]
    # The plan's tensors as the kernels get them, in the order of `tensors_of`. The rest are allocated.
    inputs: Sequence[torch.Tensor]
    result: Any = None
    is_bindable: bool = True  # the kernels do all the work, and give one tensor at most


def _fields(argument: Any) -> Iterator[tuple[int | None, Any]]:
    return enumerate(argument) if isinstance(argument, tuple) else iter([(None, argument)])


class _Start:
    """One compiled kernel with its grid and its arguments. It holds no tensor, only each one's number."""

    def __init__(self, compiled: Any, call: KernelCall, number_of: Callable[[torch.Tensor], int]) -> None:
        self.run = compiled[(*call.grid, 1, 1)[:3]]
        self.arguments: list[Any] = []
        self.places: list[tuple[int, int | None, int]] = []
        self.tuples: list[tuple[int, list[Any], Callable[..., Any]]] = []
        for position, name in enumerate(call.kernel.arg_names):
            # `launch` adds SM, which like any constant is compiled in, and ignored here.
            argument = call.arguments.get(name)
            fields = []
            for field, value in _fields(argument):
                is_tensor = isinstance(value, torch.Tensor)
                fields.append(None if is_tensor else value)
                if is_tensor:
                    self.places.append((position, field, number_of(value)))
            self.arguments.append(fields[0])
            if isinstance(argument, tuple):
                self.tuples.append((position, fields, type(argument)._make))  # type: ignore[attr-defined]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        arguments = self.arguments.copy()
        for position, fields, _ in self.tuples:
            arguments[position] = fields.copy()
        for position, field, number in self.places:
            if field is None:
                arguments[position] = tensors[number]
            else:
                arguments[position][field] = tensors[number]
        for position, _, make in self.tuples:
            arguments[position] = make(arguments[position])
        self.run(*arguments)


class TritonPlan(BindablePlan):
    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def launches(self, *arguments: Any, **options: Any) -> Launches: ...

    def _run(self, launches: Launches) -> list[Any]:
        return [call.run(self.target) for call in launches.calls]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        launches = self.launches(*arguments, **options)
        self._run(launches)
        return launches.result

    def bind(self, *arguments: Any, **options: Any) -> Callable[..., Any] | None:
        launches = self.launches(*arguments, **options)
        if not (launches.is_bindable and are_views(launches.inputs, tensors_of(*arguments, **options))):
            return None
        # Triton's JIT picks each variant, for these tensors.
        kernels = self._run(launches)
        if None in kernels:
            return None
        known = list(launches.inputs)

        def number_of(tensor: torch.Tensor) -> int:
            if not any(tensor is each for each in known):
                known.append(tensor)
            return next(number for number, each in enumerate(known) if each is tensor)

        starts = [
            _Start(kernel, call, number_of) for kernel, call in zip(kernels, launches.calls, strict=True)
        ]
        result = None if launches.result is None else number_of(launches.result)
        allocators = [allocator(each, each.device) for each in known[len(launches.inputs) :]]

        def run(*inputs: torch.Tensor) -> torch.Tensor | None:
            tensors = (*inputs, *[allocate() for allocate in allocators])
            for start in starts:
                start(tensors)
            return None if result is None else tensors[result]

        return run
