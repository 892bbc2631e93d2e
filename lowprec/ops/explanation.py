"""explain."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from lowprec import checks
from lowprec.dispatch import Explanation, choose
from lowprec.envconfig.state import settings
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.interfaces import Operand, Problem
from lowprec.ops import products, quantization
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor


def _quantize(x: torch.Tensor, format: Format | str, **options: Any) -> Problem:
    request = quantization.checked_request(x, format, **options)
    return quantization.quantize_problem(target_of(x.device), x, *request)


def _dequantize(self: QuantizedTensor, dtype: torch.dtype) -> Problem:
    checks.check_float_dtype("dtype", dtype)
    return quantization.dequantize_problem(target_of(self.device), self, dtype)


def _product(a: Operand, shape: torch.Size, w: QuantizedTensor, bias: Any, out_dtype: torch.dtype) -> Problem:
    rows = shape[-2] if len(w.shape) == 3 else math.prod(shape[:-1])
    if a.format is Format.FP8_BLOCK:  # as `products.as_matrix` presents it
        a = a._replace(format=Format.FP8_GROUP)
    return products.mm_problem(target_of(w.device), a, rows, w, bias, out_dtype)


def _scaled_mm(a: Any, w: QuantizedTensor, bias: Any, out_dtype: torch.dtype | None) -> Problem:
    products.check_operands("a", a, w, bias)
    return _product(Operand.of(a), a.shape, w, bias, products.resolve_out_dtype(a, out_dtype))


def _linear(x: torch.Tensor, w: QuantizedTensor, bias: Any, **options: Any) -> Problem:
    request = products.activation_request(x, w, bias, **options)
    a = (
        Operand.of(x)
        if request is None
        else quantization.quantize_problem(target_of(x.device), x, *request).result
    )
    return _product(a, x.shape, w, bias, x.dtype)


_PROBLEMS: dict[Callable[..., Any], Callable[..., Problem]] = {
    quantization.quantize: _quantize,
    QuantizedTensor.dequantize: _dequantize,
    products.scaled_mm: _scaled_mm,
    products.linear: _linear,
}


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Which backend `operation(*args, **kwargs)` would run on, and why each other lost. Runs no kernel.

    For `linear`, that is the backend of the product.
    """
    if inspect.ismethod(operation):
        return explain(operation.__func__, operation.__self__, *args, **kwargs)
    if not callable(operation) or operation not in _PROBLEMS:
        names = ", ".join(known.__qualname__ for known in _PROBLEMS)
        raise ArgumentError(f"explain cannot describe {operation!r}; pass one of the functions {names}.")
    call = inspect.signature(operation).bind(*args, **kwargs)
    call.apply_defaults()
    return choose(_PROBLEMS[operation](**call.arguments), settings())
