"""`explain`: which backend a call would run on."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lowprec.dispatch import Explanation, explain_problem
from lowprec.errors import ArgumentError
from lowprec.ops.table import OPERATIONS


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Which backend `operation(*args, **kwargs)` would run on, and why each other lost. Runs no kernel.

    `operation` is one of lowprec's functions, or a layer of `lowprec.nn`. For a GEMM that quantizes its
    input, the answer is the GEMM's backend, unless the quantize cannot run.
    """
    if isinstance(operation, torch.nn.Module) and hasattr(type(operation), "as_function_call"):
        return explain(*type(operation).as_function_call(operation, *args, **kwargs))  # type: ignore[attr-defined]
    if isinstance(operation, partial):
        return explain(operation.func, *operation.args, *args, **operation.keywords | kwargs)
    if inspect.ismethod(operation):
        return explain(operation.__func__, operation.__self__, *args, **kwargs)
    for known in OPERATIONS:
        if known.function is operation:
            return explain_problem(known.describe(*args, **kwargs))
    names = ", ".join(known.function.__qualname__ for known in OPERATIONS)
    raise ArgumentError(
        f"explain cannot describe {operation!r:.100}; pass a layer, or one of the functions {names}."
    )
