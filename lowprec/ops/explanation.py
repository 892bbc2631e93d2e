"""explain."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from lowprec import validation
from lowprec.dispatch import Explanation, choose, is_fused
from lowprec.envconfig import state
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.interfaces import Problem, Sequences
from lowprec.ops import attention, dequantization, gemm, quantization
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor


def _quantize(x: torch.Tensor, format: Format | str, **options: Any) -> list[Problem]:
    request = quantization.checked_request(x, format, **options)
    return [quantization.quantize_problem(target_of(x.device), x, request)]


def _dequantize(self: QuantizedTensor, dtype: torch.dtype) -> list[Problem]:
    validation.check_float_dtype("dtype", dtype)
    return [dequantization.dequantize_problem(target_of(self.device), self, dtype)]


def _scaled_mm(a: Any, w: QuantizedTensor, bias: Any, out_dtype: torch.dtype | None) -> list[Problem]:
    gemm.check_operands("a", a, w, bias)
    return [gemm.mm_problem(target_of(w.device), a, w, bias, gemm.resolve_out_dtype(a, out_dtype))]


def _linear(x: torch.Tensor, w: QuantizedTensor, bias: Any, **options: Any) -> list[Problem]:
    request, target = gemm.activation_request(x, w, bias, **options), target_of(w.device)
    if request is None:
        return [gemm.mm_problem(target, x, w, bias, x.dtype)]
    product = gemm.linear_problem(target, x, request, w, bias, x.dtype)
    assert product.quantize is not None
    snapshot = state.current()
    return (
        [product]
        if is_fused(product, choose(product, snapshot).backend, snapshot)
        else [product.quantize, product]
    )


def _write_kv(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any, **scales: Any
) -> list[Problem]:
    cache = attention.checked_cache("key", key, key_cache, value_cache, **scales)
    attention.check_new_tokens(key, value, key_cache, value_cache, slots)
    return [attention.write_problem(target_of(key.device), cache)]


def _paged_attention(**arguments: Any) -> list[Problem]:
    query, keys, values, tables, kv_lens, k_scale, v_scale, starts, *options = arguments.values()
    cache = attention.checked_cache("query", query, keys, values, k_scale, v_scale)
    sequences = attention.checked_sequences(query, keys, Sequences(tables, kv_lens, starts))
    _, causal, window = attention.checked_options(query, *options)
    return [attention.attention_problem(target_of(query.device), query, cache, sequences, causal, window)]


_PROBLEMS: dict[Callable[..., Any], Callable[..., list[Problem]]] = {
    quantization.quantize: _quantize,
    quantization.silu_mul_quantize: lambda x, format, options: _quantize(x, format, gated=True, **options),
    QuantizedTensor.dequantize: _dequantize,
    gemm.scaled_mm: _scaled_mm,
    gemm.linear: _linear,
    attention.write_kv: _write_kv,
    attention.paged_attention: _paged_attention,
}


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Which backend `operation(*args, **kwargs)` would run on, and why each other lost. Runs no kernel.

    For `linear`, that is the backend of the product, unless the quantize before it cannot run.
    """
    if inspect.ismethod(operation):
        return explain(operation.__func__, operation.__self__, *args, **kwargs)
    if not callable(operation) or operation not in _PROBLEMS:
        names = ", ".join(known.__qualname__ for known in _PROBLEMS)
        raise ArgumentError(f"explain cannot describe {operation!r}; pass one of the functions {names}.")
    call = inspect.signature(operation).bind(*args, **kwargs)
    call.apply_defaults()
    snapshot = state.current()
    choices = [choose(problem, snapshot) for problem in _PROBLEMS[operation](**call.arguments)]
    return next((choice for choice in choices if choice.backend is None), choices[-1])
