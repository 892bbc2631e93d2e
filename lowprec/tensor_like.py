"""What model code asks of a weight, for a QuantizedTensor, which is no tensor.

Questions about its shape and place cost nothing. Whatever needs the values dequantizes, and warns once.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError, warn_once
from lowprec.readonly import ReadOnly, works_in_place, write_refused

SelfT = TypeVar("SelfT", bound="TensorLike")


class TensorLike:
    __slots__ = ()

    requires_grad = False
    grad = None

    if TYPE_CHECKING:
        dtype: torch.dtype

        @property
        def shape(self) -> torch.Size: ...
        @property
        def device(self) -> torch.device: ...
        def dequantize(self, dtype: torch.dtype) -> torch.Tensor: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        return self.device.type == "meta"

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return True

    def detach(self: SelfT) -> SelfT:
        return self

    def requires_grad_(self: SelfT, requires_grad: bool = True) -> SelfT:
        if requires_grad:
            raise ArgumentError("A quantized weight cannot be trained. Train an adapter, or use prepare_qat.")
        return self

    @property
    def T(self) -> torch.Tensor:
        return _values(self, "T").T

    @property
    def mT(self) -> torch.Tensor:
        return _values(self, "mT").mT

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Keep a model running whose modules read a layer's weight themselves, as Mamba's do.

        Having this method also keeps nn.TransformerEncoderLayer off its fused path, which does so too.
        """
        name = getattr(function, "__name__", str(function))
        if works_in_place(name) or isinstance((kwargs or {}).get("out"), cls):
            raise ArgumentError(
                f"torch's {name} works in place, which a QuantizedTensor cannot; dequantize it."
            )
        args, kwargs = pytree.tree_map_only(
            cls,
            lambda q: _values(q, name),
            (args, kwargs or {}),
            is_leaf=lambda value: isinstance(value, cls),
        )
        return function(*args, **kwargs)


def _values(q: TensorLike, asker: str) -> torch.Tensor:
    """Read-only, since a write to a slice or another view of them would be lost."""
    warn_once(
        f"torch's {asker} was given a QuantizedTensor, and dequantizes it at each call. Use "
        "lowprec.linear; or, if a module reads a layer's weight itself, skip that layer."
    )
    values = q.dequantize(q.dtype)
    return values if torch.compiler.is_compiling() else ReadOnly.of(values)


def _reader(name: str) -> Callable[..., Any]:
    def read(self: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return getattr(_values(self, name), name)(*args, **kwargs)

    return read


def _writer(name: str) -> Callable[..., NoReturn]:
    def write(self: TensorLike, *args: Any, **kwargs: Any) -> NoReturn:
        raise write_refused(f"{name} on a QuantizedTensor")

    return write


_READERS = "__getitem__ __matmul__ t transpose permute view reshape chunk split float half bfloat16"
_WRITERS = "__setitem__ copy_ fill_ zero_ normal_ uniform_ add_ sub_ mul_ div_"
for _names, _method in ((_READERS, _reader), (_WRITERS, _writer)):
    for _name in _names.split():
        setattr(TensorLike, _name, _method(_name))
