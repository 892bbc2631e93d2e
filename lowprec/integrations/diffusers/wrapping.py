"""Wrapping the functions of diffusers that read a layer's weight themselves, and have no hook.

Every wrapper leaves a call alone that has nothing to do with lowprec.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from lowprec.errors import UnsupportedError
from lowprec.nn.linear import Linear


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the function that it replaces, and then that function's arguments."""
    if name not in vars(owner):
        raise UnsupportedError(
            f"lowprec cannot serve diffusers {diffusers.__version__}, which has no {owner.__name__}.{name}. "
            "Upgrade lowprec, or install the version that its diffusers extra asks for."
        )
    found = vars(owner)[name]
    original = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)


def is_quantized(module: torch.nn.Module) -> bool:
    return any(isinstance(each, Linear) for each in module.modules())


def is_on_disk(module: torch.nn.Module) -> bool:
    """Whether group offloading has left its parameters with uninitialized memory."""
    registries = (
        vars(each)["_diffusers_hook"] for each in module.modules() if hasattr(each, "_diffusers_hook")
    )
    hooks = (registry.get_hook("group_offloading") for registry in registries)
    return any(hook is not None and hook.config.offload_to_disk_path for hook in hooks)
