"""Tensors that refuse to be written to.

`layer.weight.data.copy_(values)` is torch's idiom for setting a weight. On codes it would store garbage,
and on a slice of the dequantized values it would be lost.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError

_WRITING_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", "__set__", "__ilshift__", "__irshift__"} | {
    f"__i{name}__" for name in _WRITING_OPERATORS
}


def write_refused(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} cannot change the values of a quantized weight. Dequantize the weight, change it "
        "and quantize it again: layer.weight = lowprec.quantize(values, format)."
    )


def works_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch function changes."""
    name = getattr(function, "__name__", "")
    in_place = name in _WRITERS or works_in_place(name) or kwargs.get("inplace")
    first = (args[:1] or list(kwargs.values())) if in_place else ()
    targets = [each if isinstance(each, list | tuple) else [each] for each in (*first, kwargs.get("out"))]
    return [target for some in targets for target in some]


def _casts_codes(function: Any, args: Any) -> bool:
    """As `new.weight.data[:n] = layer.weight.data` does, where a head is resized."""
    name = getattr(function, "__name__", "")
    if name == "to" and isinstance(args[0], ReadOnly) and args[0].plain.dtype == torch.uint8:
        # Packed codes are no numbers at all.
        return any(isinstance(each, torch.dtype) and each.is_floating_point for each in args[1:])
    source = {"copy_": args[1:2], "__setitem__": args[2:3]}.get(name, ())
    are_codes = any(isinstance(each, ReadOnly) and each.plain.element_size() == 1 for each in source)
    return are_codes and args[0].is_floating_point() and args[0].element_size() > 1


class ReadOnly(torch.Tensor):
    """A tensor, and every view of it, that raises in place of being changed."""

    plain: torch.Tensor

    @classmethod
    def of(cls, plain: torch.Tensor) -> "ReadOnly":
        guarded = plain.as_subclass(cls)
        guarded.plain = plain
        return guarded

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(target, cls) for target in _written_by(function, args, kwargs)):
            raise write_refused(f"{function.__name__} on a part of a QuantizedTensor")
        if _casts_codes(function, args):
            raise ArgumentError(
                "A quantized layer's weight.data holds codes, not values, and cannot be cast to a float "
                "tensor. Use weight.dequantize(), or change the model before you quantize it."
            )
        guarded = [each.plain for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)]
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.plain, (args, kwargs))

        def guard(result: Any) -> Any:
            is_view = type(result) is torch.Tensor and any(
                result.untyped_storage() is plain.untyped_storage() for plain in guarded
            )
            return cls.of(result) if is_view else result

        result = function(*args, **kwargs)
        is_views = type(result) is tuple and all(isinstance(each, torch.Tensor) for each in result)
        return tuple(map(guard, result)) if is_views else guard(result)
