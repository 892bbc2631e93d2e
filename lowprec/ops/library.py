"""The torch operators that stand for our operations in a graph. Their bodies choose the backend."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from lowprec import torch_shims
from lowprec.errors import UnsupportedError
from lowprec.validation import PLAIN_TYPES

_library = torch.library.Library("lowprec", "DEF")


def define(
    name: str,
    signature: str,
    body: Callable[..., Any],
    fake: Callable[..., Any],
    shortcut: Callable[..., Any] | None = None,
) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    if shortcut is not None:
        torch_shims.bypass_dispatcher(getattr(torch.ops.lowprec, name).default, shortcut)
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lowprec::{name}", fake, lib=_library)


def define_composite(name: str, signature: str, body: Callable[..., Any]) -> None:
    """An operator that the compiler replaces with what its body calls."""
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeImplicitAutograd")


def _is_readable(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values. A lazy negation, a lazy zero and a meta tensor's does not."""
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_neg() or tensor.is_meta) and tensor.data_ptr() != 0


def needs_operator(*arguments: object) -> bool:
    """Whether a call must go through torch's dispatcher. Plain eager calls skip that, to save time."""
    if torch_shims.is_watched() or torch_shims.is_traced_before_dispatch():
        return True
    trains = torch.is_grad_enabled()
    return any(
        not _is_readable(each) or (trains and each.requires_grad)
        for each in arguments
        if isinstance(each, torch.Tensor)
    )


def as_results(parts: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """As an operator returns them: without the absent ones, and with the strides that its fake gives."""
    return [part.contiguous() for part in parts if part is not None]


def refuse_tangents(what: str, arguments: Iterable[object]) -> None:
    """torch would run an operator on the primal values, and drop the tangents without a word."""
    if torch_shims.has_dual_level() and (
        torch.compiler.is_compiling()
        or any(torch_shims.may_have_tangent(each) for each in arguments if isinstance(each, torch.Tensor))
    ):
        raise UnsupportedError(f"Forward-mode AD does not pass through {what}; use a backward pass.")
