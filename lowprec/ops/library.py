"""The torch operators that stand for our operations in a graph. Their bodies choose the backend."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("lowprec", "DEF")


def define(name: str, signature: str, body: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lowprec::{name}", fake, lib=_library)


def define_composite(name: str, signature: str, body: Callable[..., Any]) -> None:
    """An operator that the compiler replaces with what its body calls."""
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeImplicitAutograd")


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a call must go through its operator. Eager calls skip that, which saves host time."""
    return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or tensor.is_meta


def needs_operator(first: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Tracing and gradients both go through the operator."""
    trains = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (first, *others)
    )
    return trains or is_traced(first)
