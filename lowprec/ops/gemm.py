"""`scaled_mm`, `linear` and `gated_linear`: GEMMs by a quantized weight."""

from collections.abc import Iterator
from typing import Any

import torch

from lowprec import validation
from lowprec.activations import GATES, Activation
from lowprec.backends.reference.activations import activate
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import Format, parse_format
from lowprec.formats.layouts import LINEAR
from lowprec.formats.recipes import RECIPES
from lowprec.interfaces import ScaledMM
from lowprec.ops import gemm_call
from lowprec.ops.gemm_call import multiply
from lowprec.ops.gemm_options import Options
from lowprec.ops.gemm_problems import Gemm, check_gate_and_up, resolve_out_dtype
from lowprec.ops.library import needs_operator
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, example_values
from lowprec.ops.preparation import prepare
from lowprec.ops.quantization import quantize
from lowprec.ops.quantize_requests import Request
from lowprec.packing import Packing, packing_of
from lowprec.platform import real_target
from lowprec.tensor import QuantizedTensor, check_weight, plain_data

_EXAMPLE_ROWS = (1, EXAMPLE_SIDE)
_EXAMPLE_BATCHES = 32


def input_parts(a: QuantizedTensor) -> tuple[Packing, tuple[Any, ...]]:
    """A quantized input as a call takes it."""
    if a._shape is not None and torch.compiler.is_compiling():
        # Its row count would become a constant of the graph.
        a = a.with_layout(LINEAR)
    return packing_of(a), (plain_data(a), a.scale, a.global_scale)


def _scaled_mm_arguments(a: Any, w: QuantizedTensor, bias: Any, out_dtype: Any) -> tuple[Any, ...]:
    check_weight(w)
    if isinstance(a, QuantizedTensor):
        packing, parts = input_parts(a)
    else:
        validation.check_float_tensor("a", a)
        packing = None
        parts = (a, None, None)
    options = Options(packing_of(w), packing, None, resolve_out_dtype(a, out_dtype))
    return options, *parts, plain_data(w), w.scale, w.global_scale, bias


def scaled_mm(
    a: torch.Tensor | QuantizedTensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`a @ w.T + bias`, summed in float32 and rounded to `out_dtype` (by default, what `a` has or had)."""
    return multiply(*_scaled_mm_arguments(a, w, bias, out_dtype))


def _as_tensor(name: str, scale: Any, w: QuantizedTensor) -> Any:
    """A number would miss the cache of calls."""
    return scale if isinstance(scale, torch.Tensor) else validation.as_scale(name, scale, (), w.device)


def _linear_arguments(
    x: Any, w: QuantizedTensor, bias: Any, activations: Any, input_scale: Any, input_global_scale: Any
) -> tuple[Any, ...]:
    check_weight(w)
    if input_scale is not None:
        input_scale = _as_tensor("input_scale", input_scale, w)
    if input_global_scale is not None:
        input_global_scale = _as_tensor("input_global_scale", input_global_scale, w)
    options = Options(packing_of(w), None, activations)
    return options, x, input_scale, input_global_scale, plain_data(w), w.scale, w.global_scale, bias


def linear(
    x: torch.Tensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    activations: Format | str | None = None,
    input_scale: validation.Scale | None = None,
    input_global_scale: validation.Scale | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias` in x's dtype, after quantizing x to the format `activations` unless that is None."""
    return multiply(*_linear_arguments(x, w, bias, activations, input_scale, input_global_scale))


def _gated_arguments(x: Any, w: QuantizedTensor, bias: Any, act_fn: Any) -> tuple[Any, ...]:
    options, *tensors = _linear_arguments(x, w, bias, None, None, None)
    check_gate_and_up(w)
    if not isinstance(act_fn, str) or act_fn not in GATES:
        raise ArgumentError(f"Unknown act_fn {act_fn!r:.100}: {suggest(act_fn, GATES)}")
    return Options(options.w, gate=act_fn), *tensors


def gated_linear(
    x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None = None, act_fn: str = "silu"
) -> torch.Tensor:
    """`act_fn(gate) * up`, where `gate` and `up` are the two halves of `linear(x, w, bias)`."""
    arguments = _gated_arguments(x, w, bias, act_fn)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (x, bias)):
        # The gradient needs both halves.
        return activate(linear(x, w, bias), Activation(act_fn))
    return multiply(*arguments)


def linear_into(
    out: torch.Tensor, x: torch.Tensor, request: Request, w: QuantizedTensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A batched `linear` of checked arguments, with dynamic scales. A fused kernel writes `out` itself."""
    gemm = Gemm(x, request, w, bias, out.dtype)
    if gemm.is_empty or out.stride(-1) != 1 or needs_operator(out, x, w.data, w.scale, bias):
        options = Options(packing_of(w), None, parse_format(request.format), out.dtype, request.group_size)
        return out.copy_(multiply(options, x, None, None, w.data, w.scale, w.global_scale, bias))
    result = gemm_call.run_plan(plan_for(gemm.problem(real_target(w.device))), gemm, out)
    return out if result is out else out.copy_(result)


def _scaled_mm_examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    for name, recipe in RECIPES.items():
        if recipe.activations is not None:
            w = prepare(quantize(x, recipe.weights))
            yield Example(f"{name}, quantized input", (quantize(x, recipe.activations), w))


def _linear_examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    for name, recipe in RECIPES.items():
        w = prepare(quantize(x, recipe.weights))
        for rows in _EXAMPLE_ROWS:
            yield Example(f"{name}, M={rows}", (x[:rows], w), {"activations": recipe.activations})
    batches = x.view(_EXAMPLE_BATCHES, -1, EXAMPLE_SIDE)
    yield Example("fp8, batched", (batches, quantize(batches, "fp8_tensor")), {"activations": "fp8_group"})


def _gated_examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    for name, recipe in RECIPES.items():
        if recipe.activations is None:
            yield Example(name, (x, prepare(quantize(x, recipe.weights))))


GATED_LINEAR = Operation(
    gated_linear, ScaledMM, gemm_call.OPERATOR, _gated_arguments, gemm_call.problem, _gated_examples
)
LINEAR_OPERATION = Operation(
    linear, ScaledMM, gemm_call.OPERATOR, _linear_arguments, gemm_call.problem, _linear_examples
)
SCALED_MM = Operation(
    scaled_mm, ScaledMM, gemm_call.OPERATOR, _scaled_mm_arguments, gemm_call.problem, _scaled_mm_examples
)
