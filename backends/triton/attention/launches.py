"""A plan's launches as data: to run once, or to bind and then start again on other tensors.

`Launch` binds kernels whose tensors are all arguments of their own. These kernels take theirs in tuples.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from lowprec.backends.triton.launch import launch, starter
from lowprec.binding import are_views
from lowprec.interfaces.attention import BindablePlan, tensors_of
from lowprec.platform import Target
from lowprec.torch_shims import allocator

# Starts a kernel, given the addresses of all the tensors of a call.
Start = Callable[[Sequence[int]], None]


class KernelCall:
    def __init__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.kernel = kernel
        self.grid = grid
        self.arguments = arguments

    def run(self, target: Target) -> Any:
        """Returns the compiled kernel, or None in the interpreter."""
        return launch(self.kernel, self.grid, target, **self.arguments)

    def starter(self, compiled: Any, number_of: Callable[[torch.Tensor], int]) -> Start:
        """`compiled` is what `run` returned."""
        return _Start(compiled, self, number_of)


class Launches(NamedTuple):
    calls: list[KernelCall]
    # The plan's tensors as the kernels get them, in the order of `tensors_of`. The rest are allocated.
    inputs: Sequence[torch.Tensor]
    result: Any = None
    is_bindable: bool = True  # the kernels do all the work, and give one tensor at most


class _Start:
    """One compiled kernel with its grid and its arguments. It holds no tensor, only each one's number."""

    def __init__(self, compiled: Any, call: KernelCall, number_of: Callable[[torch.Tensor], int]) -> None:
        self.run = starter(compiled, call.grid)
        # All arguments in one list, with the tuples spread out, and what takes each argument back out of it.
        self.flat: list[Any] = []
        self.places: list[tuple[int, int]] = []
        parts: list[int | slice] = []
        for name in call.kernel.arg_names:
            # `launch` adds SM, which like any constant is compiled in, and ignored here.
            argument = call.arguments.get(name)
            is_tuple = isinstance(argument, tuple)
            first = len(self.flat)
            for value in argument if isinstance(argument, tuple) else (argument,):
                if isinstance(value, torch.Tensor):
                    self.places.append((len(self.flat), number_of(value)))
                self.flat.append(None if isinstance(value, torch.Tensor) else value)
            parts.append(slice(first, len(self.flat)) if is_tuple else first)
        self.nested = itemgetter(*parts)

    def __call__(self, addresses: Sequence[int]) -> None:
        flat = self.flat.copy()
        for position, number in self.places:
            flat[position] = addresses[number]
        self.run(*self.nested(tuple(flat)))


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
            call.starter(kernel, number_of) for kernel, call in zip(kernels, launches.calls, strict=True)
        ]
        result = None if launches.result is None else number_of(launches.result)
        allocators = [allocator(each, each.device) for each in known[len(launches.inputs) :]]

        def run(*inputs: torch.Tensor) -> torch.Tensor | None:
            tensors = (*inputs, *[allocate() for allocate in allocators])
            addresses = [tensor.data_ptr() for tensor in tensors]
            for start in starts:
                start(addresses)
            return None if result is None else tensors[result]

        return run
