"""Recording a call's kernel launches, to start them again on other tensors with no Python in between."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_ALLOCATORS = ("new_empty", "empty_like")
recording: ContextVar["Recording | None"] = ContextVar("lowprec_recording", default=None)


class _Launch(NamedTuple):
    start: Callable[..., None]
    arguments: list[Any]
    # For each argument that points into a tensor: its position, that tensor's index, and the offset.
    pointers: list[tuple[int, int, int]]


class Replay(NamedTuple):
    """The tensors are the call's own, then these buffers. One of those is the result."""

    buffers: list[tuple[torch.Size, torch.dtype]]
    launches: list[_Launch]
    result: int

    def __call__(self, like: torch.Tensor, addresses: list[int], stream: int) -> torch.Tensor:
        buffers = [like.new_empty(shape, dtype=dtype) for shape, dtype in self.buffers]
        addresses += [buffer.data_ptr() for buffer in buffers]
        for start, template, pointers in self.launches:
            arguments = template.copy()
            for position, tensor, offset in pointers:
                arguments[position] = addresses[tensor] + offset
            start(*arguments, stream=stream)
        return buffers[self.result]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recording(TorchFunctionMode):
    """A call can be replayed only if torch did nothing in it but allocate and take views."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._tensors, self._inputs = list(inputs), len(inputs)
        self._launches: list[tuple[Callable[..., None], list[Any]]] = []
        # Inputs that share memory could not be told apart.
        self._is_pure = len({_storage(tensor) for tensor in inputs}) == len(inputs)

    def _index(self, view: torch.Tensor) -> int | None:
        return next(
            (at for at, tensor in enumerate(self._tensors) if _storage(tensor) == _storage(view)), None
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name in _ALLOCATORS and result.is_contiguous() and result.numel():
            self._tensors.append(result)
        elif (
            (name.endswith("_") and not name.endswith("__"))
            or name.startswith(("__set", "__i"))
            or "out" in (kwargs or {})
        ):
            self._is_pure = False
        else:
            results = result if isinstance(result, tuple | list) else (result,)
            self._is_pure &= all(
                self._index(each) is not None for each in results if isinstance(each, torch.Tensor)
            )
        return result

    def note(self, start: Callable[..., None], arguments: list[Any]) -> None:
        """`start` takes the arguments, with addresses for tensors, and the keyword `stream`."""
        self._launches.append((start, arguments))

    def replay(self, result: torch.Tensor) -> Replay | None:
        launches, index = [], self._index(result)
        for start, arguments in self._launches:
            pointers = []
            for position, value in enumerate(arguments):
                if isinstance(value, torch.Tensor) and (at := self._index(value)) is not None:
                    pointers.append((position, at, value.data_ptr() - self._tensors[at].data_ptr()))
                    arguments[position] = 0
            launches.append(_Launch(start, arguments, pointers))
            self._is_pure &= not any(isinstance(value, torch.Tensor | tuple) for value in arguments)
        if not self._is_pure or index is None or index < self._inputs or not result.is_contiguous():
            return None
        if result.nbytes != self._tensors[index].nbytes:
            return None
        self._tensors[index] = result
        return Replay(
            [(each.shape, each.dtype) for each in self._tensors[self._inputs :]],
            launches,
            index - self._inputs,
        )
