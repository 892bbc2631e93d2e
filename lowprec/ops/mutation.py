"""Writing to a view from a compiled graph. Inductor misplaces two kinds of offset, without a word."""

from collections.abc import Callable

import torch

from lowprec.errors import warn_once
from lowprec.torch_shims import FunctionalTensor

_COUNTS_OFFSETS_TWICE = torch.__version__ < "2.14"


def _fix_offset(view: torch.Tensor) -> None:
    """A symbolic offset is taken for 0. Reading the sizes as numbers makes it a number too."""
    if not isinstance(view.storage_offset(), int):
        for size in (*view.shape, *view.stride(), view.storage_offset()):
            int(size)


def _is_misplaced(view: torch.Tensor) -> bool:
    """The offset of a graph's input is counted twice."""
    if not (_COUNTS_OFFSETS_TWICE and isinstance(view, FunctionalTensor)):
        return False
    base = getattr(view, "_inference_mode_base", None) if view._base is None else view._base
    return bool((view if base is None else base).storage_offset())


def write_safely(write: Callable[..., None], *views: torch.Tensor) -> None:
    """`write(*views)`, for the body of an operator that the compiler decomposes."""
    for view in views:
        _fix_offset(view)
    targets = [view.clone() if _is_misplaced(view) else view for view in views]
    write(*targets)
    for view, target in zip(views, targets, strict=True):
        if target is not view:
            view.copy_(target)
            warn_once(
                "Before torch 2.14, a compiled write copies a cache that enters the graph as part of a "
                "larger tensor. Pass that tensor whole and index it inside, or allocate each cache apart."
            )
